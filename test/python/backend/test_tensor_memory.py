"""Tensors whose memory is missing, shared or far apart."""

import contextlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from backend.test_resources import kibibytes
from torch_adasum import ADASUM, grouped_all_reduce

pytestmark = pytest.mark.transports("shared")


def shrunk(view, elements):
    tensor = view(torch.ones(1 << 20))
    tensor.untyped_storage().resize_(4 * elements)
    return tensor


SHORT = {
    "freed": lambda: shrunk(lambda whole: whole, 0),
    "shrunk": lambda: shrunk(lambda whole: whole, 1),
    "offset": lambda: shrunk(lambda whole: whole[-4:], 1000),
    "strided": lambda: shrunk(lambda whole: whole[:: 1 << 18], 1000),
}
CALLS = {
    "adasum": lambda tensor: dist.all_reduce(tensor, ADASUM),
    "grouped": lambda tensor: grouped_all_reduce([torch.ones(1), tensor]),
    "sum": dist.all_reduce,
    "broadcast": lambda tensor: dist.broadcast(tensor, 0),
    "gathered": lambda tensor: dist.all_gather([tensor] * 2, torch.ones(tensor.shape)),
    "send": lambda tensor: dist.send(tensor, 1 - dist.get_rank()),
    "recv": lambda tensor: dist.recv(tensor, 1 - dist.get_rank()),
}


def assert_usable():
    tensor = torch.ones(1)
    grouped_all_reduce([tensor])
    assert tensor.item() == 2


@pytest.mark.ranks(2, timeout=5)
@pytest.mark.parametrize("call", CALLS)
def test_a_storage_that_is_too_short_is_refused(call):
    for make in SHORT.values():
        with pytest.raises(ValueError, match=r"tensor \d has been freed or shrunk"):
            CALLS[call](make())
    assert_usable()


WRAPPERS = {
    "zero": lambda call: call(torch._efficientzerotensor(1000)),
    "functional": lambda call: call(torch._to_functional_tensor(torch.ones(1000))),
    "functionalize": lambda call: torch.func.functionalize(call)(torch.ones(1000)),
    "vmap": lambda call: torch.vmap(call)(torch.ones(3, 1000)),
    "grad": lambda call: torch.func.grad(call)(torch.ones(1000)),
}


@pytest.mark.ranks(2, timeout=5)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_tensor_with_no_memory_of_its_own_is_refused(wrapper):
    with pytest.raises(TypeError, match=r"tensor \d .*no memory of its own"):
        WRAPPERS[wrapper](CALLS["grouped"])
    assert_usable()


@pytest.mark.ranks(2)
def test_interleaved_views_cost_what_they_hold_not_what_they_span():
    matrix = torch.empty(1 << 8, 1 << 20)  # 1 GiB, untouched
    assert_usable()
    for views in ([matrix[:, 0], matrix[:, 1]], [matrix[:, :4:2], matrix[::2, 1], matrix[1, 5:9]]):
        for view in views:
            view.fill_(1)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = kibibytes("VmHWM")
        grouped_all_reduce(views)
        assert kibibytes("VmHWM") - before < 16 << 10
        assert all(view.eq(2).all() for view in views)


def check_overlaps(calls):
    for views in calls:
        memory = torch.zeros(1024, dtype=torch.uint8)
        tensors, covered = [], []
        for dtype, offset, dimensions in views:
            sizes, strides = [size for size, _ in dimensions], [step for _, step in dimensions]
            tensors.append(memory.view(dtype).as_strided(sizes, strides, offset))
            elements = torch.arange(256).as_strided(sizes, strides, offset).flatten().tolist()
            covered += [
                each * dtype.itemsize + i for each in elements for i in range(dtype.itemsize)
            ]
        overlaps = len(set(covered)) < len(covered)
        with pytest.raises(ValueError, match="overlap") if overlaps else contextlib.nullcontext():
            grouped_all_reduce(tensors)


VIEW = st.tuples(
    st.sampled_from([torch.uint8, torch.float16, torch.float32]),
    st.integers(0, 12),
    st.lists(st.tuples(st.integers(1, 4), st.sampled_from([0, 1, 2, 3, 4, 6, 12, 24])), max_size=3),
)


@settings(max_examples=20)
@given(calls=st.lists(st.lists(VIEW, min_size=1, max_size=3), min_size=25, max_size=25))
def test_views_are_refused_exactly_when_they_share_a_byte(workers, calls):
    workers.run(1, check_overlaps, {"calls": calls})

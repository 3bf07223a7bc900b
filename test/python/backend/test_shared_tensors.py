"""Tensors from the backend's allocator, which the host's other ranks read in place."""

import contextlib
import ctypes
import gc
import os
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from support.reference import assert_adasum, bits, everyones, gradients
from torch_adasum import ADASUM, Options, attach
from torch_adasum.bench import _standard

pytestmark = pytest.mark.transports("shared")

CPU = torch.device("cpu")
HEAP = "memfd:tensors-of-adasum"


def allocate(count, dtype=torch.float32, group=None):
    backend = (group or dist.group.WORLD)._get_backend(CPU)
    assert backend.supports_tensor_alloc(CPU)
    return backend.allocate_tensor(count, dtype=dtype, device=CPU)


def heap_mappings():
    """The addresses and permissions of each."""
    lines = [each.split() for each in Path("/proc/self/maps").read_text().splitlines()]
    return [
        (range(*(int(end, 16) for end in each[0].split("-"))), each[1])
        for each in lines
        if HEAP in " ".join(each)
    ]


def is_shared(tensor):
    return any(tensor.data_ptr() in addresses for addresses, _ in heap_mappings())


def heap_file():
    (file,) = [each for each in Path("/proc/self/fd").iterdir() if HEAP in str(each.resolve())]
    return file.stat()


def check_all_calls(empty, rank, size, group=None):
    for name in _standard.COLLECTIVES:
        case = _standard.case(name, 300_000, empty)
        case.call(group)
        assert case.count_wrong(group) == 0, name
    inputs = gradients(size, 300_001)
    tensor, ordinary = empty(300_001).copy_(inputs[rank]), inputs[rank].clone()
    for each in (tensor, ordinary):
        dist.all_reduce(each, ADASUM, group)
    assert_adasum(tensor, inputs)
    assert bits(tensor) == bits(ordinary)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("lenders", [(0, 1, 2), (0,), (1, 2)], ids=str)
def test_any_ranks_may_bring_shared_tensors_to_any_call(rank, size, lenders):
    check_all_calls(allocate if rank in lenders else torch.empty, rank, size)


@pytest.mark.ranks(2)
def test_peers_read_them_in_place_and_cannot_write_them(rank):
    def mapped_from_peer():
        blocks = Path("/proc/self/smaps").read_text().split(" r--s ")[1:]
        return sum(int(b.split("Rss:")[1].split()[0]) for b in blocks if HEAP in b.split("\n")[0])

    tensor = allocate(4 << 20).fill_(1)
    assert is_shared(tensor)
    assert (heap_file().st_mode & 0o777, heap_file().st_nlink) == (0o600, 0)
    dist.barrier()
    assert mapped_from_peer() == 0
    dist.all_reduce(tensor)
    assert mapped_from_peer() >= tensor.nbytes >> 10
    assert tensor.eq(2).all()


def call_with_rank_0_closed(rank, size):
    peer = everyones(os.getpid())[1 - rank]
    group = dist.new_group()
    libc = ctypes.CDLL(None)
    libc.prctl(4, rank, 0, 0, 0)  # PR_SET_DUMPABLE
    header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capset(header, none) == 0  # or root would still get in
    dist.barrier()
    if rank == 1:
        with pytest.raises(PermissionError):
            os.readlink(f"/proc/{peer}/fd/0")
    for empty in (allocate, torch.empty):
        check_all_calls(empty, rank, size, group)
    dist.barrier()


def test_a_rank_whose_memory_is_closed_to_its_peers_is_copied_from(workers):
    workers.run(2, call_with_rank_0_closed, {"rank": None, "size": 2})
    workers.stop()  # they cannot take that back


@pytest.mark.ranks(2)
def test_they_outlive_their_group_and_serve_any_other(rank):
    first = dist.new_group()
    tensor = allocate(100_000, group=first).fill_(1)
    dist.all_reduce(tensor, group=first)
    dist.destroy_process_group(first)
    del first
    gc.collect()
    for group in (None, dist.new_group(backend="gloo")):
        dist.all_reduce(tensor, group=group)
    assert tensor.resize_(200_000)[:100_000].eq(8).all()
    assert is_shared(tensor)


@pytest.mark.ranks(2)
def test_freed_memory_is_reused_and_a_lot_of_it_is_given_back():
    address = allocate(123_456).data_ptr()
    before = heap_file().st_blocks
    assert allocate(123_400).data_ptr() == address
    assert heap_file().st_blocks == before
    if dist.get_rank() == 0:
        allocate(600 << 20, torch.uint8)
        assert heap_file().st_blocks <= before


@pytest.mark.ranks(2)
def test_without_room_or_a_use_for_it_memory_is_ordinary(rank):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        tensor = allocate(7_777_777 if rank else 7).fill_(1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not is_shared(tensor)
    dist.all_reduce(tensor[:7])
    assert tensor[:7].eq(2).all()
    sockets = dist.new_group(pg_options=Options(shared_memory=False))
    assert not is_shared(allocate(100_000, group=sockets))
    with contextlib.suppress(RuntimeError):  # as torch.empty, it may be refused or only promised
        assert not is_shared(allocate(1 << 38))


@pytest.mark.ranks(2)
def test_a_forked_child_can_neither_change_nor_free_them():
    tensor = allocate(100_000).fill_(1)
    if (child := os.fork()) == 0:
        seen = tensor.eq(1).all().item()
        tensor.zero_()
        del tensor
        allocate(100_000).zero_()
        os._exit(0 if seen else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert tensor.eq(1).all()


def attached_with_shared_gradient(kind):
    model = torch.nn.Linear(200, 200, bias=False)
    if kind == "ddp":
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters())
    attach(model, optimizer)
    return model, optimizer


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_attach_reduces_in_shared_memory(rank, kind):
    model, optimizer = attached_with_shared_gradient(kind)
    for _ in range(3):  # DDP makes its buckets anew after the first
        optimizer.zero_grad()
        model(torch.eye(200)[rank]).sum().backward()
        optimizer.step()
        (gradient,) = (each.grad for each in model.parameters())
        local = gradient if kind == "ddp" else gradient.to_local()
        assert is_shared(local)
        torch.testing.assert_close(
            local[:, :3], torch.tensor([0.5**0.5] * 2 + [0]).expand(len(local), 3)
        )

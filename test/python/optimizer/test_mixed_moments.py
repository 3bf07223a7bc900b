"""Distributed checkpoints of format 1, which took each of an optimizer's tensors from any rank."""

import copy
from collections import UserDict
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim

from optimizer.test_distributed_checkpoint import FORMS, ByName
from torch_adasum import DistributedOptimizer
from torch_adasum._optimizer.moments import repair_if_mixed

pytestmark = pytest.mark.transports("shared")

RATE = 0.01
# Not a dict, or this release would save it under each rank's own name.
FORMAT_1 = {"adasum": UserDict(version=1, local_steps=0, agreed={}, local={})}


class Unknown(optim.Optimizer):
    """Divides one moving average by another, under names of its own."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            state = self.state[each]
            state["top"] = 0.9 * state.get("top", 0) + 0.1 * each.grad
            state["bottom"] = 0.9 * state.get("bottom", 0) + 0.1 * each.grad.abs()
            each -= self.param_groups[0]["lr"] * state["top"] / (state["bottom"] + 1e-8)


KINDS = {
    "AdamW": optim.AdamW,
    "NAdam": optim.NAdam,
    "Adamax": optim.Adamax,
    "RMSprop": partial(optim.RMSprop, alpha=0.9, centered=True),
    "Unknown": Unknown,
}


def steps(model, optimizer, gradient, count):
    """Returns the longest, in units of the rate."""
    lengths = []
    for _ in range(count):
        before = model[0].detach().clone()
        model[0].grad = gradient
        optimizer.step()
        lengths.append((model[0] - before).abs().max() / RATE)
    return torch.stack(lengths).max()


def new_model():
    return nn.ParameterList([torch.zeros(2)])


def save_in_format_1(folder, form, kind, gradients):
    """With the tensors of the ranks that had these gradients, by turns."""
    pairs = [(model, KINDS[kind](model, RATE)) for model in (new_model(), new_model())]
    for pair, gradient in zip(pairs, gradients, strict=True):
        steps(*pair, gradient, 3)
    (model, plain), (other_model, other) = pairs
    name = list(plain.state[model[0]])[-1]
    plain.state[model[0]][name] = other.state[other_model[0]][name]
    if form == "objects":
        dcp.save({"model": model, "optim": plain.state_dict() | FORMAT_1}, checkpoint_id=folder)
    else:  # which dropped the field "adasum"
        dcp.save(FORMS[form](model, plain), checkpoint_id=folder)
    return model, plain


def resume(folder, form, kind):
    model = new_model()
    optimizer = DistributedOptimizer(KINDS[kind](model, RATE))
    dcp.load(FORMS[form](model, optimizer), checkpoint_id=folder)
    return model, optimizer


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("form", "kind"),
    [*(("objects", kind) for kind in KINDS), ("by name", "AdamW"), ("flat", "AdamW")],
)
def test_mixed_moments_give_no_huge_step(rank, tmp_path, form, kind):
    saved, _ = save_in_format_1(tmp_path, form, kind, torch.eye(2))
    model, optimizer = resume(tmp_path, form, kind)
    assert torch.equal(model[0], saved[0])
    assert 0 < steps(model, optimizer, 1e-4 * torch.eye(2)[rank], 3) < 4


@pytest.mark.ranks(2)
def test_a_mild_mix_is_found_where_the_checkpoint_names_its_format(tmp_path):
    save_in_format_1(tmp_path, "objects", "AdamW", [torch.ones(2), torch.ones(2) / 5])
    assert steps(*resume(tmp_path, "objects", "AdamW"), torch.ones(2) / 5, 3) < 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("form", "kind"), [("objects", "AdamW"), ("by name", "Unknown")])
def test_a_sound_state_comes_back_whole(tmp_path, form, kind):
    saved = save_in_format_1(tmp_path, form, kind, [torch.ones(2)] * 2)
    state, expected = (ByName(*each).state_dict() for each in (resume(tmp_path, form, kind), saved))
    torch.testing.assert_close(state["optim"]["state"], expected["optim"]["state"], rtol=0, atol=0)


@settings(max_examples=60)
@given(
    kind=st.sampled_from(["AdamW", "NAdam", "Adamax", "RMSprop"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.complex64]),
    is_suspect=st.booleans(),
    count=st.integers(1, 20),
    seed=st.integers(0, 1000),
)
def test_no_state_of_one_optimizer_is_taken_for_mixed(kind, dtype, is_suspect, count, seed):
    torch.manual_seed(seed)
    weight = nn.Parameter(torch.zeros(100, dtype=dtype))
    plain = KINDS[kind]([weight], RATE)
    for _ in range(count):
        if not is_suspect and kind != "RMSprop":  # as attach does
            plain.param_groups[0]["betas"] = (0.9 ** (1 + 20 * torch.rand(()).item()), 0.999)
        weight.grad = (torch.randn(100) * 10 ** (-5 * torch.rand(100))).to(dtype)
        plain.step()
    expected = copy.deepcopy(plain.state[weight])
    repair_if_mixed(plain, is_suspect)
    torch.testing.assert_close(plain.state[weight], expected, rtol=0, atol=0, equal_nan=True)

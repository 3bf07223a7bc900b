"""attach keeps nothing alive, and stands in the way of nothing."""

import contextlib
import gc
import weakref
from functools import partial

import pytest
import torch
from torch.distributed.tensor import debug

from attach.test_habits import either_wrapper, prepare, wrap
from support.attached import Model, Simulation, adamw, attached_ddp, batch, train, whole
from torch_adasum import attach

pytestmark = pytest.mark.transports("shared")


@pytest.mark.ranks(2)
def test_a_sharded_model_can_be_moved_and_trained_on(size):
    model, optimizer, attachment = prepare("fsdp")
    train(model, optimizer, range(2))
    simulation = Simulation(size).train(range(2))
    model.cpu().double()
    train(model, optimizer, [2])
    simulation.train([2]).check(model.parameters(), attachment)

    model.float()
    expected = [each.float() for each in simulation.model.parameters()]
    torch.testing.assert_close([whole(each) for each in model.parameters()], expected)
    model.to_empty(device="cpu")


@contextlib.contextmanager
def without_cycle_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@pytest.mark.ranks(2)
@either_wrapper
@pytest.mark.parametrize("scheduled", [False, True])
def test_an_optimizer_is_freed_at_once(wrapper, scheduled):
    with without_cycle_collector():
        model, optimizer, _ = prepare(wrapper)
        if scheduled:
            torch.optim.lr_scheduler.LinearLR(optimizer)
        train(model, optimizer, range(2))
        moment = weakref.ref(next(iter(optimizer.state.values()))["exp_avg"])
        del optimizer
        assert moment() is None


@pytest.mark.ranks(2)
def test_so_is_a_model_under_ddp_while_the_attachment_is_kept():
    attached_ddp()  # a process's first DDP imports modules, whose frames hold it
    with without_cycle_collector():
        model, optimizer, attachment = attached_ddp()
        train(model, optimizer, range(3))
        weight = weakref.ref(model.module.up.weight)
        del model, optimizer
        assert weight() is None
    assert attachment.stats()["adasum/stretch"] > 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_an_ordinary_step_copies_no_gradient_or_parameter(rank, set_to_none):
    model, optimizer, _ = attached_ddp(make=partial(adamw, fused=True))
    train(model, optimizer, range(2))
    with torch.profiler.profile() as profile:
        optimizer.zero_grad(set_to_none)
        model(batch(rank, 0)).backward()
        optimizer.step()
    assert "aten::clone" not in {each.key for each in profile.key_averages()}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("make", "most"), [(adamw, 0), (torch.optim.Adamax, 9)], ids=["AdamW", "Adamax"]
)
def test_dtensors_cache_does_not_grow_with_the_steps(make, most):
    if not hasattr(debug, "_get_fast_path_sharding_prop_cache_stats"):
        pytest.skip("this torch does not count its cache's misses")

    def count_misses(is_attached):
        model = wrap("fsdp", Model())
        optimizer = make([model.head.bias, model.head.weight])
        if is_attached:
            attach(model, optimizer)
        train(model, optimizer, range(3))
        before = debug._get_fast_path_sharding_prop_cache_stats()[1]
        train(model, optimizer, range(3, 30))
        return debug._get_fast_path_sharding_prop_cache_stats()[1] - before

    plain = count_misses(False)  # torch 2.11 misses by itself, in every step
    # On two ranks, L is at most √2, which is 8 values of the exponent after 1.
    assert count_misses(True) <= plain + 2 * most

"""What makes local steps pay: normalize, the outer optimizer, and the hook after a reduction."""

import copy

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms.join import Join

from support.reference import assert_same_on_all_ranks, bits
from support.training import (
    OPS,
    Network,
    adam,
    assert_close,
    nesterov,
    on_batch,
    on_the_first_only,
    prepare,
    sgd,
    train,
)
from torch_adasum import DistributedOptimizer


def moved_by(change, **arguments):
    weight = nn.Parameter(torch.zeros(len(change), dtype=torch.float32))
    optimizer = DistributedOptimizer(torch.optim.SGD([weight], lr=1), **arguments)
    weight.grad = -torch.tensor(change, dtype=torch.float32)
    optimizer.step()
    return weight, optimizer


@pytest.mark.transports("shared")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("compression", [None, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("changes", "expected", "insight"),
    [
        ([[1, 0], [0, 1]], [0.5**0.5] * 2, 1),
        ([[1e-9, 0], [0, 1e-9]], [1e-9 * 0.5**0.5] * 2, 1),
        ([[3, 4], [3, 4]], [3, 4], 0),
        ([[3, 4], [0, 0]], [3, 4], 1),
        ([[1, 0], [-1, 0]], [0, 0], -1),
    ],
)
def test_a_normalized_change_is_no_longer_than_one_ranks(
    rank, compression, changes, expected, insight
):
    weight, optimizer = moved_by(
        changes[rank], normalize=True, insight=True, compression=compression
    )
    assert weight.tolist() == pytest.approx(expected, rel=1e-2 if compression else 1e-6, abs=0)
    assert optimizer.insight()[weight] == pytest.approx(insight, abs=1e-2)


@pytest.mark.ranks(1, 2, 5)
def test_the_recommended_setting_follows_the_definition():
    model, optimizer, simulation = prepare(sync_every=3, normalize=True, outer=nesterov)
    train(model, optimizer, range(9), simulation)
    simulation.check(model)


@pytest.mark.transports("shared")
@pytest.mark.ranks(3)
def test_any_outer_optimizer_and_used_layers_follow_the_definition(rank, size):
    each_rank = st.lists(st.sets(st.integers(0, 2)), min_size=size, max_size=size)

    @settings(max_examples=40)
    @given(
        lengths=st.lists(st.integers(0, 5), min_size=3, max_size=3),
        rule=st.sampled_from([("adasum", True), ("adasum", False), ("sum", False)]),
        outer=st.sampled_from([nesterov, adam, on_the_first_only]),
        groups=st.none() | st.integers(1, 3),
        sync_every=st.integers(1, 3),
        uses=st.lists(each_rank, min_size=1, max_size=5),
    )
    def check(lengths, rule, outer, groups, sync_every, uses):
        model = nn.ParameterList(torch.randn(each, dtype=torch.float64) for each in lengths)
        model, optimizer, simulation = prepare(
            rule[0], sgd, model, sync_every, normalize=rule[1], outer=outer, groups=groups
        )
        for step, used in enumerate(uses):

            def backward(model, rank, step=step, used=used):
                for index in used[rank]:
                    (model[index] * (1 + rank) + step).sin().sum().backward()

            optimizer.zero_grad()
            backward(model, rank)
            optimizer.step()
            simulation.step(backward)
        optimizer.synchronize()
        simulation.synchronize()
        simulation.check(model)

    check()


@pytest.mark.transports("shared")
@pytest.mark.ranks(2)
def test_the_outer_optimizer_leaves_gradients_alone_and_takes_a_scheduler(rank):
    weight = nn.Parameter(torch.zeros(2))
    outer = torch.optim.SGD([weight], lr=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(outer, 0.5)
    optimizer = DistributedOptimizer(
        torch.optim.SGD([weight], lr=1), OPS["avg"], sync_every=2, outer_optimizer=outer
    )
    optimizer.register_reduction_hook(lambda _: scheduler.step())
    weight.grad = gradient = -torch.eye(2)[rank]
    for _ in range(4):
        optimizer.step()
    assert weight.tolist() == [0.75, 0.75]
    assert weight.grad is gradient
    assert gradient.tolist() == (-torch.eye(2)[rank]).tolist()


@pytest.mark.transports("shared")
@pytest.mark.ranks(3)
def test_under_join_all_ranks_take_the_outer_step(rank):
    model, optimizer, simulation = prepare(sync_every=2, normalize=True, outer=nesterov)
    batches = [1, 5, 4]
    with Join([optimizer]):
        train(model, optimizer, range(batches[rank]))
    for step in range(5):
        simulation.step(on_batch(step), [each for each in range(3) if step < batches[each]])
    simulation.synchronize()
    simulation.check(model)


@pytest.mark.transports("shared")
@pytest.mark.ranks(2)
def test_bad_settings_are_refused(rank):
    model = Network()
    plain = adam(model.parameters())
    for arguments, error, message in [
        ({"normalize": "yes"}, TypeError, "normalize is 'yes', but must be True or False"),
        ({"normalize": True, "op": OPS["avg"]}, ValueError, "normalize=True needs op="),
        ({"normalize": rank == 0}, ValueError, "normalize"),
        ({"outer_optimizer": torch.optim.SGD}, TypeError, "must be a plain torch optimizer"),
        ({"outer_optimizer": plain}, ValueError, "a second optimizer"),
        ({"outer_optimizer": torch.optim.LBFGS([model.gain])}, TypeError, "LBFGS"),
        ({"outer_optimizer": sgd(Network().parameters())}, ValueError, "not copies of them"),
        ({"outer_optimizer": sgd([model.gain]) if rank else None}, ValueError, "outer_optimizer"),
    ]:
        with pytest.raises(error, match=message):
            DistributedOptimizer(plain, **arguments)


@pytest.mark.transports("shared")
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("op", "sync_every", "expected"),
    [("adasum", 1, [0, 1, 2, 3]), ("adasum", 3, [2, 3]), ("avg", 1, [0, 1, 2, 3])],
)
def test_the_hook_runs_when_the_replicas_are_equal_and_final(op, sync_every, expected):
    model, optimizer, _ = prepare(op, sync_every=sync_every)
    seen = {}

    def hook(given):
        assert given is optimizer
        assert given.state_dict()["adasum"]["local_steps"] == 0
        assert_same_on_all_ranks(*model.parameters())
        seen[step] = copy.deepcopy(model)

    handle = optimizer.register_reduction_hook(hook)
    for step in range(4):
        train(model, optimizer, [step])
    optimizer.synchronize()
    assert_close(model, seen[3], 0)
    handle.remove()
    step = 4
    train(model, optimizer, range(3))
    assert list(seen) == expected


@pytest.mark.transports("shared")
@pytest.mark.ranks(2)
@pytest.mark.parametrize(("op", "sync_every"), [("adasum", 2), ("avg", 1)])
def test_under_join_the_hook_may_call_a_collective(rank, op, sync_every):
    model, optimizer, _ = prepare(op, sync_every=sync_every)
    seen = []

    def hook(_):
        dist.barrier()
        seen.append(bits(model.gain))

    optimizer.register_reduction_hook(hook)
    with Join([optimizer]):
        train(model, optimizer, range([2, 5][rank]))
    assert len(set(seen)) == 3
    assert seen[-1] == bits(model.gain)
    assert_same_on_all_ranks(*model.parameters())


@pytest.mark.transports("shared")
@pytest.mark.ranks(2)
def test_a_finished_rank_that_evaluates_does_not_count_in_the_mean(rank):
    class WithModes(torch.optim.SGD):
        def eval(self):
            pass

    weight = nn.Parameter(torch.zeros(()))
    optimizer = DistributedOptimizer(WithModes([weight], lr=1), OPS["avg"], sync_every=2)
    optimizer.register_reduction_hook(lambda _: optimizer.eval())
    weight.grad = -torch.ones(())
    with Join([optimizer]):
        for _ in range([2, 8][rank]):
            optimizer.step()
    assert weight == 8


@pytest.mark.transports("shared")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("after", ["a step", "a load"])
@pytest.mark.parametrize("steps_left", [0, 2])
def test_an_edit_that_a_sum_would_multiply_is_refused(rank, after, steps_left):
    model, optimizer, simulation = prepare("sum", sync_every=4)
    train(model, optimizer, range(4), simulation)
    train(model, optimizer, [4])
    if after == "a load":
        optimizer.load_state_dict(optimizer.state_dict())
    model.gain.data += rank
    train(model, optimizer, range(steps_left))
    with pytest.raises(RuntimeError, match=r"changed between two local steps.*synchronize\(\)"):
        optimizer.synchronize()
    simulation.check(model)
    train(model, optimizer, range(4))
    assert_same_on_all_ranks(*model.parameters())


@pytest.mark.transports("shared")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", ["adasum", "avg"])
def test_other_ops_count_an_edit_on_all_ranks_once(op):
    weight = nn.Parameter(torch.zeros(()))
    optimizer = DistributedOptimizer(torch.optim.SGD([weight], lr=1), OPS[op], sync_every=2)
    weight.grad = -torch.ones(())
    optimizer.step()
    weight.data += 10
    optimizer.step()
    assert weight == 12


@pytest.mark.transports("shared")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("habit", ["falls behind", "is brought level", "is the rank's own"])
def test_a_scheduler_that_falls_behind_under_join_is_refused(rank, habit):
    model, optimizer, _ = prepare()
    if habit == "is the rank's own":
        optimizer.param_groups[0]["lr"] *= 1 + rank
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def epoch():
        with Join([optimizer]):
            for step in range([1, 3][rank]):
                train(model, optimizer, [step])
                scheduler.step()
        for _ in range([2, 0][rank] if habit == "is brought level" else 0):
            scheduler.step()

    epoch()
    if habit == "falls behind":
        with pytest.raises(ValueError, match=r"learning rates, .* have parted .* its scheduler"):
            epoch()
    else:
        epoch()
    assert_same_on_all_ranks(*model.parameters())

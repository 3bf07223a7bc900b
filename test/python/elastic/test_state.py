"""What a dropped step leaves behind, and what ranks take from each other."""

import collections
import os
from functools import partial

import numpy
import pytest
import torch
import torch.distributed as dist
import torchft  # noqa: F401  (forked workers then have it for free)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler, swa_utils

from backend.test_reconfigure import needs_reconfigure
from support.attached import Model, adamw, attached_ddp, batch
from support.elastic import (
    History,
    die,
    own_lighthouse,  # noqa: F401
    start_alone,
    until_all_have_joined,
)
from torch_adasum import DistributedOptimizer, Elastic
from torch_adasum._elastic import lighthouse as lighthouse_module
from torch_adasum._elastic import transfer

pytestmark = [needs_reconfigure, pytest.mark.transports("shared")]


def fail_the_group():
    dist.group.WORLD.abort()
    dist.barrier()


def lose_a_rank_between_local_steps(rank, lighthouse):
    shared, model, history = start_alone(), Model(), History()
    optimizer = DistributedOptimizer(adamw(model.parameters()), dist.ReduceOp.AVG, sync_every=3)
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.9)
    if rank > 0:
        shared.wait([f"joined {rank - 1}"])  # so that it has that rank in the job too
    state = {"schedule": schedule, "history": history}
    elastic = Elastic(model, optimizer, state=state, lighthouse=lighthouse)
    shared.set(f"joined {rank}", "")
    until_all_have_joined(elastic, 3)
    first = elastic.step
    while (step := elastic.step - first) < 9:
        with elastic:
            if (rank, step) == (2, 4):
                die()
            optimizer.zero_grad()
            model(batch(rank, step)).backward()
            optimizer.step()
            schedule.step()
            history.sizes.append(dist.get_world_size())
    assert history.sizes == [3] * 3 + [2] * 6

    models = [Model() for _ in range(3)]
    optimizers = [adamw(each.parameters()) for each in models]
    for step, size in enumerate(history.sizes):
        for peer, plain in enumerate(optimizers[:size]):
            plain.param_groups[0]["lr"] = 0.01 * 0.9**step
            plain.zero_grad()
            models[peer](batch(peer, step)).backward()
            plain.step()
        for copies in zip(*(each.parameters() for each in models[:size]), strict=True):
            for each, mean in [(each, sum(copies).detach() / size) for each in copies]:
                each.data = mean if step % 3 == 2 else each.data
    torch.testing.assert_close(model.state_dict(), models[0].state_dict(), rtol=0, atol=1e-12)


def test_the_local_steps_that_a_loss_undoes_are_taken_again(workers, lighthouse):
    arguments = {"rank": None, "lighthouse": lighthouse}
    workers.run(3, lose_a_rank_between_local_steps, arguments, victim=2)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("passes", torch.zeros(()), persistent=False)
        self.register_buffer("positions", torch.arange(3).expand(2, 3))

    def forward(self, inputs):
        self.passes = self.passes + 1
        return inputs


def train_with_habit(habit, lighthouse=None):
    """Under Elastic, the group fails once, at the habit's worst moment in the third step."""
    layers = nn.Sequential(Counting(), nn.BatchNorm1d(5), Model(torch.float32))
    model = DistributedDataParallel(layers, broadcast_buffers=False)
    parameters = list(model.parameters())
    optimizers = [adamw(parameters)]
    if "two" in habit:
        optimizers = [adamw(parameters[:4]), adamw(parameters[4:])]
    scaler = torch.amp.GradScaler("cpu")
    schedule, step, failures = lr_scheduler.ExponentialLR(optimizers[0], 0.9), 0, [fail_the_group]
    state = {"scaler": scaler, "schedule": schedule}
    elastic = lighthouse and Elastic(model, optimizers, state=state, lighthouse=lighthouse)

    def reach(place):
        if elastic and failures and (place, step) == (habit, 2):
            failures.pop()()

    def backward():
        model.zero_grad()
        overflow = torch.inf if (habit, step) == ("skipped", 2) else 1
        scaler.scale(model(batch(0, step, torch.float32)) * overflow).backward()

    def take_step():
        backward()
        reach("one step")
        scaler.step(optimizers[0])
        if habit == "two passes":
            reach(habit)
            backward()
        if habit == "two steps" and elastic and step == 2:
            dist.group.WORLD.abort()  # with no call before the second step, that is taken
        for each in optimizers[1:]:
            scaler.step(each)
        scaler.update()
        schedule.step()
        reach("skipped")

    while step < 5:
        if elastic:
            with elastic:
                take_step()
        else:
            take_step()
        step = elastic.step if elastic else step + 1
    assert not elastic or not failures or habit == "two steps"
    states = [each.state_dict()["state"] for each in optimizers]
    rates = schedule.last_epoch, optimizers[0].param_groups[0]["lr"]
    return parameters, list(model.buffers()), states, rates, scaler.state_dict()


@pytest.mark.ranks(1)
@pytest.mark.parametrize("habit", ["one step", "skipped", "two passes", "two steps"])
def test_a_dropped_step_leaves_no_trace(lighthouse, habit):
    start_alone()
    expected = train_with_habit(habit)
    torch.testing.assert_close(train_with_habit(habit, lighthouse), expected, rtol=0, atol=0)


def schedulers_of(make):
    def pair(optimizer):
        return [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)]

    kinds = [
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: numpy.cos(step / 9)),
        partial(lr_scheduler.MultiplicativeLR, lr_lambda=lambda step: 0.9),
        partial(lr_scheduler.StepLR, step_size=2),
        partial(lr_scheduler.MultiStepLR, milestones=[1, 4]),
        partial(lr_scheduler.OneCycleLR, max_lr=1, total_steps=9),
        partial(lr_scheduler.CyclicLR, base_lr=0.1, max_lr=1),
        partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=3),
        partial(swa_utils.SWALR, swa_lr=0.1),
        lr_scheduler.PolynomialLR,
        lr_scheduler.ReduceLROnPlateau,
        lambda optimizer: lr_scheduler.SequentialLR(optimizer, pair(optimizer), [3]),
        lambda optimizer: lr_scheduler.ChainedScheduler(pair(optimizer)),
    ]
    return [kind(make()) for kind in kinds]


def comparable(state):
    def plain(value):
        return (value.dtype, value.to_dense().tolist()) if torch.is_tensor(value) else value

    return transfer.map_leaves(state, plain)


@pytest.mark.ranks(2)
def test_torchs_optimizers_schedulers_and_scaler_are_copied(rank):
    torch.manual_seed(0)
    owners = [torch.amp.GradScaler("cpu"), nn.BatchNorm1d(2)]
    owners += schedulers_of(lambda: adamw([torch.zeros(1)]))
    for scheduler in owners[2:]:
        scheduler.optimizer.step()
        scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    kinds = [each for each in vars(torch.optim).values() if isinstance(each, type)]
    for kind in kinds:
        if kind is not torch.optim.Optimizer:
            weight = torch.zeros(2, 3, requires_grad=True)
            is_sparse = kind in (torch.optim.SparseAdam, torch.optim.SGD)
            weight.grad = torch.rand(2, 3).to_sparse() if is_sparse else torch.rand(2, 3)
            owners.append(kind([weight], **{"momentum": 0.9} if kind is torch.optim.SGD else {}))
            owners[-1].step(lambda: 1.0)
    states = [each.state_dict() for each in owners]
    transfer.check(states, "all")
    received = transfer.broadcast(None if rank else states, 0, wanted=True)
    if rank == 1:
        assert comparable(received) == comparable(states)
        assert received[1]._metadata == states[1]._metadata


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.ranks(2)
def test_what_a_peer_sends_runs_no_code(rank, tmp_path):
    state = None if rank else {"state": MakesFolder(tmp_path / "made")}
    with pytest.raises(TypeError, match="more than tensors and plain data"):
        transfer.broadcast(state, 0, wanted=True)
    assert not (tmp_path / "made").exists()


@pytest.mark.ranks(1)
def test_a_state_that_peers_would_not_take_is_refused_by_name(lighthouse):
    start_alone()
    model, optimizer, _ = attached_ddp()
    history = History()
    for history.sizes, name in [(collections.deque(), "collections.deque"), (lambda: 0, "lambda")]:
        with pytest.raises(TypeError, match=rf"of state\['history'\] holds .*{name}"):
            Elastic(model, optimizer, state={"history": history}, lighthouse=lighthouse)

    elastic = Elastic(model, optimizer, lighthouse=lighthouse)
    with pytest.raises(TypeError, match=r"this AdamW holds collections\.deque"), elastic:  # noqa: PT012
        optimizer.step()
        optimizer.state[next(model.parameters())]["recent"] = collections.deque()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("variable", ["ADASUM_JOB_KEY", "ADASUM_JOB"])
def test_a_process_with_another_key_or_name_stays_outside(rank, lighthouse, variable):
    shared = start_alone()
    model, optimizer, _ = attached_ddp()
    os.environ[variable] = f"of rank {rank}"
    if rank == 1:
        shared.wait(["started"])
        with pytest.raises(ValueError, match=rf"cannot join the job.* {variable}\b"):
            Elastic(model, optimizer, step=10**9, lighthouse=lighthouse)
        shared.set("refused", "")
        return
    elastic = Elastic(model, optimizer, lighthouse=lighthouse)
    while not shared.check(["refused"]):
        with elastic:
            assert (dist.get_world_size(), elastic.step < 10**9) == (1, True)
        shared.set("started", "")


@pytest.mark.ranks(1)
def test_a_job_on_a_network_needs_a_key(lighthouse):
    start_alone()
    model, optimizer, _ = attached_ddp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lighthouse_module, "_is_loopback", lambda host: False)
        with pytest.raises(ValueError, match="one secret in ADASUM_JOB_KEY"):
            Elastic(model, optimizer, lighthouse=lighthouse)

"""Training goes on when a rank is lost, and a replacement catches up."""

import random
import runpy
import signal
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchft  # noqa: F401  (forked workers then have it for free)
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from backend.test_reconfigure import needs_reconfigure
from support.attached import Model, Simulation, adamw, attached_ddp, batch
from support.elastic import (
    History,
    check_recovery,
    own_lighthouse,  # noqa: F401
    start_alone,
    until_all_have_joined,
)
from support.reference import assert_same_on_all_ranks, everyones
from torch_adasum import DistributedOptimizer, Elastic, attach

pytestmark = [needs_reconfigure, pytest.mark.transports("shared")]

EXAMPLE = Path(__file__).parents[3] / "examples" / "elastic.py"


@pytest.mark.parametrize(
    ("kind", "victim", "moment"),
    [
        ("attach", 0, "backward"),
        ("attach", 1, "reduced"),
        ("attach", 2, "stepped"),
        ("adasum", 0, "reduced"),
        ("mean", 1, "start"),
    ],
)
def test_the_weights_are_those_of_a_run_with_the_same_members(
    workers, lighthouse, kind, victim, moment
):
    check_recovery(workers, lighthouse=lighthouse, kind=kind, victim=victim, moment=moment)


def random_loss(workers, lighthouse, seed):
    choose = random.Random(seed)
    check_recovery(
        workers,
        lighthouse=lighthouse,
        kind=choose.choice(["attach", "attach", "adasum", "mean"]),
        victim=choose.randrange(3),
        moment=choose.uniform(0, 0.1),
        how=signal.SIGSTOP if seed % 5 == 0 else signal.SIGKILL,
    )


@pytest.mark.transports("gloo")
@pytest.mark.parametrize("seed", range(2))
def test_so_they_are_after_a_loss_at_a_random_moment(workers, lighthouse, seed):
    random_loss(workers, lighthouse, seed)


@pytest.mark.soak
@pytest.mark.transports("shared", "gloo")
@pytest.mark.parametrize("seeds", [range(at, at + 10) for at in range(0, 50, 10)], ids=str)
def test_so_they_are_in_many_trials(workers, lighthouse, seeds):
    for seed in seeds:
        random_loss(workers, lighthouse, seed)


@pytest.mark.ranks(2)
def test_the_furthest_checkpoint_wins_and_an_error_of_the_users_is_not_swallowed(rank, lighthouse):
    shared = start_alone()
    model, optimizer, _ = attached_ddp(nn.Sequential(nn.BatchNorm1d(5).double(), Model()))
    nn.init.constant_(model.module[0].weight, 1 + rank)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** (3 + rank))
    address = f" HTTP://{lighthouse}/ " if rank else lighthouse
    elastic = Elastic(
        model, optimizer, state={"scaler": scaler}, step=10**6 * rank, lighthouse=address
    )
    until_all_have_joined(elastic, 2)
    assert elastic.step >= 10**6
    assert (model.module[0].weight.tolist(), scaler.get_scale()) == ([2] * 5, 16)

    last, raises = elastic.step + 2, rank == 0
    while elastic.step < last:
        try:
            with elastic:
                optimizer.zero_grad()
                scaler.scale(model(batch(rank, elastic.step))).backward()
                scaler.unscale_(optimizer)
                if raises:
                    raise RuntimeError("the user's own")
                scaler.step(optimizer)
                scaler.update()
        except RuntimeError as error:
            assert str(error) == "the user's own"  # noqa: PT017
            shared.set("raised", "")
            raises = False
    assert shared.check(["raised"])
    assert optimizer.state[model.module[0].weight]["step"] == 2
    assert (
        len({str([p.tolist() for p in each]) for each in everyones(list(model.parameters()))}) == 1
    )


@pytest.mark.ranks(1)
@pytest.mark.parametrize("sync_every", [1, 2])
def test_a_step_that_always_fails_is_an_error(lighthouse, sync_every):
    start_alone()
    model = Model()
    optimizer = DistributedOptimizer(adamw(model.parameters()), sync_every=sync_every)
    elastic = Elastic(model, optimizer, lighthouse=lighthouse)
    with pytest.raises(RuntimeError, match="5 tries of a step failed, and no rank was lost"):  # noqa: PT012
        while elastic.step < 20:
            with elastic:
                dist.group.WORLD.abort()
                optimizer.step()


def hang_until_the_other_goes_on(rank, lighthouse):
    shared = start_alone(timeout=1)
    model, optimizer, _ = attached_ddp()
    elastic = Elastic(model, optimizer, lighthouse=lighthouse)
    until_all_have_joined(elastic, 2)
    if rank == 1:
        shared.wait(["alone"])
        return
    while dist.get_world_size() == 2:
        with elastic:
            dist.barrier()
    shared.set("alone", "")


def test_a_rank_that_hangs_is_lost_although_its_threads_run(workers, lighthouse):
    workers.run(2, hang_until_the_other_goes_on, {"rank": None, "lighthouse": lighthouse})


class Habit:
    """A loop in which rank 0 may call `fail` at one place, and rank 2 joins after that."""

    def __init__(self, name):
        self.name, self.dtype = name, torch.bfloat16 if name == "16 bits" else torch.float32
        self.model = DistributedDataParallel(Model(self.dtype))
        parameters = list(self.model.parameters())
        if name == "channels last":
            parameters[0].data = parameters[0].data.t().contiguous().t()
        if name == "two optimizers":
            self.optimizers = [adamw(parameters[:2]), adamw(parameters[2:])]
        elif name == "closure":  # the stretch scales SGD's momentum for the length of a step
            self.optimizers = [torch.optim.SGD(parameters, 0.01, momentum=0.9)]
        else:
            fused = partial(adamw, fused=True)
            self.optimizers = [(torch.optim.NAdam if name == "16 bits" else fused)(parameters)]
        attach(self.model, self.optimizers)
        self.scaler = torch.amp.GradScaler("cpu", enabled=name == "fused scaler")
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizers[0], 0.99)

    def step(self, step, fail):
        def closure():
            self.model.zero_grad()
            self.scaler.scale(self.model(batch(dist.get_rank(), step, self.dtype))).backward()
            fail()

        if self.name == "early scheduler":
            fail()
            self.schedule.step()
        for optimizer in self.optimizers:
            if self.name == "closure":
                optimizer.step(closure)
            else:
                closure()
                self.scaler.step(optimizer)
        self.scaler.update()


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "name",
    ["fused scaler", "early scheduler", "16 bits", "channels last", "two optimizers", "closure"],
)
def test_ranks_stay_equal_through_a_dropped_step_and_a_join(rank, lighthouse, name):
    warnings.simplefilter("ignore")
    shared, habit, history = start_alone(), Habit(name), History()
    if rank == 2:
        shared.wait(["gone on"])
    state = {"scaler": habit.scaler, "schedule": habit.schedule, "history": history}
    elastic = Elastic(habit.model, habit.optimizers, state=state, lighthouse=lighthouse)

    def fail():
        if rank == 0 and history.has_been(2) and not shared.check(["dropped"]):
            shared.set("dropped", "")
            time.sleep(0.2)  # the peer gets as far as its vote
            dist.group.WORLD.abort()
            dist.barrier()

    while not history.has_been(2, 3):
        with elastic:
            habit.step(elastic.step, fail)
            history.sizes.append(dist.get_world_size())
        if history.sizes[-8:] == [2] * 8:
            shared.set("gone on", "")
    assert elastic.step == len(history.sizes)
    assert_same_on_all_ranks(*(each.detach().contiguous() for each in habit.model.parameters()))
    states = habit.optimizers[0].state.values()
    assert len(set(everyones(str([v.dtype for state in states for v in state.values()])))) == 1


@pytest.mark.ranks(1)
def test_a_closure_keeps_its_arguments(lighthouse):
    class LineSearch(torch.optim.SGD):
        def step(self, closure):
            return closure(1, backward=False)

    start_alone()
    model = DistributedDataParallel(Model())
    optimizer = LineSearch(model.parameters())
    with Elastic(model, optimizer, lighthouse=lighthouse):
        assert optimizer.step(lambda trial, backward: (trial, backward)) == (1, False)


@pytest.mark.ranks(2)
def test_a_parameter_outside_the_model_is_shared_too(rank, lighthouse):
    start_alone()
    model, temperature = DistributedDataParallel(Model()), nn.Parameter(torch.tensor(1.0 + rank))
    optimizers = adamw(model.parameters()), DistributedOptimizer(adamw([temperature]))
    elastic = Elastic(model, optimizers, step=10**6 * rank, lighthouse=lighthouse)
    until_all_have_joined(elastic, 2)
    assert temperature.item() == 2
    with elastic:
        (temperature * model(batch(rank, 0))).backward()
        for each in optimizers:
            each.step()
    assert temperature.item() != 2
    assert_same_on_all_ranks(temperature.detach().view(1))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("furthest", ["members", "checkpoint"])
def test_a_newcomer_may_bring_pending_local_steps(rank, lighthouse, furthest):
    shared = start_alone()
    weight = nn.ParameterList([torch.full([1], 100.0 * rank)])
    plain = torch.optim.SGD(weight.parameters(), 1)
    optimizer = DistributedOptimizer(plain, dist.ReduceOp.AVG, sync_every=3)
    weight[0].grad = -torch.ones(1)
    if rank == 1:
        optimizer.step()
        shared.wait(["started"])
    step = 10**6 * (rank == (furthest == "checkpoint"))
    elastic = Elastic(weight, optimizer, step=step, lighthouse=lighthouse)
    shared.set("started", "")
    until_all_have_joined(elastic, 2)
    for _ in range(3):
        with elastic:
            weight[0].grad = -torch.ones(1)
            optimizer.step()
    assert weight[0].item() == {"members": 3, "checkpoint": 104}[furthest]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("backend", ["cpu:adasum,cuda:gloo", "cpu:gloo,cuda:adasum"])
def test_half_a_group_is_refused(lighthouse, backend):
    start_alone(backend=backend)
    model = Model()
    with pytest.raises(ValueError, match="for all devices"):
        Elastic(model, adamw(model.parameters()), lighthouse=lighthouse)


@pytest.mark.ranks(1)
def test_bad_arguments_are_refused(lighthouse):
    model = Model()
    optimizer = adamw(model.parameters())
    with pytest.raises(RuntimeError, match="enable_reconfigure=True"):
        Elastic(model, optimizer, lighthouse=lighthouse)
    start_alone()
    ddp = DistributedDataParallel(model)
    for given, keywords, complaint in [
        (model, {}, "not data-parallel"),
        (DistributedDataParallel(Model(), static_graph=True), {}, "static_graph"),
        (ddp, {"state": {"epoch": 3}}, "state_dict"),
        (ddp, {"step": -1}, "whole number"),
        (ddp, {"lighthouse": " "}, "TORCHFT_LIGHTHOUSE"),
        (ddp, {"lighthouse": "127.0.0.1:port"}, "must be like"),
    ]:
        with pytest.raises((TypeError, ValueError), match=complaint):
            Elastic(given, optimizer, **{"lighthouse": lighthouse} | keywords)


# Loads torch first, so that a process joins as soon as the test tells it to.
ON_CUE = """
import runpy, sys, torch, torch._dynamo, torchft
torch.set_default_dtype(torch.float64)
torch.set_num_threads(1)
print(flush=True)
input()
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.long
def test_the_example_survives_rank_0_and_ends_with_the_reference_weights(
    workers, tmp_path, lighthouse
):
    def start(process):
        print(file=process.stdin, flush=True)

    def await_ranks(process, size):
        assert any(f"{size} ranks" in line for line in process.stdout)

    options = ["--lighthouse", lighthouse, "--steps", "150", "--pause", "0.01", "--save"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    first, second, spare, late = processes = [
        subprocess.Popen(
            [sys.executable, "-u", "-c", ON_CUE, EXAMPLE, *options, tmp_path / f"{i}.pt"], **pipes
        )
        for i in range(4)
    ]
    try:
        for each in processes:
            each.stdout.readline()
        start(first)
        await_ranks(first, 1)
        start(second)
        await_ranks(second, 2)
        await_ranks(second, 2)
        first.kill()
        await_ranks(second, 1)
        start(spare)
        for each in second, spare:
            each.communicate(timeout=120)
            assert each.returncode == 0
        said = late.communicate("\n", timeout=120)[0]
        assert ("has finished at step 150" in said, late.returncode) == (True, 0)
        assert not (tmp_path / "3.pt").exists()
    finally:
        for each in processes:
            each.kill()

    saved, theirs = (torch.load(tmp_path / f"{i}.pt") for i in (1, 2))
    torch.testing.assert_close(saved, theirs, rtol=0, atol=0)
    assert torch.tensor(saved["ranks"]).unique_consecutive().tolist() == [1, 2, 1, 2]
    workers.run(1, check_example, {"path": tmp_path / "1.pt"})


def check_example(path):
    saved, example = torch.load(path), runpy.run_path(EXAMPLE)
    torch.set_default_dtype(torch.float64)
    simulation = Simulation(1, example["make_model"]())
    for step, simulation.size in enumerate(saved["ranks"]):
        simulation.reduce(lambda model, rank, step=step: example["loss_of"](model, step, rank))
        simulation.step(0.01 * (1 - step / 150))
    torch.set_default_dtype(torch.float32)
    simulation.check(saved["weights"].values(), tolerance=1e-7)

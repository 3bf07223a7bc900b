"""With `keep`, a run counts in the tuned run's steps."""

import io
import itertools
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

from support.attached import RATE, Model, adamw, attached_ddp, batch, train
from support.clocked import ClockedRun, logged
from support.layouts import mesh_of, shard, split
from support.reference import bits, everyones
from torch_adasum import attach
from torch_adasum._attach.clock.clock import Clock
from torch_adasum._attach.measurement import Measurement

pytestmark = pytest.mark.transports("shared")

TOTAL = 9


def falling(step):
    return 1 - step / TOTAL


def run(model, optimizer, attachment, position, dtype=torch.float64, stop=None):
    scheduler = attachment.follow(lr_scheduler.LambdaLR(optimizer, falling))
    for step in itertools.islice(attachment.steps(TOTAL), stop):
        assert optimizer.param_groups[0]["lr"] == RATE * falling(step)
        train(model, optimizer, [attachment.steps_taken], position, dtype)
        scheduler.step()


def check_run(model, size, position, tuned_for=1, keep="loss", dtype=torch.float64, hidden=7):
    optimizer = adamw(model.parameters(), foreach=False)
    attachment = attach(model, optimizer, tuned_for, keep=keep)
    run(model, optimizer, attachment, position, dtype)
    expected = ClockedRun(size, Model(dtype, hidden), tuned_for, keep)
    expected.run(TOTAL, lambda step: RATE * falling(step), dtype)
    expected.check(model.parameters(), attachment, 1e-9 if dtype == torch.float64 else 2e-5)
    assert (attachment.progress, attachment.finished) == (TOTAL, True)
    if dist.is_initialized():
        assert len(set(map(str, everyones(attachment.state_dict())))) == 1


@pytest.mark.ranks(3)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_any_tuned_for(rank, size, wrapper):
    cases = [*itertools.product([0.5, 1, 2, 3, 7.5], ["loss", "samples"]), (2, None), (5, None)]
    for (tuned_for, keep), dtype in zip(
        cases, itertools.cycle(2 * [torch.float32] + [torch.float64])
    ):
        model = Model(dtype)
        model = DistributedDataParallel(model) if wrapper == "ddp" else shard(model, mesh_of(dp=3))
        check_run(model, size, rank, tuned_for, keep, dtype)


@pytest.mark.ranks(4)
def test_under_hsdp_and_tensor_parallelism(rank, size):
    check_run(shard(Model(), mesh_of(replicas=2, shards=2)), size, rank, tuned_for=1.5)
    mesh = mesh_of(dp=2, tp=2)
    model = shard(split(Model(hidden=8), mesh["tp"]), mesh["dp"])
    check_run(model, 2, mesh["dp"].get_local_rank(), hidden=8)


@pytest.mark.parametrize("tuned_for", [1, 3])
def test_with_no_process_group(tuned_for):
    check_run(Model(), 1, 0, tuned_for)


@pytest.mark.ranks(1)
def test_a_recipe_for_many_ranks_on_one():
    check_run(DistributedDataParallel(Model()), 1, 0, tuned_for=2)
    check_run(shard(Model(), mesh_of(dp=1)), 1, 0, tuned_for=2)


def linear(tuned_for=1, dtype=torch.float32, **arguments):
    model = DistributedDataParallel(nn.Linear(4, 1, bias=False, dtype=dtype))
    optimizer = torch.optim.SGD(model.parameters(), 1)
    attachment = attach(model, optimizer, tuned_for, **{"keep": "loss", **arguments})

    def step(gradient):
        optimizer.zero_grad()
        model(gradient).sum().backward()
        optimizer.step()

    return step, attachment


@pytest.mark.ranks(4)
@pytest.mark.parametrize("tuned_for", [1, 1.5, 2])
@pytest.mark.parametrize("compression", [None, torch.float16], ids=str)
def test_equal_gradients_advance_by_one_and_orthogonal_ones_by_the_batch(
    rank, size, tuned_for, compression
):
    for gradient, advance, on_64 in (
        (torch.ones(4), 1, 1),
        (torch.eye(4)[rank], size / tuned_for, 64 / tuned_for),
    ):
        step, attachment = linear(tuned_for, compression=compression)
        with pytest.raises(RuntimeError, match="a forecast needs a step"):
            attachment.forecast(64)
        for _ in range(2):
            step(gradient)
            assert attachment.advance == pytest.approx(advance)
        assert attachment.stats()["adasum/effective_ranks"] == pytest.approx(tuned_for * advance)
        assert attachment.forecast(64) == pytest.approx(on_64)
        assert attachment.forecast(1) == pytest.approx(1 / tuned_for)


@pytest.mark.ranks(2)
def test_agreement_counts_less_as_a_run_settles_unless_it_is_whole(rank):
    half = torch.eye(4)[rank] + torch.eye(4)[3]  # a correlation of 1/2
    for gradient, first, last in (half, 4 / 3, 2 / (1 + 0.15 / 1.15)), (torch.ones(4), 1, 1):
        (step, attachment), advances = linear(), []
        for _ in range(160):
            step(gradient)
            advances.append(attachment.advance)
            assert attachment.stats()["adasum/effective_ranks"] == advances[-1]
        assert advances[0] == pytest.approx(first)
        assert advances[128:] == pytest.approx(32 * [last])


@pytest.mark.ranks(3)
def test_the_forecast_for_the_runs_own_ranks_is_what_it_has_saved(rank):
    model, optimizer, attachment = attached_ddp(keep="loss")
    train(model, optimizer, range(6))
    assert 1.1 < attachment.progress / 6 < 3
    assert attachment.forecast(3) == pytest.approx(attachment.progress / 6)


@pytest.mark.parametrize("total", [300, 1000, 16000])
@pytest.mark.parametrize(("ranks", "tuned_for"), [(2, 1), (8, 1), (8, 16)])
def test_the_forecast_knows_that_more_ranks_have_fewer_steps_to_settle(total, ranks, tuned_for):
    def clock_after_run(ranks):
        clock = Clock(tuned_for, "loss")
        clock.count_ranks, clock.total = lambda: ranks, total
        while clock.now.progress < total:
            clock.tick(clock.pace(Measurement(correlation=0.05)))
        return clock

    saved = total / clock_after_run(64).now.steps_taken
    assert clock_after_run(ranks).forecast(64) == pytest.approx(saved, rel=0.1)


@pytest.mark.parametrize("seed", range(20))
def test_steps_every_and_schedulers_agree_with_plain_counting(seed):
    draw, model = random.Random(seed), Model()
    tuned_for, total = draw.choice([0.1, 0.3, 0.4, 1, 2.5, 10]), draw.randint(8, 20)
    interval, epoch = draw.randint(1, 6), draw.choice([1, 1, 4])
    make = draw.choice(
        [
            lambda each: lr_scheduler.CosineAnnealingLR(each, total // epoch),
            lambda each: lr_scheduler.OneCycleLR(each, 0.1, total // epoch + 3),
            lambda each: lr_scheduler.SequentialLR(
                each, [lr_scheduler.LinearLR(each), lr_scheduler.StepLR(each, 2)], [2]
            ),
            lambda each: lr_scheduler.ChainedScheduler([lr_scheduler.ExponentialLR(each, 0.9)]),
        ]
    )
    plain, rates = make(optimizer := adamw(Model().parameters())), []
    for _ in range(total // epoch + 1):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        plain.step()

    optimizer = adamw(model.parameters())
    attachment = attach(model, optimizer, tuned_for, keep="samples")
    scheduler, seen, crossed = attachment.follow(make(optimizer), every=epoch), [], []
    assert not attachment.every(interval)
    for step in attachment.steps(total):
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rates[step // epoch])
        if draw.random() < 0.8:  # a pass without a step counts too
            train(model, optimizer, [0], position=0)
            scheduler.step()
            crossed.append((len(seen), attachment.every(interval)))
        seen.append(step)
    tenths = round(10 * tuned_for)
    assert seen == [10 * i // tenths for i in range(-(-total * tenths // 10))]
    ends = [*seen, total]
    assert crossed == [(i, ends[i + 1] // interval > ends[i] // interval) for i, _ in crossed]


def test_a_loop_for_each_epoch_goes_on_and_must_have_a_later_end():
    attachment = attach(model := Model(), adamw(model.parameters()), 0.5, keep="samples")
    epochs = [[*attachment.steps(4 * (epoch + 1), data=range(3))] for epoch in range(2)]
    assert epochs == [[(0, 0), (2, 1)], [(4, 2), (6, 0)]]
    with pytest.raises(ValueError, match="already at step 8"):
        next(attachment.steps(4))
    attachment.load_state_dict(attachment.state_dict())
    assert [*attachment.steps(8)] == []  # a finished run may be resumed


def test_a_loop_that_was_left_by_break_counts_too():
    attachment = attach(model := Model(), optimizer := adamw(model.parameters()))
    for _ in attachment.steps(1):
        train(model, optimizer, [0], position=0)
        break
    with pytest.raises(ValueError, match="already at step 1"):
        next(attachment.steps(1))


def test_what_cannot_follow_is_refused():
    model = Model()
    attachment = attach(model, optimizer := adamw(model.parameters()), keep="LOSS")
    with pytest.raises(TypeError, match=r"ReduceLROnPlateau follows a metric.*every"):
        attachment.follow(lr_scheduler.ReduceLROnPlateau(optimizer))
    with pytest.raises(TypeError, match="one of torch's schedulers, not function"):
        attachment.follow(falling)
    with pytest.raises(ValueError, match="total is -1"):
        attachment.steps(-1)
    with pytest.raises(RuntimeError, match=r"needs more batches.*start anew"):
        list(attachment.steps(5, data=iter(range(3))))

    scheduler = attachment.follow(lr_scheduler.StepLR(optimizer, 1))
    scheduler.load_state_dict(scheduler.state_dict() | {"last_epoch": 50})
    with pytest.raises(RuntimeError, match="at step 50, but the attachment only at 3"):
        scheduler.step()
    before = attachment.state_dict()
    for state, cause in ({"version": 9}, "version 9"), (before | {"progress": None}, "'progress'"):
        with pytest.raises(ValueError, match=cause):
            attachment.load_state_dict(state)
    assert attachment.state_dict() == before


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("keep", "advance"), [("loss", 1), ("samples", 2)])
def test_a_step_that_is_skipped_counts_once(rank, keep, advance, fused):
    model, optimizer, attachment = attached_ddp(
        Model(torch.float32), lambda each: adamw(each, fused=fused), keep=keep
    )
    scaler = torch.amp.GradScaler("cpu")
    for step, factor in enumerate([torch.inf, torch.inf, 1]):
        optimizer.zero_grad()
        scaler.scale(model(batch(rank, step, torch.float32)) * (factor if rank else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        if rank and step < 2:  # asking changes nothing
            assert (attachment.progress, attachment.steps_taken) == (advance * (step + 1), step + 1)
    assert attachment.steps_taken == 3
    assert len(set(map(str, everyones(attachment.state_dict())))) == 1


@pytest.mark.ranks(2)
def test_only_the_first_optimizers_real_steps_move_it(rank):
    model = DistributedDataParallel(Model())
    parameters = [*model.parameters()]
    optimizers = [adamw(parameters[:2]), adamw(parameters[2:])]
    attachment = attach(model, optimizers, keep="loss")
    get_state_dict(model, optimizers)  # which takes a step with zeros
    assert attachment.progress == 0
    for step in range(3):
        model.zero_grad()
        model(batch(rank, step)).backward()
        for each in optimizers[:: 1 if step % 2 else -1]:
            each.step()
    expected = ClockedRun(2)
    get_state_dict(expected.model, expected.optimizer)
    while len(expected.advances) < 3:
        expected.run(expected.progress + 0.1)
    expected.check(parameters, attachment)


@pytest.mark.ranks(2)
def test_join_is_refused(rank):
    model, optimizer, _ = attached_ddp(keep="loss")
    with pytest.raises(RuntimeError, match="Join does not work with keep"), Join([model]):
        train(model, optimizer, [0])


class Job:
    """It has dropout, and shuffles its data."""

    def __init__(self, group=None):
        self.model = DistributedDataParallel(
            nn.Sequential(nn.Dropout(0.2), Model()), process_group=group
        )
        self.optimizer = adamw(self.model.parameters())
        self.attachment = attach(self.model, self.optimizer, keep="loss", whole_model=True)
        self.scheduler = self.attachment.follow(lr_scheduler.CosineAnnealingLR(self.optimizer, 30))
        ranks, rank = dist.get_world_size(group), dist.get_rank(group)
        self.loader = DataLoader(range(24), 2, sampler=DistributedSampler(range(24), ranks, rank))
        self.parts = [self.model, self.optimizer, self.attachment, self.scheduler]
        self.seen = []

    def run(self, stop=None):
        for _, samples in itertools.islice(self.attachment.steps(30, data=self.loader), stop):
            self.seen.append(samples.tolist())
            self.optimizer.zero_grad()
            self.model(torch.cat([batch(0, each) for each in samples.tolist()])).backward()
            self.optimizer.step()
            self.scheduler.step()
        return self

    def save(self):
        torch.save(
            [torch.get_rng_state(), *(each.state_dict() for each in self.parts)],
            file := io.BytesIO(),
        )
        return file.getvalue()

    def load(self, saved):
        generator, *states = torch.load(io.BytesIO(saved))
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict(state)
        torch.set_rng_state(generator)
        assert not self.attachment.every(1)
        return self


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stop", [4, 6])
def test_a_resumed_run_goes_on_bit_for_bit_and_on_other_ranks_at_its_place(rank, stop):
    whole, first = Job().run(), Job().run(stop)
    saved = first.save()
    rest = Job().load(saved).run()
    assert first.seen + rest.seen == whole.seen
    assert whole.seen[:4] != whole.seen[4:8]
    assert [*map(bits, rest.model.parameters())] == [*map(bits, whole.model.parameters())]

    group = dist.new_group([0, 1])
    if rank < 2:
        fewer = Job(group).load(saved)
        assert fewer.attachment.progress == first.attachment.progress
        fewer.run()
        assert fewer.scheduler.last_epoch == 30
        fewer.loader.sampler.set_epoch(1)
        assert fewer.seen[0] == [*fewer.loader][(stop - 4) * 3 // 2].tolist()


@pytest.mark.ranks(2)
def test_a_distributed_checkpoint_and_a_plain_start(tmp_path):
    first, folder = Job().run(3), everyones(tmp_path)[0]
    dcp.save({"clock": first.attachment}, checkpoint_id=folder)
    loaded = Job().attachment
    dcp.load({"clock": loaded}, checkpoint_id=folder)
    assert loaded.state_dict() == first.attachment.state_dict()
    assert next(loaded.steps(30, start=20)) == int(first.attachment.progress)

    started = Job()
    assert next(started.attachment.steps(30, start=20)) == started.scheduler.last_epoch == 20


@pytest.mark.ranks(2)
def test_the_start_is_announced_once(rank):
    with logged() as lines:
        linear(tuned_for=4)
    assert len(lines) == (rank == 0)
    assert all("2 ranks, so 0.5 times the tuned run's batch" in each for each in lines)

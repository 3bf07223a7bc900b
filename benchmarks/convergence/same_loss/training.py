"""One run. All methods see the same samples in the same order, as far as they get."""

import copy
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch._dynamo  # optimizers import it; forked ranks inherit it
import torch.distributed as dist
import torch.distributed.fsdp  # likewise for attach
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_adasum as adasum
from benchmarks.common.sweep import on_ranks
from benchmarks.common.tasks import evaluate, loss_of
from benchmarks.convergence.same_loss import simulation
from benchmarks.convergence.same_loss.gradients import trained
from benchmarks.convergence.same_loss.tasks import Recipe
from torch_adasum._attach.clock.clock import Clock

MOMENTUM, WARM_UP, NOISE = 0.9, 0.05, 100


class Run(NamedTuple):
    method: str  # "mean", "adascale", "attach", or "real" for attach on real processes
    ranks: int
    total: int  # the steps of the tuned run, or of the mean
    exponent: float = 0  # the rate is the task's times 2 to this power
    momentum: float = MOMENTUM
    tuned_for: int = 1
    is_faulty: bool = False  # one rank adds NOISE times its length, on every tenth step
    seed: int = 0


class Outcome(NamedTuple):
    validation: float
    test: float
    steps: int
    forecast: float = 0  # for the task's most ranks


class Training:
    def __init__(self, task: Recipe, run: Run) -> None:
        torch.manual_seed(run.seed)
        self.task, self.run, self.model = task, run, task.model()
        self.average = copy.deepcopy(self.model) if task.average else self.model
        kind = torch.optim.SGD if task.sgd else torch.optim.AdamW
        parameters = trained(self.model).values()
        self.optimizer = kind(parameters, weight_decay=task.decay, fused=True)
        self.momentum, self.steps, self.forecast = run.momentum, 0, 0.0

    def batches(self) -> Iterator[list[torch.Tensor]]:
        """Inputs and targets, with a row for each rank."""
        size, order = self.run.ranks * self.task.batch, torch.empty(0, dtype=torch.long)
        generator = torch.Generator().manual_seed(self.run.seed)
        while True:
            if len(order) < size:
                order = torch.cat(
                    [order, torch.randperm(len(self.task.train[0]), generator=generator)]
                )
            samples, order = order[:size].view(self.run.ranks, -1), order[size:]
            yield [each[samples] for each in self.task.train]

    def step(self, progress: float, stretch: float = 1, decay: float = 1) -> None:
        """A linear warm-up, then a cosine."""
        task, share = self.task, int(progress) / self.run.total
        warm = min(1, (int(progress) + 1) / (WARM_UP * self.run.total))
        rate = task.rate * 2**self.run.exponent * warm * (1 + math.cos(math.pi * share)) / 2
        group = self.optimizer.param_groups[0]
        group.update(lr=rate * stretch, weight_decay=task.decay * decay)
        if task.sgd:
            self._set_momentum_of_sgd()
        else:
            group["betas"] = self.momentum, 0.999
        if task.clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), task.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1

    def _set_momentum_of_sgd(self) -> None:
        """As in Adam, a shorter one leaves the step's length alone."""
        dampening = 1 - (1 - self.momentum) / (1 - MOMENTUM)
        self.optimizer.param_groups[0].update(momentum=self.momentum or 1e-9, dampening=dampening)

    def update_average(self, advance: float) -> None:
        if self.average is not self.model:
            advance *= self.task.batches / self.run.total
            pairs = zip(
                *(each.state_dict().values() for each in (self.average, self.model)), strict=True
            )
            for average, now in pairs:
                if now.is_floating_point():
                    average.lerp_(now, 1 - self.task.average**advance)

    def outcome(self) -> Outcome:
        return Outcome(*evaluate(self.task, self.average.eval()), self.steps, self.forecast)


def with_mean(training: Training) -> None:
    task, run = training.task, training.run
    normalizes = any(isinstance(each, nn.BatchNorm1d) for each in training.model.modules())
    for step, batch in zip(range(run.total), training.batches(), strict=False):
        if run.ranks > 1 and normalizes:  # each rank's statistics
            rows = task.gradients(training.model, *batch)
            simulation.AdaScale(run.ranks, 1).reduce(training.model, rows)
        else:
            loss_of(training.model, *(each.flatten(0, 1) for each in batch)).backward()
        training.step(step)
        training.update_average(1)


def with_adascale(training: Training) -> None:
    """It was made for SGD. The root of its gain is the counterpart for Adam."""
    task, run, progress = training.task, training.run, 0.0
    adascale, batches = simulation.AdaScale(run.ranks, run.tuned_for), training.batches()
    while progress < run.total:
        rows = task.gradients(training.model, *next(batches))
        gain = adascale.reduce(training.model, rows)
        training.step(progress, gain if task.sgd else math.sqrt(gain))
        training.update_average(gain)
        progress += gain


def with_attach(training: Training) -> None:
    """The reduction is simulated, and the clock is the product's."""
    task, run, batches = training.task, training.run, training.batches()
    clock = Clock(run.tuned_for, "loss")
    clock.count_ranks, clock.total = lambda: run.ranks, run.total
    while clock.now.progress < run.total:
        rows = task.gradients(training.model, *next(batches))
        for each in rows if run.is_faulty and training.steps % 10 == 9 else []:
            each[-1] += torch.randn_like(each[-1]) * NOISE * each[-1].square().mean().sqrt()
        pace = clock.pace(simulation.reduce(training.model, rows, clock.scale()))
        training.momentum = run.momentum**pace.stretch
        decay = pace.advance / pace.stretch if pace.advance < 1 else 1
        training.step(clock.now.progress, pace.stretch, decay)
        clock.tick(pace)
        training.update_average(clock.now.advance)
    training.forecast = clock.forecast(task.ranks[-1])


def on_real_ranks(task: Recipe, run: Run) -> Training:
    training = Training(task, run)
    model = DistributedDataParallel(training.model)
    attachment = adasum.attach(model, training.optimizer, run.tuned_for, keep="loss")
    for step, batch in attachment.steps(run.total, data=training.batches()):
        loss_of(model, *(each[dist.get_rank()] for each in batch)).backward()
        training.step(step)
        training.update_average(attachment.advance)
    training.forecast = attachment.forecast(task.ranks[-1])
    return training


def perform(task: Recipe, run: Run) -> Outcome:
    if run.method == "real":
        return on_ranks(run.ranks, partial(on_real_ranks, task, run), Training.outcome)
    training = Training(task, run)
    {"mean": with_mean, "adascale": with_adascale, "attach": with_attach}[run.method](training)
    return training.outcome()

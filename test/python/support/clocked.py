"""A run that follows the clock, simulated in one process from the manual's definitions."""

import contextlib
import itertools
import logging
import statistics

import pytest
import torch

from support import reference
from support.attached import DECAY, RATE, Simulation, batch


@contextlib.contextmanager
def logged():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("torch_adasum").addHandler(handler)
    yield lines
    logging.getLogger("torch_adasum").removeHandler(handler)


def gain(ranks, correlation):
    return ranks / (1 + (ranks - 1) * correlation)


def correlation_of(inputs, width):
    """Over the pairs that meet in the first stage, of `width` neighbours."""
    pairs = itertools.combinations(range(len(inputs)), 2)
    products = [(inputs[i] * inputs[j]).sum() for i, j in pairs if i // width == j // width]
    squares = [each.square().sum() for each in inputs]
    return (torch.stack(products).mean() / torch.stack(squares).mean()).item()


class ClockedRun(Simulation):
    def __init__(self, size, model=None, tuned_for=1, keep="loss"):
        super().__init__(size, model, tuned_for)
        self.keep, self.progress, self.advance, self.stretch = keep, 0, 0, 1
        self.correlations, self.advances = [], []

    def correlation(self):
        if self.size == 1 or not self.correlations:
            return 0
        weights = [0.75**age for age in range(len(self.correlations))]
        return max(0, statistics.fmean(self.correlations[::-1], weights))

    def take_step(self, loss_of, rate=RATE, clip=None):
        size, tuned_for, parameters = self.size, self.tuned_for, [*self.model.parameters()]
        by_rank = [torch.autograd.grad(loss_of(self.model, i), parameters) for i in range(size)]
        lengths, correlations = [], []
        for parameter, *inputs in zip(parameters, *by_rank, strict=True):
            result, length = reference.normalized(inputs)
            result = result / gain(tuned_for, self.correlation()) ** 0.5
            parameter.grad = (sum(inputs) / size if size == tuned_for else result).to(parameter)
            lengths.append(length)
            if size > 1:
                correlations.append(correlation_of(inputs, 2 if parameter.itemsize == 8 else 8))
        self.correlations += [min(1, statistics.fmean(correlations))] if correlations else []
        common = self.correlation()
        self.stretch = statistics.fmean(lengths) / gain(tuned_for, common) ** 0.5
        self.stretch = 1 if size == tuned_for else self.stretch

        self.advance = size / tuned_for if self.keep else 1
        if self.keep == "loss" and size > tuned_for:
            share = max(0.15, 1 - len(self.advances) / 150)
            counted = share * common / (share * common + 1 - common)
            self.advance = gain(size, counted) / gain(tuned_for, counted)
        if clip:
            torch.nn.utils.clip_grad_norm_(parameters, clip)
        self.optimizer.param_groups[0].update(
            lr=rate * self.stretch,
            betas=(0.9**self.stretch, 0.999),
            weight_decay=DECAY * (self.advance / self.stretch if self.advance < 1 else 1),
        )
        self.optimizer.step()
        self.advances.append(self.advance)
        self.progress = round(sum(self.advances), 12)

    def run(self, total, rate_at=lambda step: RATE, dtype=torch.float64):
        while self.progress < total:
            taken = len(self.advances)
            loss_of = lambda model, rank, taken=taken: model(batch(rank, taken, dtype))  # noqa: E731
            self.take_step(loss_of, rate_at(int(self.progress)))
        return self

    def check(self, parameters, attachment=None, tolerance=1e-9):
        if attachment:
            assert attachment.steps_taken == len(self.advances)
        super().check(
            parameters, attachment if torch.distributed.is_initialized() else None, tolerance
        )
        if attachment and not attachment.finished:
            assert attachment.progress == pytest.approx(self.progress, abs=100 * tolerance)

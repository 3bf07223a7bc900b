"""The one rule that decides whether attach stretches an optimizer rightly."""

import math

import pytest
import torch
from torch import nn

from support.attached import attached_ddp, stretch_of

STRETCH = math.sqrt(2)


class Given(nn.Module):
    """Its gradient is its input."""

    def __init__(self, side=4, dtype=torch.float64):
        super().__init__()
        generator = torch.Generator().manual_seed(1)
        self.weight = nn.Parameter(torch.randn(side, side, generator=generator).to(dtype))
        gradient, other = torch.randn(2, side, side, generator=generator, dtype=torch.float64)
        other -= gradient * (gradient * other).sum() / gradient.square().sum()
        self.gradient, self.across = gradient, other * gradient.norm() / other.norm()

    def forward(self, gradient):
        return (self.weight * gradient.to(self.weight)).sum()

    def part(self, rank):
        """The two ranks' parts are orthogonal, and come to `gradient`."""
        return (self.gradient + (-1) ** rank * self.across) / STRETCH


def plain_step(optimizer, backward):
    backward()
    optimizer.step()


class Run:
    """On two ranks under attach if `rank` is given, and else the plain run."""

    def __init__(self, make, rank=None, step=plain_step, **model):
        self.model = self.module = Given(**model)
        self.rank, self.take_step = rank, step
        if rank is None:
            self.optimizer = make(list(self.model.parameters()))
        else:
            self.model, self.optimizer, self.attachment = attached_ddp(
                self.module, lambda parameters: make(list(parameters))
            )
        getattr(self.optimizer, "train", lambda: None)()
        self.steps = 0

    def step(self, agreeing=False):
        """Returns the change of the weights."""
        alike = agreeing or self.rank is None
        gradient = self.module.gradient if alike else self.module.part(self.rank)

        def backward():
            self.model.zero_grad()
            self.model(gradient).backward()

        self.steps += 1
        torch.manual_seed(self.steps)
        before = self.module.weight.detach().clone()
        self.take_step(self.optimizer, backward)
        return (self.module.weight.detach() - before).double()


def assert_stretched(change, plain, tolerance):
    assert plain.any()
    assert (change - STRETCH * plain).norm() <= tolerance * STRETCH * plain.norm()


def check_settled(make, rank, settling=60, tolerance=0.02, **arguments):
    """Over 12 steps, which is a whole number of a Lookahead's periods."""
    ours, plain = Run(make, rank, **arguments), Run(make, **arguments)
    changes = [torch.stack([run.step() for _ in range(settling + 12)]) for run in (ours, plain)]
    assert_stretched(*(each[settling:].sum(0) for each in changes), tolerance)
    assert stretch_of(ours.attachment) == pytest.approx(STRETCH, rel=1e-5)
    return ours, plain


def check_one_step(make, rank, tolerance=0.02, **arguments):
    """For an optimizer that never settles. Ranks that agree take the plain steps up to it."""
    ours, plain = Run(make, rank, **arguments), Run(make, **arguments)
    for _ in range(12):
        ours.step(agreeing=True)
        plain.step()
    assert_stretched(ours.step(), plain.step(), tolerance)
    assert stretch_of(ours.attachment) == pytest.approx(STRETCH, rel=1e-5)


class Watched(dict):
    """A parameter group that notes the first value that each setting is given."""

    def __init__(self, group):
        super().__init__(group)
        self.given = {}

    def __setitem__(self, name, value):
        self.given.setdefault(name, value)
        super().__setitem__(name, value)


def settings_in_step(run):
    """Those that a further step changes."""
    groups = run.optimizer.param_groups
    groups[0] = Watched(groups[0])
    run.step()
    return groups[0].given

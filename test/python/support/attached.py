"""A small model, and its training under attach simulated in one process from the definitions."""

import statistics

import torch
import torch.distributed as dist
import torch.distributed.fsdp  # slow to import; forked workers inherit it
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from support import reference
from torch_adasum import attach

RATE, DECAY = 0.01, 0.1


class Model(nn.Module):
    """Its sizes give uneven shards, and `head` gives empty ones."""

    def __init__(self, dtype=torch.float64, hidden=7):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.head = nn.Linear(5, hidden), nn.Linear(hidden, 5), nn.Linear(5, 1)
        self.to(dtype)

    def forward(self, x):
        y = self.head(self.down(self.up(x).tanh()).tanh())
        return (y - x[:, :1] * x[:, 1:2] - 0.3).square().mean()


def batch(position, step, dtype=torch.float64):
    generator = torch.Generator().manual_seed(100 * step + position)
    return torch.randn(3, 5, generator=generator, dtype=torch.float64).to(dtype)


def adamw(parameters, **settings):
    return torch.optim.AdamW(parameters, RATE, weight_decay=DECAY, **settings)


def attached_ddp(model=None, make=adamw, ddp=None, **arguments):
    model = DistributedDataParallel(Model() if model is None else model, **ddp or {})
    optimizer = make(model.parameters())
    return model, optimizer, attach(model, optimizer, **arguments)


def train(model, optimizer, steps, position=None, dtype=torch.float64):
    for step in steps:
        optimizer.zero_grad()
        model(batch(dist.get_rank() if position is None else position, step, dtype)).backward()
        optimizer.step()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def stretch_of(attachment):
    return attachment.stats()["adasum/stretch"]


class Simulation:
    def __init__(self, size, model=None, tuned_for=1):
        self.model = Model() if model is None else model
        self.size, self.tuned_for = size, tuned_for
        self.optimizer = adamw(self.model.parameters())

    def reduce(self, loss_of):
        """`loss_of(model, position)` may return None, for a rank that gives nothing."""
        parameters = [each for each in self.model.parameters() if each.requires_grad]
        by_position = [
            [None] * len(parameters)
            if (loss := loss_of(self.model, position)) is None
            else torch.autograd.grad(loss, parameters, allow_unused=True)
            for position in range(self.size)
        ]
        self.lengths = []
        for parameter, *given in zip(parameters, *by_position, strict=True):
            inputs = [torch.zeros_like(parameter) if each is None else each for each in given]
            gradient, length = reference.normalized(inputs, self.tuned_for)
            used = any(each is not None for each in given)
            parameter.grad = gradient.to(parameter) if used else None
            self.lengths.append(length)
        self.stretch = statistics.mean(filter(None, self.lengths))

    def step(self, rate=RATE, beta=0.9):
        self.optimizer.param_groups[0].update(
            lr=rate * self.stretch, betas=(beta**self.stretch, 0.999)
        )
        self.optimizer.step()

    def train(self, steps, dtype=torch.float64):
        for step in steps:
            self.reduce(lambda model, position, step=step: model(batch(position, step, dtype)))
            self.step()
        return self

    def check(self, parameters, attachment=None, tolerance=1e-9):
        torch.testing.assert_close(
            [whole(each).detach() for each in parameters],
            [each.detach() for each in self.model.parameters()],
            rtol=0,
            atol=tolerance,
        )
        if attachment:
            assert abs(stretch_of(attachment) - self.stretch) <= 10 * tolerance
            assert len(set(map(str, reference.everyones(attachment.stats())))) == 1

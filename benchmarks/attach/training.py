"""One run. `attach` runs on real ranks; the means are simulated in one process."""

from functools import partial
from typing import NamedTuple

import torch
import torch._dynamo  # optimizers import it; forked ranks inherit it
import torch.distributed as dist
import torch.distributed.fsdp  # likewise for attach
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_adasum as adasum
from benchmarks.attach.tasks import Task, evaluate, loss_of, share_of_peak
from benchmarks.sweep import Losses, on_ranks

MOMENTUM = 0.9


class Run(NamedTuple):
    ranks: int
    exponent: float  # the rate is the task's times 2 to this power
    momentum: float = MOMENTUM
    gain_power: float = 0  # AdaScale's gain to this power multiplies the rate
    attach: bool = False
    seed: int = 0


class AdaScale:
    """The gain of Johnson et al., "AdaScale SGD" (2020), from moving averages."""

    def __init__(self, ranks: int) -> None:
        self.ranks, self.decay = ranks, max(1 - ranks / 1000, 0)
        self.variance = self.squared_mean = 0.0

    def backward(self, model: nn.Module, losses: list[torch.Tensor]) -> float:
        """Leaves the mean gradient, and returns the gain."""
        parameters = [each for each in model.parameters() if each.requires_grad]
        total, squares = [torch.zeros_like(each) for each in parameters], 0.0
        for loss in losses:
            gradients = torch.autograd.grad(loss, parameters)
            squares += nn.utils.get_total_norm(gradients).item() ** 2
            torch._foreach_add_(total, gradients, alpha=1 / self.ranks)
        for parameter, mean in zip(parameters, total, strict=True):
            parameter.grad = mean
        of_mean = nn.utils.get_total_norm(total).item() ** 2
        variance = max((squares - self.ranks * of_mean) / (self.ranks - 1), 1e-12)
        self.variance = self.decay * self.variance + variance
        self.squared_mean = self.decay * self.squared_mean + max(of_mean - variance / self.ranks, 0)
        return (self.variance + self.squared_mean) / (
            self.variance / self.ranks + self.squared_mean
        )


def train(task: Task, run: Run) -> nn.Module:
    torch.manual_seed(run.seed)
    model, (inputs, targets) = task.model(), task.train
    order = torch.randperm(len(inputs))[: task.batches * task.batch].view(-1, run.ranks, task.batch)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(run.momentum, 0.999), fused=True)
    wrapped, adascale = model, AdaScale(run.ranks)
    if run.attach:
        wrapped = DistributedDataParallel(model)
        adasum.attach(wrapped, optimizer)
        order = order[:, dist.get_rank()]

    for step, samples in enumerate(order):
        rate = task.rate * 2**run.exponent * share_of_peak(step, len(order))
        optimizer.zero_grad()
        if run.gain_power:
            losses = [loss_of(model, inputs[each], targets[each]) for each in samples]
            rate *= adascale.backward(model, losses) ** run.gain_power
        else:
            loss_of(wrapped, inputs[samples.flatten()], targets[samples.flatten()]).backward()
        if task.clip:
            nn.utils.clip_grad_norm_(model.parameters(), task.clip)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
    return model


def perform(task: Task, run: Run) -> Losses:
    if run.attach:
        return on_ranks(run.ranks, partial(train, task, run), partial(evaluate, task))
    return evaluate(task, train(task, run))

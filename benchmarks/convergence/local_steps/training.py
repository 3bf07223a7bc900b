"""One run of DistributedOptimizer, on real ranks."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch._dynamo  # optimizers import it; forked ranks inherit it
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict  # likewise for DistributedOptimizer
from torch import nn

import torch_adasum as adasum
from benchmarks.common.sweep import Losses, on_ranks
from benchmarks.common.tasks import Task, evaluate, loss_of, share_of_peak

RANKS = 8
AVG, ADASUM, NORMALIZED = "AVG", "ADASUM", "ADASUM, normalized"
# The best on one rank, by the validation loss, among rates √2 apart.
RATES = {"transformer": 0.0085, "lenet": 0.0085, "minilm": 0.0002, "minilm-lora": 0.0028}


class Run(NamedTuple):
    rule: str
    sync_every: int
    rate: float  # AdamW's peak
    outer_rate: float = 1.0
    outer_momentum: float = 0.0
    seed: int = 0


def recommended(sync_every: int, rate: float) -> Run:
    return Run(NORMALIZED, sync_every, rate, 0.7, 0.3 if sync_every < 8 else 0.5)


def adamw(model: nn.Module, rate: float, momentum: float = 0.9) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), rate, (momentum, 0.999), fused=True)


def with_local_steps(model: nn.Module, run: Run) -> adasum.DistributedOptimizer:
    outer, momentum = None, run.outer_momentum
    if (run.outer_rate, momentum) != (1, 0):
        outer = torch.optim.SGD(model.parameters(), run.outer_rate, momentum, nesterov=momentum > 0)
    return adasum.DistributedOptimizer(
        adamw(model, run.rate),
        op=dist.ReduceOp.AVG if run.rule == AVG else adasum.ADASUM,
        sync_every=run.sync_every,
        normalize=run.rule == NORMALIZED,
        outer_optimizer=outer,
    )


def steps(
    task: Task, model: nn.Module, optimizer: torch.optim.Optimizer, order: torch.Tensor
) -> Iterator[int]:
    """Takes a step for each row of `order`, and says how many it has taken."""
    (inputs, targets), peak = task.train, optimizer.param_groups[0]["lr"]
    for step, samples in enumerate(order):
        optimizer.zero_grad()
        loss_of(model, inputs[samples], targets[samples]).backward()
        if task.clip:
            nn.utils.clip_grad_norm_(model.parameters(), task.clip)
        optimizer.param_groups[0]["lr"] = peak * share_of_peak(step, len(order))
        optimizer.step()
        yield step + 1


def own_samples(task: Task, batches: int) -> torch.Tensor:
    needed, there = batches * task.batch, len(task.train[0])
    order = torch.cat([torch.randperm(there) for _ in range(0, needed, there)])[:needed]
    return order.view(-1, dist.get_world_size(), task.batch)[:, dist.get_rank()]


def train(task: Task, run: Run) -> nn.Module:
    torch.manual_seed(run.seed)
    model, order = task.model(), own_samples(task, task.batches)
    optimizer = with_local_steps(model, run)
    for _ in steps(task, model, optimizer, order):
        pass
    optimizer.synchronize()
    return model


def perform(task: Task, run: Run) -> Losses:
    return on_ranks(RANKS, partial(train, task, run), partial(evaluate, task))

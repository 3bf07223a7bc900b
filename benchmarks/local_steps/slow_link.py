"""Plots test loss against wall time for local steps, stock DDP and PostLocalSGDOptimizer.

benchmarks/local_steps/slow_link.sh --task transformer

A method with local steps gets twice the samples, in a new run, until it has DDP's final loss.
"""

import argparse
import copy
import math
import os
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel

from benchmarks.attach.tasks import TASKS, Task, evaluate
from benchmarks.local_steps.training import (
    RATES,
    adamw,
    own_samples,
    recommended,
    steps,
    with_local_steps,
)

DDP, POST_LOCAL, OURS = "Stock DDP", "PostLocalSGDOptimizer", "DistributedOptimizer"
# The rate and momentum that benchmarks.attach finds best for the mean on 8 ranks.
TUNED = {"transformer": (0.024, 0.7), "lenet": (0.024, 0.9), "minilm-lora": (0.008, 0.3)}
POINTS = 8


class Setting(NamedTuple):
    method: str
    rate: float
    momentum: float = 0.9
    sync_every: int = 1
    samples: int = 1  # as a multiple of the task's


Curve = list[tuple[float, float]]  # seconds, and the test loss


def prepare(
    model: nn.Module, setting: Setting, gloo: dist.ProcessGroup
) -> tuple[nn.Module, torch.optim.Optimizer]:
    if setting.method == OURS:
        return model, with_local_steps(model, recommended(setting.sync_every, setting.rate))
    plain = adamw(model, setting.rate, setting.momentum)
    if setting.method == DDP:
        return DistributedDataParallel(model, process_group=gloo), plain
    # It averages on the first step of each period. This moves that to the last, as ours is.
    averager = PeriodicModelAverager(setting.sync_every, setting.sync_every - 1, gloo)
    return model, PostLocalSGDOptimizer(plain, averager)


def measure(task: Task, setting: Setting, gloo: dist.ProcessGroup) -> Curve:
    torch.manual_seed(0)
    model, order = task.model(), own_samples(task, setting.samples * task.batches)
    wrapped, optimizer = prepare(model, setting, gloo)
    period = setting.sync_every * max(len(order) // POINTS // setting.sync_every, 1)
    snapshots = []
    dist.barrier()
    begin = time.perf_counter()
    for step in steps(task, wrapped, optimizer, order):
        if dist.get_rank() == 0 and (step % period == 0 or step == len(order)):
            snapshots.append((time.perf_counter() - begin, copy.deepcopy(model)))
    box = [[(seconds, evaluate(task, each).test) for seconds, each in snapshots]]
    dist.broadcast_object_list(box)
    if dist.get_rank() == 0:
        print(setting, "ends at {1:.3f} after {0:.1f} s".format(*box[0][-1]), flush=True)
    return box[0]


def time_to(target: float, curve: Curve) -> float:
    return min((seconds for seconds, loss in curve if loss <= target), default=math.inf)


def plot(title: str, curves: dict[Setting, Curve], target: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot()
    for method in DDP, POST_LOCAL, OURS:
        setting = min(
            (each for each in curves if each.method == method),
            key=lambda each: (time_to(target, curves[each]), curves[each][-1][1]),
        )
        period = "" if method == DDP else f", every {setting.sync_every}"
        label = f"{method}{period}, {setting.samples}× samples"
        axes.plot(*zip(*curves[setting], strict=True), marker="o", label=label)
        print(f"{label}: has DDP's final loss after {time_to(target, curves[setting]):.1f} s")
    axes.axhline(target, color="gray", linestyle=":")
    axes.set(title=title, xlabel="seconds", ylabel="test loss", xlim=0)
    axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", choices=TUNED, default="transformer")
    parser.add_argument("--sync-every", type=int, nargs="+", choices=[4, 8, 16, 32], default=[16])
    parser.add_argument("--plot", type=Path, default="docs/slow-link.png")
    arguments = parser.parse_args()

    dist.init_process_group("adasum")
    task, gloo = TASKS[arguments.task](), dist.new_group(backend="gloo")
    stock, rate = Setting(DDP, *TUNED[arguments.task]), RATES[arguments.task]
    curves = {stock: measure(task, stock, gloo)}
    target = curves[stock][-1][1]
    for sync_every in arguments.sync_every:
        # With no outer optimizer to lengthen its steps, the peer may also take DDP's tuned rate.
        for method, peak in (OURS, rate), (POST_LOCAL, rate), (POST_LOCAL, stock.rate):
            for samples in 1, 2, 4:
                setting = Setting(method, peak, sync_every=sync_every, samples=samples)
                curves[setting] = measure(task, setting, gloo)
                if time_to(target, curves[setting]) < math.inf:
                    break
    if dist.get_rank() == 0:
        title = f"{task.title}, {dist.get_world_size()} ranks at {os.environ['RATE']}/s"
        plot(title, curves, target, arguments.plot)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

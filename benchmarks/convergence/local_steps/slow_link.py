"""Plots test loss against wall time for local steps, stock DDP and PostLocalSGDOptimizer.

benchmarks/convergence/local_steps/slow_link.sh --task transformer

A method with local steps gets more samples or fewer, each time in a new run, to find the least
with which it has DDP's final loss.
"""

import argparse
import copy
import math
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel

from benchmarks.common.tasks import TASKS, Task, evaluate
from benchmarks.convergence.local_steps.training import (
    RATES,
    adamw,
    own_samples,
    recommended,
    steps,
    with_local_steps,
)

DDP, POST_LOCAL, OURS = "Stock DDP", "PostLocalSGDOptimizer", "DistributedOptimizer"
# The best rate and momentum for the mean on 8 ranks, by the validation loss.
TUNED = {"transformer": (0.024, 0.7), "lenet": (0.024, 0.9), "minilm-lora": (0.008, 0.3)}
POINTS = 16
SAMPLES = [1, 1.25, 1.5, 1.75, 2, 2.25, 2.5, 3, 4]


class Setting(NamedTuple):
    method: str
    rate: float
    momentum: float = 0.9
    sync_every: int = 1
    samples: float = 1  # as a multiple of the task's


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
    model, order = task.model(), own_samples(task, int(setting.samples * task.batches))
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


def least_samples(
    start: Setting, run: Callable[[Setting], Curve], target: float
) -> dict[Setting, Curve]:
    at = SAMPLES.index(2)
    curves: dict[Setting, Curve] = {}
    while 0 <= at < len(SAMPLES) and (setting := start._replace(samples=SAMPLES[at])) not in curves:
        curves[setting] = run(setting)
        at += -1 if curves[setting][-1][1] <= target else 1
    return curves


def plot(title: str, curves: dict[Setting, Curve], target: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot()
    for method, rate in dict.fromkeys((each.method, each.rate) for each in curves):
        setting = min(
            (each for each in curves if (each.method, each.rate) == (method, rate)),
            key=lambda each: (time_to(target, curves[each]), curves[each][-1][1]),
        )
        period = "" if method == DDP else f", every {setting.sync_every}"
        label = f"{method}{period}, rate {rate}, {setting.samples}× samples"
        axes.plot(*zip(*curves[setting], strict=True), marker=".", label=label)
        print(f"{label}: has DDP's final loss after {time_to(target, curves[setting]):.1f} s")
    axes.axhline(target, color="gray", linestyle=":")
    axes.set(title=title, xlabel="seconds", ylabel="test loss", xlim=0)
    axes.legend(fontsize="small")
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", choices=TUNED, default="transformer")
    parser.add_argument("--sync-every", type=int, nargs="+", choices=[4, 8, 16, 32], default=[8])
    parser.add_argument("--plot", type=Path, default="docs/images/slow-link.png")
    arguments = parser.parse_args()

    dist.init_process_group("adasum")
    task, gloo = TASKS[arguments.task](), dist.new_group(backend="gloo")
    stock, rate = Setting(DDP, *TUNED[arguments.task]), RATES[arguments.task]
    curves = {stock: measure(task, stock, gloo)}
    target = curves[stock][-1][1]
    for sync_every in arguments.sync_every:
        # The peer does better with DDP's tuned rate than with one rank's.
        for method, peak in (OURS, rate), (OURS, stock.rate), (POST_LOCAL, stock.rate):
            start = Setting(method, peak, sync_every=sync_every)
            curves |= least_samples(start, partial(measure, task, gloo=gloo), target)
    if dist.get_rank() == 0:
        title = f"{task.title}, {dist.get_world_size()} ranks at {os.environ['RATE']}/s"
        plot(title, curves, target, arguments.plot)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

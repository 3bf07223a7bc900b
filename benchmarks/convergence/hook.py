"""Trains LeNet-5 on Fashion-MNIST with each way of combining ranks, and plots the accuracy.

tools/on-loopback python -m benchmarks.convergence.hook

Each finished run is appended to --results, and a second start does only the runs that are missing.
"""

import argparse
import gzip
import json
import math
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_adasum as adasum

BATCH, WARM_UP, HELD_OUT = 32, 0.17, 2000
RATES = {"SGD": 0.03, "Adam": 0.003}
METHODS = {
    "sum": "sum",
    "mean": "mean",
    "tuned": "mean, tuned rate",
    "hook": "Adasum hook",
    "optimizer": "Adasum optimizer",
}

Split = tuple[torch.Tensor, torch.Tensor]


class Run(NamedTuple):
    ranks: int
    optimizer: str
    method: str
    factor: float  # times the rate of one rank
    seed: int


class Score(NamedTuple):
    validation: float
    test: float


def read_split(folder: Path, name: str) -> Split:
    def read(kind: str, header: int) -> torch.Tensor:
        data = gzip.decompress((folder / f"{name}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header)

    images = read("images-idx3", 16).view(-1, 1, 28, 28)
    return (images / 255 - 0.286) / 0.353, read("labels-idx1", 8).long()


def read_results(path: Path) -> dict[Run, Score]:
    rows = map(json.loads, path.read_text().splitlines())
    return {Run(**row["run"]): Score(**row["score"]) for row in rows}


def lenet5() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    ).to(memory_format=torch.channels_last)


def train(run: Run, images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    torch.manual_seed(run.seed)
    model = lenet5()
    steps = len(images) // (BATCH * run.ranks)
    order = torch.randperm(len(images))[: steps * run.ranks * BATCH].view(steps, run.ranks, BATCH)

    rate = RATES[run.optimizer] * run.factor
    if run.optimizer == "SGD":
        optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, fused=True)
    else:
        optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    if run.method == "hook":
        model = DistributedDataParallel(model)
        model.register_comm_hook(None, adasum.adasum_hook)
    else:
        ops = {"sum": dist.ReduceOp.SUM, "mean": dist.ReduceOp.AVG, "optimizer": adasum.ADASUM}
        optimizer = adasum.DistributedOptimizer(optimizer, ops[run.method])
    peak = math.ceil(WARM_UP * steps)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / peak, (steps - step) / (steps - peak))
    )

    for batch in order[:, dist.get_rank()]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return model


@torch.no_grad()
def accuracy(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    share = torch.arange(dist.get_rank(), len(images), dist.get_world_size())
    right = sum((model(images[part]).argmax(1) == labels[part]).sum() for part in share.split(250))
    dist.all_reduce(right)
    return 100 * right.item() / len(images)


def tuned_factor(score: Callable[[Run], Score], ranks: int, optimizer: str, seeds: int) -> float:
    """Doubles the mean's rate, or else halves it, while the first seed validates better."""

    def quality(factor: float, seeds: int = 1) -> float:
        runs = [Run(ranks, optimizer, "mean", factor, seed) for seed in range(seeds)]
        return sum(score(run).validation for run in runs)

    best = 1.0
    for ratio in (2, 0.5):
        while quality(best * ratio) > quality(best):
            best *= ratio
    # The first seed may have been lucky at a rate where others diverge.
    while best > 1 and quality(best, seeds) < quality(1.0, seeds):
        best /= 2
    return best


def runs_of(
    score: Callable[[Run], Score], ranks: int, optimizer: str, method: str, seeds: int
) -> list[Run]:
    factor = tuned_factor(score, ranks, optimizer, seeds) if method == "tuned" else 1.0
    # One rank has nothing to combine, so all methods share its runs.
    method = "mean" if method == "tuned" or ranks == 1 else method
    return [Run(ranks, optimizer, method, factor, seed) for seed in range(seeds)]


def work(rank: int, ranks: int, store: str, arguments: argparse.Namespace, data: list[Split]):
    done = read_results(arguments.results)
    dist.init_process_group("adasum", f"file://{store}", rank=rank, world_size=ranks)

    def score(run: Run) -> Score:
        if run not in done:
            model = train(run, *data[0])
            done[run] = Score(*(accuracy(model, *split) for split in data[1:]))
            if rank == 0:
                line = json.dumps({"run": run._asdict(), "score": done[run]._asdict()})
                with arguments.results.open("a") as file:
                    print(line, file=file)
                print(line, flush=True)
        return done[run]

    for optimizer in RATES:
        for method in METHODS:
            for run in runs_of(score, ranks, optimizer, method, arguments.seeds):
                score(run)
    dist.destroy_process_group()


def report(arguments: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    done = read_results(arguments.results)
    figure = Figure(figsize=(10, 4), layout="constrained")
    for optimizer, axes in zip(RATES, figure.subplots(1, 2, sharey=True), strict=True):
        print(f"\n| {optimizer}, ranks | {' | '.join(map(str, arguments.ranks))} |")
        print("|---" * (1 + len(arguments.ranks)) + "|")
        for (method, label), marker in zip(METHODS.items(), "xs^oD", strict=True):
            cells, points = [], []
            for ranks in arguments.ranks:
                runs = runs_of(done.__getitem__, ranks, optimizer, method, arguments.seeds)
                tests = [done[run].test for run in runs]
                points.append((statistics.mean(tests), min(tests), max(tests)))
                note = f" at {runs[0].factor:g}×" if method == "tuned" else ""
                cells.append("{:.1f} ({:.1f} to {:.1f})".format(*points[-1]) + note)
            print(f"| {label} | {' | '.join(cells)} |")
            means, lows, highs = zip(*points, strict=True)
            (line,) = axes.plot(arguments.ranks, means, marker=marker, label=label)
            axes.fill_between(arguments.ranks, lows, highs, color=line.get_color(), alpha=0.12)
        axes.set_xscale("log", base=2)
        axes.set_xticks(arguments.ranks, map(str, arguments.ranks))
        axes.set(title=f"{optimizer}, peak rate {RATES[optimizer]}", xlabel="ranks", ylim=(70, 90))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("test accuracy after one epoch (%)")
    figure.axes[1].legend(loc="lower left")
    figure.suptitle(f"LeNet-5 on Fashion-MNIST: mean and range of {arguments.seeds} seeds")
    figure.savefig(arguments.plot, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 4, 8, 16])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, default="build/convergence.jsonl")
    parser.add_argument("--plot", type=Path, default="docs/images/convergence.png")
    arguments = parser.parse_args()

    # With one thread the process can be forked, and the ranks then share one copy of the data.
    torch.set_num_threads(1)
    images, labels = read_split(arguments.data, "train")
    data = [
        (images[HELD_OUT:], labels[HELD_OUT:]),
        (images[:HELD_OUT], labels[:HELD_OUT]),
        read_split(arguments.data, "t10k"),
    ]
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    arguments.results.touch()
    for ranks in arguments.ranks:
        with tempfile.TemporaryDirectory() as folder:
            job = (ranks, f"{folder}/store", arguments, data)
            torch.multiprocessing.start_processes(work, job, ranks, start_method="fork")
    report(arguments)


if __name__ == "__main__":
    main()

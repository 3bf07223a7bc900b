"""Trains each task with attach and with tuned means, and plots the test loss against ranks.

GLOO_SOCKET_IFNAME=lo python -m benchmarks.attach --tasks transformer lenet

Each finished run is appended to a file in --results, and a second start does only the missing ones.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks.attach.methods import Tuner
from benchmarks.attach.report import report
from benchmarks.attach.tasks import TASKS
from benchmarks.attach.training import Run, perform
from benchmarks.sweep import remembering


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--ranks", type=int, nargs="+", choices=[2, 4, 8, 16, 32])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--plot", type=Path, default="docs/attach.png")
    arguments = parser.parse_args()

    torch.set_num_threads(1)  # so that the process can be forked
    arguments.results.mkdir(parents=True, exist_ok=True)
    rows, columns = (len(arguments.tasks) + 1) // 2, min(len(arguments.tasks), 2)
    figure = Figure(figsize=(5 * columns, 4 * rows), layout="constrained")
    for number, name in enumerate(arguments.tasks, 1):
        task = TASKS[name]()
        score = remembering(arguments.results / f"{name}.jsonl", Run, partial(perform, task))
        tuner, ranks = Tuner(score, arguments.seeds), arguments.ranks or list(task.ranks)
        report(task, tuner, ranks, figure.add_subplot(rows, columns, number))
    figure.axes[0].legend(loc="upper left", fontsize="small")
    figure.suptitle(f"AdamW on the same samples: mean and range of {arguments.seeds} seeds")
    figure.savefig(arguments.plot, dpi=110)


if __name__ == "__main__":
    main()

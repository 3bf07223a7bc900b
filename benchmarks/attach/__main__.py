"""Trains each task with attach and with tuned means, and plots the test loss against ranks.

GLOO_SOCKET_IFNAME=lo python -m benchmarks.attach --tasks transformer lenet

Each finished run is appended to a file in --results, and a second start does only the missing ones.
"""

import argparse
import json
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks.attach.methods import Score, Tuner
from benchmarks.attach.report import report
from benchmarks.attach.tasks import TASKS, Task
from benchmarks.attach.training import Losses, Run, perform


def remembering(task: Task, path: Path) -> Score:
    path.touch()
    rows = map(json.loads, path.read_text().splitlines())
    done = {Run(**row["run"]): Losses(**row["losses"]) for row in rows}

    def score(run: Run) -> Losses:
        if run not in done:
            done[run] = perform(task, run)
            with path.open("a") as file:
                print(json.dumps({"run": run._asdict(), "losses": done[run]._asdict()}), file=file)
            print(task.title, run, done[run], flush=True)
        return done[run]

    return score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument(
        "--ranks", type=int, nargs="+", choices=[2, 4, 8, 16, 32], default=[4, 8, 16, 32]
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--plot", type=Path, default="docs/attach.png")
    arguments = parser.parse_args()

    torch.set_num_threads(1)  # so that the process can be forked
    arguments.results.mkdir(parents=True, exist_ok=True)
    figure = Figure(figsize=(5 * len(arguments.tasks), 4), layout="constrained")
    for number, name in enumerate(arguments.tasks, 1):
        task = TASKS[name]()
        tuner = Tuner(remembering(task, arguments.results / f"{name}.jsonl"), arguments.seeds)
        report(task, tuner, arguments.ranks, figure.add_subplot(1, len(arguments.tasks), number))
    figure.axes[0].legend(loc="upper left", fontsize="small")
    figure.suptitle(f"AdamW on the same samples: mean and range of {arguments.seeds} seeds")
    figure.savefig(arguments.plot, dpi=110)


if __name__ == "__main__":
    main()

"""How many steps, and how many samples, does each method take to the tuned run's test loss?

GLOO_SOCKET_IFNAME=lo python -m benchmarks.convergence.same_loss --tasks transformer lenet

Each finished run is appended to a file in results/, and a second start does only the missing ones.
"""

import argparse
from functools import partial
from pathlib import Path

import torch

from benchmarks.common.sweep import remembering
from benchmarks.convergence.same_loss.comparisons import PARTS, Comparison
from benchmarks.convergence.same_loss.plot import plot
from benchmarks.convergence.same_loss.tasks import TASKS
from benchmarks.convergence.same_loss.training import Outcome, Run, perform


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--ranks", type=int, nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()

    torch.set_num_threads(1)  # so that the process can be forked
    torch.set_flush_denormal(True)
    comparisons = []
    for name in arguments.tasks:
        task, path = TASKS[name](), Path(__file__).with_name("results") / f"{name}.jsonl"
        score = remembering(path, Run, partial(perform, task), Outcome)
        comparison = Comparison(task, score, arguments.seeds, arguments.ranks or task.ranks)
        comparisons.append(comparison)
        rows = [row for part in arguments.parts for row in PARTS[part](comparison)]
        print(f"\n{task.title}, one rank: {comparison.cell(comparison.tuned)}\n")
        columns = sorted({ranks for _, cells in rows for ranks in cells})
        print(f"| Ranks | {' | '.join(map(str, columns))} |\n{'|---' * (1 + len(columns))}|")
        for title, cells in rows:
            print(f"| {title} | {' | '.join(cells.get(each, '') for each in columns)} |")
    if arguments.plot:
        plot(comparisons, arguments.plot)


if __name__ == "__main__":
    main()

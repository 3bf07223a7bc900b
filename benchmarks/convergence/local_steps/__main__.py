"""Compares the rules for local steps on 8 ranks, each with its own best outer settings.

GLOO_SOCKET_IFNAME=lo python -m benchmarks.convergence.local_steps --tasks transformer lenet

Each finished run is appended to a file in --results, and a second start does only the missing ones.
"""

import argparse
from functools import partial
from pathlib import Path

import torch

from benchmarks.common.sweep import Search, cell, remembering
from benchmarks.common.tasks import TASKS
from benchmarks.convergence.local_steps.training import (
    ADASUM,
    AVG,
    RATES,
    Run,
    perform,
    recommended,
)

OUTER_RATES = [0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0, 5.6, 8.0]
OUTER_MOMENTA = [0.0, 0.3, 0.5, 0.7, 0.9]
# More of one makes up for less of the other, so the search also moves along that diagonal.
MOVES = [(1, 0), (-1, 0), (1, -1), (-1, 1), (0, 1), (0, -1)]
COSTLY = ("minilm", "minilm-lora")


def outer_settings_around(run: Run, moves: list[tuple[int, int]] = MOVES) -> list[Run]:
    rate, momentum = OUTER_RATES.index(run.outer_rate), OUTER_MOMENTA.index(run.outer_momentum)
    return [
        run._replace(outer_rate=OUTER_RATES[rate + i], outer_momentum=OUTER_MOMENTA[momentum + j])
        for i, j in moves
        if 0 <= rate + i < len(OUTER_RATES) and 0 <= momentum + j < len(OUTER_MOMENTA)
    ]


def column(search: Search, sync_every: int, name: str) -> dict[str, str]:
    def losses(run: Run) -> str:
        return cell(search.test_losses(run))

    def tuned(start: Run) -> str:
        if name in COSTLY:
            best = search.hurry(start, partial(outer_settings_around, moves=MOVES[:4]))
        else:
            best = search.climb(start, outer_settings_around)
        return f"{losses(best)} at {best.outer_rate:g}, {best.outer_momentum:g}"

    mean = Run(AVG, sync_every, RATES[name])
    ours = recommended(sync_every, RATES[name])
    if name in COSTLY:
        start = mean._replace(outer_rate=2.0 if sync_every < 8 else 1.0, outer_momentum=0.5)
        return {
            "AVG, best outer": tuned(start),
            "Recommended": losses(ours),
            "Normalized, best outer": tuned(ours),
        }
    return {
        "AVG": losses(mean),
        "AVG, best outer": tuned(mean._replace(outer_momentum=0.5)),
        "ADASUM": losses(mean._replace(rule=ADASUM)),
        "Recommended": losses(ours),
        "Normalized, best outer": tuned(ours),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--sync-every", type=int, nargs="+", default=[4, 16, 64])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results"))
    arguments = parser.parse_args()

    torch.set_num_threads(1)  # so that the process can be forked
    arguments.results.mkdir(parents=True, exist_ok=True)
    for name in arguments.tasks:
        task, periods = TASKS[name](), arguments.sync_every
        score = remembering(arguments.results / f"{name}.jsonl", Run, partial(perform, task))
        columns = [column(Search(score, arguments.seeds), each, name) for each in periods]
        print(f"\n| {task.title}, `sync_every` | {' | '.join(map(str, periods))} |")
        print(f"{'|---' * (1 + len(periods))}|")
        for method in columns[0]:
            print(f"| {method} | {' | '.join(each[method] for each in columns)} |", flush=True)


if __name__ == "__main__":
    main()

"""Prints one task's table, and draws its plot."""

from statistics import mean
from typing import Any

from benchmarks.attach.methods import ATTACH, UNTUNED, Tuner
from benchmarks.attach.tasks import Task
from benchmarks.sweep import cell


def report(task: Task, tuner: Tuner, ranks: list[int], axes: Any) -> None:
    runs = [tuner.methods(count) for count in ranks]
    losses = {name: [tuner.test_losses(each[name]) for each in runs] for name in runs[0]}
    alone = tuner.test_losses(tuner.one_rank)

    print(f"\nOne rank: {cell(alone)}, at a rate of {task.rate * 2**tuner.one_rank.exponent:.2g}\n")
    print(f"| {task.title}, ranks | {' | '.join(map(str, ranks))} |\n{'|---' * (1 + len(ranks))}|")
    for name, row in losses.items():
        print(f"| {name} | {' | '.join(map(cell, row))} |")
    shares = [
        (mean(untuned) - mean(ours)) / (mean(untuned) - mean(alone))
        for untuned, ours in zip(losses[UNTUNED], losses[ATTACH], strict=True)
    ]
    print(f"| Share of the gap that attach wins back | {' | '.join(f'{s:.0%}' for s in shares)} |")

    for (name, row), marker in zip(losses.items(), "xv^sD+o", strict=True):
        width = 2.5 if name == ATTACH else 1
        (line,) = axes.plot(ranks, list(map(mean, row)), marker=marker, label=name, linewidth=width)
        lows, highs = list(map(min, row)), list(map(max, row))
        axes.fill_between(ranks, lows, highs, color=line.get_color(), alpha=0.12)
    axes.axhline(mean(alone), color="gray", linestyle=":", label="One rank")
    axes.set_xscale("log", base=2)
    axes.set_xticks(ranks, map(str, ranks))
    gap = mean(losses[UNTUNED][-1]) - mean(alone)
    limits = (mean(alone) - 0.15 * gap, mean(alone) + 1.15 * gap)
    axes.set(title=task.title, xlabel="ranks", ylabel="test loss", ylim=limits)
    axes.grid(alpha=0.3)

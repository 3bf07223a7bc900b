"""Draws the steps to each task's tuned loss against the ranks."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.convergence.same_loss.comparisons import Comparison


def plot(comparisons: list[Comparison], path: Path) -> None:
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.add_subplot()
    for number, each in enumerate(comparisons):
        for method, style in ("attach", "o-"), ("adascale", ":"):
            runs = [each.ours(ranks)._replace(method=method) for ranks in each.ranks]
            steps = [each.task.batches, *(each.average(run, "steps") for run in runs)]
            label = each.task.title if method == "attach" else None
            axes.loglog([1, *each.ranks], steps, style, color=f"C{number}", label=label, base=2)
    dotted = Line2D([], [], color="gray", linestyle=":", label="AdaScale, whatever its loss")
    figure.legend(
        handles=[*axes.get_legend_handles_labels()[0], dotted], loc="outside right center"
    )
    for axis, ticks in (axes.xaxis, [1, 4, 8, 16, 32, 64]), (axes.yaxis, [100, 1000, 10_000]):
        axis.set_ticks(ticks, [f"{each:,}" for each in ticks])
    axes.set(title="Steps to one rank's loss, with nothing retuned", xlabel="ranks", ylabel="steps")
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)

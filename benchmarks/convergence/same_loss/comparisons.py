"""Each method's settings, and its row. All tuning looks at the validation loss alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import mean

from benchmarks.common.sweep import Score, Search, cell
from benchmarks.convergence.same_loss.tasks import Recipe
from benchmarks.convergence.same_loss.training import MOMENTUM, Run

MOMENTA = [0.95, 0.9, 0.8, 0.7, 0.5, 0.3, 0.0]
Rows = Iterator[tuple[str, dict[int, str]]]  # a title, and a cell for each number of ranks


def _rates_around(run: Run) -> list[Run]:
    return [run._replace(exponent=run.exponent + step) for step in (-1, 1)]


def _rates_and_momenta_around(run: Run) -> list[Run]:
    at = MOMENTA.index(run.momentum)
    near = [run._replace(momentum=each) for each in MOMENTA[max(at - 1, 0) : at + 2]]
    return near + [run._replace(exponent=run.exponent + step) for step in (-0.5, 0.5)]


class Comparison(Search):
    def __init__(self, task: Recipe, score: Score, seeds: int, ranks: Sequence[int]) -> None:
        super().__init__(score, seeds)
        self.task, self.ranks = task, ranks
        self.tuned = self.hurry(Run("mean", 1, task.batches), _rates_around)

    def average(self, run: Run, figure: str) -> float:
        return mean(getattr(self.score(run._replace(seed=seed)), figure) for seed in self.seeds)

    def cell(self, run: Run) -> str:
        return f"{cell(self.test_losses(run))} ({self.average(run, 'steps'):,.0f})"

    def ours(self, ranks: int) -> Run:
        return self.tuned._replace(method="attach", ranks=ranks)

    def as_long(self, ranks: int) -> Run:
        return self.tuned._replace(ranks=ranks, total=self.score(self.ours(ranks)).steps)

    def attach(self) -> Rows:
        yield "`attach`", {each: self.cell(self.ours(each)) for each in self.ranks}
        saved = {
            each: self.task.batches / self.average(self.ours(each), "steps") for each in self.ranks
        }
        yield "Times fewer steps", {ranks: f"{each:.1f}" for ranks, each in saved.items()}
        yield "Times the samples", {ranks: f"{ranks / each:.2f}" for ranks, each in saved.items()}
        if 8 in self.ranks:
            forecast = self.average(self.ours(8), "forecast")
            yield "Forecast from 8 ranks", {self.task.ranks[-1]: f"{forecast:.1f}"}

    def adascale(self) -> Rows:
        runs = {each: self.ours(each)._replace(method="adascale") for each in self.ranks}
        yield "AdaScale", {ranks: self.cell(run) for ranks, run in runs.items()}

    def rules(self) -> Rows:
        def by_roots(ranks: int) -> Run:
            exponent = self.tuned.exponent + math.log2(ranks) / 2
            return self.as_long(ranks)._replace(
                exponent=exponent, momentum=MOMENTUM ** (ranks**0.5)
            )

        yield "Mean, untuned", {each: self.cell(self.as_long(each)) for each in self.ranks}
        yield "Mean, square-root rule", {each: self.cell(by_roots(each)) for each in self.ranks}

    def tuned_mean(self) -> Rows:
        def tune(ranks: int) -> Run:
            run = self.as_long(ranks)
            gain = self.task.batches / run.total
            momentum = min(MOMENTA, key=lambda each: abs(each - MOMENTUM ** (gain**0.5)))
            exponent = run.exponent + round(math.log2(gain) * (2 if self.task.sgd else 1)) / 2
            start = run._replace(exponent=exponent, momentum=momentum)
            return self.climb(start, _rates_and_momenta_around)

        costly = {16, self.task.ranks[-1]}.intersection(self.ranks)
        yield "Mean, tuned", {each: self.cell(tune(each)) for each in costly}

    def faulty(self) -> Rows:
        yield "`attach`, with a bad rank", {16: self.cell(self.ours(16)._replace(is_faulty=True))}

    def real(self) -> Rows:
        outcome = self.score(self.ours(4)._replace(method="real"))
        simulated = self.score(self.ours(4))
        for title, each in ("Seed 0 on real ranks", outcome), ("Seed 0, simulated", simulated):
            yield title, {4: f"{each.test:.3f} ({each.steps:,})"}

    def tuned_for_16(self) -> Rows:
        if self.task.batches > 10_000:  # else too few steps are left
            exponent = self.tuned.exponent + (3 if self.task.sgd else 2)
            tuned = self.hurry(Run("mean", 16, self.task.batches // 16, exponent), _rates_around)
            runs = {n: tuned._replace(method="attach", ranks=n, tuned_for=16) for n in (4, 24, 64)}
            yield "`tuned_for=16`", {n: self.cell(run) for n, run in (runs | {16: tuned}).items()}


_NAMES = "attach", "adascale", "rules", "tuned_mean", "faulty", "real", "tuned_for_16"
PARTS: dict[str, Callable[[Comparison], Rows]] = {
    name: getattr(Comparison, name) for name in _NAMES
}

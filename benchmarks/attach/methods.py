"""The settings that each method gets. All tuning looks at the validation loss alone."""

import math

from benchmarks.attach.training import Run
from benchmarks.sweep import Score, Search

MOMENTA = [0.95, 0.9, 0.8, 0.7, 0.5, 0.3, 0.0]
UNTUNED, ATTACH = "Mean, untuned", "attach, untuned"


def _rates_around(run: Run) -> list[Run]:
    return [run._replace(exponent=run.exponent + step) for step in (-0.5, 0.5, 1)]


def _rates_and_momenta_around(run: Run) -> list[Run]:
    at = MOMENTA.index(run.momentum)
    return _rates_around(run) + [run._replace(momentum=m) for m in MOMENTA[max(at - 1, 0) : at + 3]]


class Tuner(Search):
    def __init__(self, score: Score, seeds: int) -> None:
        super().__init__(score, seeds)
        self.one_rank = self.climb(Run(1, 0), _rates_around)

    def methods(self, ranks: int) -> dict[str, Run]:
        untuned = self.one_rank._replace(ranks=ranks)
        root, linear = (
            untuned._replace(exponent=untuned.exponent + power * math.log2(ranks))
            for power in (0.5, 1)
        )
        rate = self.climb(self.best([untuned, root, linear]), _rates_around)
        return {
            UNTUNED: untuned,
            "Mean, square-root rule": root,
            "Mean, linear rule": linear,
            # AdaScale was made for SGD; the root of its gain is its counterpart for Adam.
            "AdaScale": self.best(untuned._replace(gain_power=power) for power in (1, 0.5)),
            "Mean, tuned rate": rate,
            "Mean, tuned rate and momentum": self.climb(rate, _rates_and_momenta_around),
            ATTACH: untuned._replace(attach=True),
        }

"""What more ranks are worth, from how alike their gradients are.

The *gain* of k ranks is how many of one rank's steps theirs is worth. It is AdaScale's (Johnson et
al., 2020), from a correlation that is taken layer by layer.
"""

import math
from typing import NamedTuple

from torch_adasum._attach.measurement import Measurement

_SMOOTHING = 0.75
_SETTLING_STEPS, _SETTLED_SHARE = 150, 0.15


def gain(ranks: float, correlation: float) -> float:
    return ranks / (1 + (ranks - 1) * correlation)


def relative_gain(ranks: float, tuned_for: float, correlation: float) -> float:
    return gain(ranks, correlation) / gain(tuned_for, correlation)


def of_means(count: float, correlation: float) -> float:
    """The correlation of two means of `count` gradients each. 1 / count undoes that."""
    return correlation * gain(count, correlation)


def discounted(correlation: float, steps_taken: int) -> float:
    """The part of it that slows the clock. 0 and 1 stay as they are.

    Once a run has settled, much of what the ranks agree on only takes back their earlier steps.
    """
    return of_means(_share(steps_taken), correlation)


def _share(steps_taken: float) -> float:
    return max(_SETTLED_SHARE, 1 - steps_taken / _SETTLING_STEPS)


def _mean_share(steps: float) -> float:
    falling = min(steps, (1 - _SETTLED_SHARE) * _SETTLING_STEPS)
    return (falling * _share(falling / 2) + (steps - falling) * _SETTLED_SHARE) / steps


class Experience(NamedTuple):
    """Of a run so far."""

    ranks: int
    tuned_for: float
    steps: int
    redundancy: float  # the mean of c / (1 + (tuned_for - 1) c), for the discounted correlation c

    def forecast(self, ranks: float) -> float:
        """More ranks take fewer steps, and so have more of them before the run has settled."""
        own = saving = self._saving(self.ranks, 1)
        for _ in range(20):
            steps = self.steps * own / saving
            saving = self._saving(ranks, _mean_share(steps) / _mean_share(self.steps))
        return saving

    def _saving(self, ranks: float, share: float) -> float:
        if ranks <= self.tuned_for:
            return ranks / self.tuned_for
        common = of_means(share, self.redundancy / (1 - (self.tuned_for - 1) * self.redundancy))
        return relative_gain(ranks, self.tuned_for, common)


class Correlation(NamedTuple):
    """Of two ranks' gradients in one reduction, as a moving average over the steps."""

    total: float = 0.0
    weight: float = 0.0
    passes: int = 1  # reductions that a step adds up

    def plus(self, measurement: Measurement, block: int) -> "Correlation":
        if measurement.correlation is None:
            return self
        single = of_means(1 / block, min(measurement.correlation, 1.0))
        total, weight = _SMOOTHING * self.total + single, _SMOOTHING * self.weight + 1
        return Correlation(total, weight, measurement.passes)

    @property
    def of_passes(self) -> float:
        return min(1.0, max(0.0, self.total / self.weight)) if self.weight else 0.0

    @property
    def of_steps(self) -> float:
        return of_means(self.passes, self.of_passes)

    def scale(self, ranks: int, tuned_for: float) -> float:
        """Takes a gradient of one rank's length to the tuned run's, and the stretch likewise.

        With one pass in a step, it is 1 / √gain(tuned_for).
        """
        worth = relative_gain(ranks, tuned_for, self.of_steps)
        return math.sqrt(worth / gain(ranks, self.of_passes))

"""Counts a run's steps in those of the tuned run.

This is Python's arithmetic on numbers that are equal on all ranks, so all get the same bits.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from torch_adasum import _stored
from torch_adasum._attach.clock.gain import Correlation, Experience, discounted, relative_gain
from torch_adasum._attach.measurement import Measurement

_VERSION = 1


class Pace(NamedTuple):
    """Of one step."""

    stretch: float
    advance: float
    correlation: Correlation


class Place(NamedTuple):
    """In the data. Its counts are of all ranks' batches."""

    epoch: int = 0
    batches: int = 0  # of that epoch
    length: int = 0  # of an epoch, or 0 if that is unknown


@dataclass(frozen=True)
class Reading:
    progress: float = 0.0
    advance: float = 0.0
    steps_taken: int = 0
    place: Place = Place()  # noqa: RUF009
    # Over the steps that measured a correlation: their advances, and those times the redundancy.
    measured: float = 0.0
    redundancy: float = 0.0


_COUNTS = [each.name for each in fields(Reading) if each.name != "place"]


class Clock:
    def __init__(self, tuned_for: float, keep: str | None) -> None:
        self.tuned_for, self.keep = tuned_for, keep
        self.count_ranks: Callable[[], int] = lambda: 1
        self.in_blocks = keep is None  # of `tuned_for` ranks, whose means need no scale
        self.total: float | None = None
        self.moves = 0  # by steps and by loads
        self.reset()

    def reset(self) -> None:
        self.now = Reading()
        self.before = 0.0  # the progress before the latest step
        self.correlation = Correlation()
        self.next_place: Place | None = None  # that the next step will have reached
        self.is_loaded = False
        self.has_looped = False  # in steps(), since it was made or loaded

    @property
    def block(self) -> int:
        return int(min(self.tuned_for, self.count_ranks())) if self.in_blocks else 1

    @property
    def averages(self) -> bool:
        """Whether this is the tuned run, whose gradients are only measured."""
        return not self.in_blocks and self.count_ranks() == self.tuned_for

    def scale(self, correlation: Correlation | None = None) -> float:
        """For gradients. Those of a step come before its correlation, so they get the last one."""
        if self.in_blocks or self.averages:
            return 1.0
        ranks = self.count_ranks()
        known = (correlation or self.correlation) if ranks > 1 else Correlation()
        return known.scale(ranks, self.tuned_for)

    def worth(self, correlation: Correlation | None, steps_before: int) -> float:
        """How many of the tuned run's steps one is worth. None is for one that tells nothing."""
        ranks = self.count_ranks()
        if ranks <= self.tuned_for:  # the gain would err on the wrong side
            return ranks / self.tuned_for
        if correlation is None or not correlation.weight:
            return 1.0
        common = discounted(correlation.of_steps, steps_before)
        return relative_gain(ranks, self.tuned_for, common)

    def pace(self, measurement: Measurement) -> Pace:
        """It changes nothing."""
        correlation = self.correlation.plus(measurement, self.block)
        is_measured = measurement.correlation is not None
        advance = 1.0
        if self.keep == "samples":
            advance = self.count_ranks() / self.tuned_for
        elif self.keep == "loss":
            advance = self.worth(correlation if is_measured else None, self.now.steps_taken)
        scale = self.scale(correlation) if is_measured or self.count_ranks() == 1 else 1.0
        return Pace(measurement.stretch * scale, advance, correlation)

    def tick(self, pace: Pace | None = None) -> None:
        """Without a pace, for a step that was skipped or measured nothing."""
        _, advance, correlation = pace or self.pace(Measurement())
        now, progress = self.now, self.now.progress + advance
        if math.isclose(progress, round(progress), rel_tol=1e-11):  # ten tenths are one step
            progress = float(round(progress))
        if self.total is not None and now.progress < self.total < progress:
            progress, advance = float(self.total), self.total - now.progress
        if correlation is not self.correlation:
            common = discounted(correlation.of_steps, now.steps_taken)
            redundancy = now.redundancy + advance * common / (1 + (self.tuned_for - 1) * common)
            now = replace(now, measured=now.measured + advance, redundancy=redundancy)
        place, taken = self.next_place or now.place, now.steps_taken + 1
        self.before, self.correlation, self.next_place = now.progress, correlation, None
        self.now = replace(now, progress=progress, advance=advance, steps_taken=taken, place=place)
        self.moves += 1

    def tick_unless_moved(self, moves: int) -> bool:
        """For the end of a loop's pass, in which the optimizer may have taken no step."""
        if is_due := self.moves == moves:
            self.tick()
        return is_due

    def start_at(self, progress: float, epoch_length: int) -> None:
        """Without a state, the count of steps is one that this run cannot have passed."""
        steps, ranks = math.ceil(progress / self.pace(Measurement()).advance), self.count_ranks()
        epoch, batches = divmod(steps, epoch_length) if epoch_length else (0, 0)
        self.move_to(progress, steps_taken=steps, place=Place(epoch, batches * ranks))

    def move_to(self, progress: float, **others: Any) -> None:
        self.now = replace(self.now, progress=float(progress), **others)
        self.before = self.now.progress

    def has_crossed(self, interval: float) -> bool:
        return self.now.progress // interval > self.before // interval

    def forecast(self, ranks: float) -> float:
        if not self.now.measured:
            raise RuntimeError(
                "adasum: a forecast needs a step on at least two ranks. On as many ranks as "
                "tuned_for, only attach(..., keep='loss') measures how they agree."
            )
        steps, redundancy = max(self.now.steps_taken, 1), self.now.redundancy / self.now.measured
        return Experience(self.count_ranks(), self.tuned_for, steps, redundancy).forecast(ranks)

    def state_dict(self) -> dict[str, Any]:
        settings = {"version": _VERSION, "tuned_for": self.tuned_for}
        counts = {name: getattr(self.now, name) for name in _COUNTS}
        return settings | counts | self.now.place._asdict() | self.correlation._asdict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"adasum: an attachment's state is a dict, not {type(state).__name__}")
        _stored.check_version(dict(state), _VERSION)
        for name in self.state_dict():
            if not (isinstance(state.get(name), int | float) and math.isfinite(state[name])):
                raise ValueError(f"adasum: this attachment's state has no number for {name!r}")
        place = Place(*(state[name] for name in Place._fields))
        self.now = Reading(place=place, **{name: state[name] for name in _COUNTS})
        self.correlation = Correlation(*(state[name] for name in Correlation._fields))
        if state["tuned_for"] != self.tuned_for:  # each rank has another batch, it seems
            self.now = replace(self.now, measured=0.0, redundancy=0.0)
            self.correlation = Correlation()
        self.before, self.next_place, self.is_loaded = self.now.progress, None, True
        self.has_looped = False
        self.moves += 1


@dataclass
class RunningClock:
    """For Elastic, whose copies must not make every() miss the latest step."""

    clock: Clock

    def state_dict(self) -> dict[str, Any]:
        return self.clock.state_dict() | {"before": self.clock.before}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        was_loaded = self.clock.is_loaded
        self.clock.load_state_dict(state)
        self.clock.before = state["before"]
        self.clock.is_loaded = was_loaded or self.clock.now.progress > 0

"""What a trainer's counts come to on another number of ranks."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from torch_adasum import _stored
from torch_adasum._attach.binding import Binding
from torch_adasum._attach.clock import schedule

_VERSION = 1


@dataclass(frozen=True)
class Record:
    """What attach adds to a trainer's checkpoint."""

    batch: float  # how many ranks' batches one of its steps stands for
    total: float  # of such steps, or 0 for a run without an end
    unit: float = 1.0  # how many steps one of them is, as the run's first ranks counted them
    clock: dict[str, Any] | None = None  # if that has led the trainer

    def state_dict(self) -> dict[str, Any]:
        return {"version": _VERSION, **asdict(self)}

    @staticmethod
    def of(state: Mapping[str, Any]) -> "Record":
        _stored.check_version(dict(state), _VERSION)
        return Record(state["batch"], state["total"], state["unit"], state["clock"])

    def carry(self, progress: float, batch: float, total: float, by_epochs: float | None) -> float:
        """Its run's progress in another's steps. That is `by_epochs`, if epochs end the run."""
        if batch == self.batch:
            return progress
        if by_epochs is not None:
            return by_epochs
        if abs(total * batch - self.total * self.batch) < max(batch, self.batch):  # as many samples
            return progress * self.batch / batch
        if total <= progress < self.total:
            raise ValueError(
                f"adasum: the checkpoint is at step {progress:.0f} of {self.total:.0f}, so a run "
                f"of {total:.0f} steps would end at once. Give max_steps={self.total:.0f}, or "
                f"{self.total * self.batch / batch:.0f} for as many samples as that run."
            )
        return progress


def batch_of(binding: Binding, ranks: int) -> float:
    return binding.settings.tuned_for if binding.settings.keep else ranks


def epoch_length(length: int, ranks: int, batch: float, in_all: float, drops_last: bool) -> int:
    """Of a loader that has `length` on `ranks` ranks, if there were `batch` of them.

    `in_all` is the dataset's size in batches, which is free of the padding to a multiple of ranks.
    """
    if batch == ranks:
        return length
    if abs(in_all / ranks - length) > 1:  # it is not simply dealt out
        in_all = length * ranks
    return max(1, (math.floor if drops_last else math.ceil)(in_all / batch))


def follow(scheduler: Any, binding: Binding, unit: float) -> None:
    """A scheduler with a state goes on in the steps in which that was made."""
    progress = binding.clock.now.progress
    if unit != 1 and schedule.is_formula(scheduler):
        unit, scheduler.last_epoch = 1.0, min(scheduler.last_epoch, int(progress) - 1)

    def count() -> int:
        return int(binding.current_clock().now.progress * unit + 1e-9)

    ahead = max(0, schedule.position_of(schedule.check(scheduler)) - count())  # by an earlier run
    schedule.follow(scheduler, lambda: ahead + count())
    schedule.catch_up(schedule.check(scheduler))


@contextmanager
def replaced(owner: object, **methods: Callable[..., Any]) -> Iterator[None]:
    """Each replacement gets the plain method first. No trainer has a hook for its counts."""
    if missing := [name for name in methods if not hasattr(owner, name)]:
        raise RuntimeError(
            f"adasum: keep=, and resuming on other ranks, need a {type(owner).__name__} that has "
            f"{missing[0]}. They are tested with transformers 5.27 and Lightning 2.6."
        )
    own = {name: vars(owner)[name] for name in methods if name in vars(owner)}
    for name, method in methods.items():
        setattr(owner, name, functools.partial(method, getattr(owner, name)))
    try:
        yield
    finally:
        for name in methods:
            delattr(owner, name)
        vars(owner).update(own)

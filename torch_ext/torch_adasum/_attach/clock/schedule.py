"""Has a scheduler of the rate follow the clock."""

import functools
import math
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, ReduceLROnPlateau

from torch_adasum import _compat
from torch_adasum._compat import patches

# What tells each scheduler its target. As an attribute, it would end up in the state_dict().
_targets: "weakref.WeakKeyDictionary[Any, Callable[[], int]]" = weakref.WeakKeyDictionary()


def check(scheduler: Any) -> LRScheduler:
    """Returns the one of torch's that it is or wraps."""
    if type(scheduler).__name__ == "AcceleratedScheduler":
        scheduler = scheduler.scheduler
    kind = type(scheduler).__name__
    if isinstance(scheduler, ReduceLROnPlateau):
        raise TypeError(
            f"adasum: {kind} follows a metric, and no count of steps. Step it where you evaluate, "
            "under `if attachment.every(n):`."
        )
    if not isinstance(scheduler, LRScheduler):
        raise TypeError(
            f"adasum: follow takes one of torch's schedulers, not {kind}. Give yours "
            "int(attachment.progress) as the number of the step."
        )
    return scheduler


def follow(given: object, target: Callable[[], int]) -> LRScheduler:
    """Changes the scheduler in place, since trainers keep it."""
    if (scheduler := check(given)) not in _targets:
        patches.check("scheduler_class")
        scheduler.__class__ = _following(scheduler.__class__)  # type: ignore[arg-type]
    _targets[scheduler] = target
    return scheduler


def catch_up(scheduler: LRScheduler) -> None:
    """Before the first step of a run that starts in its middle."""
    if position_of(scheduler) != _targets[scheduler]():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            scheduler.step()


@functools.cache
def _following(plain: Any) -> Any:
    def step(scheduler: Any) -> None:
        position, target = position_of(scheduler), _targets[scheduler]()
        if position > target + 1:
            raise RuntimeError(
                f"adasum: this {plain.__name__} is at step {position}, but the attachment only at "
                f"{target}. When you resume, load its state too, or give steps() a start."
            )
        # A run's last step may overshoot. Beyond its end, a cosine rises again and a cycle raises.
        if position < (end := getattr(scheduler, "T_max", 0)):
            target = min(target, end)
        for _ in range(position, int(min(target, getattr(scheduler, "total_steps", math.inf)))):
            plain.step(scheduler)

    def reduce(scheduler: Any, _: int) -> tuple[Any, ...]:
        """A copy is a plain scheduler."""
        return object.__new__, (plain,), vars(scheduler)

    return type(plain.__name__, (plain,), {"step": step, "__reduce_ex__": reduce})


def position_of(scheduler: LRScheduler) -> int:
    if isinstance(scheduler, ChainedScheduler):
        return position_of(_compat.optim.first_in_chain(scheduler))
    return scheduler.last_epoch


def is_formula(scheduler: object) -> bool:
    """Whether its shape is all in the program, so that a checkpoint brings only a count."""
    return type(scheduler).__name__ == "LambdaLR" and not any(
        map(vars, vars(scheduler)["lr_lambdas"])
    )

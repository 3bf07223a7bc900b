"""Makes an optimizer's step() a stretched one."""

import contextlib
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from torch_adasum import _compat
from torch_adasum._attach.momentum import stretch_settings
from torch_adasum._attach.pending import Pending
from torch_adasum._closures import Arguments, Closure, wrap_closure

# Takes what is pending, and gives the stretch.
Measure = Callable[[Optimizer, Pending], float]

_ATTRIBUTE = "adasum_step"


def stretch_steps(optimizer: Optimizer, pending: Pending, measure: Measure) -> None:
    """May be called again, when the optimizer's model has a new wrapper."""
    if _ATTRIBUTE not in vars(optimizer):
        vars(optimizer)[_ATTRIBUTE] = _StretchedStep(optimizer, pending, measure)
    step = vars(optimizer)[_ATTRIBUTE]
    step.pending, step.measure = pending, measure


class _StretchedStep:
    """The settings change inside all other step hooks, which may read or set the user's own.

    Torch's hooks alone would not do, since none runs after a closure, or after a step that raises.
    """

    def __init__(self, optimizer: Optimizer, pending: Pending, measure: Measure) -> None:
        self.pending, self.measure = pending, measure
        self._optimizer = optimizer
        self._restore = contextlib.ExitStack()
        self._stepping = False
        self._depth = 0  # a subclass's step() may run the hooks again, through its parent's
        self._stretch: float | None = None
        self._hooks = (
            optimizer.register_step_pre_hook(self._enter),
            optimizer.register_step_post_hook(self._leave),
        )
        plain_step, plain_zero_grad = optimizer.step, optimizer.zero_grad

        @_compat.disable_compiler  # the settings change on every step
        def step(_: Optimizer, *arguments: Any, **keywords: Any) -> Any:
            return self._step(plain_step, arguments, keywords)

        @functools.wraps(plain_zero_grad)
        def zero_grad(*arguments: Any, **keywords: Any) -> None:
            self.pending.reductions.clear()
            plain_zero_grad(*arguments, **keywords)

        # Schedulers want a method that keeps their mark, and GradScaler reads its signature.
        functools.update_wrapper(step, plain_step)
        vars(step).update(__wrapped__=type(optimizer).step)
        vars(optimizer).update(step=MethodType(step, optimizer), zero_grad=zero_grad)

    def _step(
        self, plain_step: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        _compat.optim.make_step_hooks_innermost(self._optimizer, *self._hooks)
        self._stepping, self._depth, self._stretch = True, 0, None
        try:
            return plain_step(*arguments, **keywords)
        finally:
            self._stepping = False
            self._restore.close()

    def _enter(
        self, _: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Arguments | None:
        if self.pending.reductions and not self._stepping:
            raise RuntimeError(
                "adasum: this step() was taken from the optimizer before attach, so it cannot be "
                "stretched. Call attach before whatever keeps or wraps optimizer.step."
            )
        self._depth += 1
        if not self._stepping or self._depth > 1:
            return None
        if (wrapped := wrap_closure(arguments, keywords, self._run_closure)) is None:
            self._begin()
        return wrapped

    def _leave(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._restore.close()

    def _run_closure(self, closure: Closure) -> Any:
        self._restore.close()  # an optimizer may call it again
        loss = closure()
        self._begin()
        return loss

    def _begin(self) -> None:
        if self._stretch is None or self.pending.reductions:
            self._stretch = self.measure(self._optimizer, self.pending)
        if self._stretch != 1:
            stretch_settings(self._optimizer, self._stretch, self._restore)

"""Makes an optimizer's step() a stretched one."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from torch_adasum import _compat
from torch_adasum._attach.momentum import stretch_settings
from torch_adasum._attach.stretch import Norms

# Bounds the memory of an optimizer that is never stepped.
_MOST_REDUCTIONS = 1 << 14


class StretchedStep:
    """Wraps the methods of one optimizer. Torch's hooks would not run after a step that raises."""

    def __init__(self, optimizer: Optimizer, measure: Callable[[Iterable[Norms]], float]) -> None:
        self.optimizer = optimizer
        self.reductions: deque[Norms] = deque(maxlen=_MOST_REDUCTIONS)
        self._measure = measure
        self._stepping = False
        plain_step, plain_zero_grad = optimizer.step, optimizer.zero_grad

        @_compat.disable_compiler  # the settings change on every step
        def step(optimizer: Optimizer, *arguments: Any, **keywords: Any) -> Any:
            self._stepping = True
            try:
                return self._step(optimizer, plain_step, list(arguments), keywords)
            finally:
                self._stepping = False

        @functools.wraps(plain_zero_grad)
        def zero_grad(*arguments: Any, **keywords: Any) -> None:
            self.reductions.clear()
            plain_zero_grad(*arguments, **keywords)

        # Schedulers want a method that keeps their mark, and GradScaler reads its signature.
        functools.update_wrapper(step, plain_step)
        vars(step).update(__wrapped__=type(optimizer).step)
        vars(optimizer).update(step=MethodType(step, optimizer), zero_grad=zero_grad)
        optimizer.register_step_pre_hook(self._check_wrapped)

    def _check_wrapped(self, *_: Any) -> None:
        if self.reductions and not self._stepping:
            raise RuntimeError(
                "adasum: this step() was taken from the optimizer before attach, so it cannot be "
                "stretched. Call attach before whatever keeps or wraps optimizer.step."
            )

    def _step(
        self,
        optimizer: Optimizer,
        plain_step: Callable[..., Any],
        arguments: list[Any],
        keywords: dict[str, Any],
    ) -> Any:
        stretch = 1.0
        with contextlib.ExitStack() as restore:

            def begin() -> None:
                nonlocal stretch
                if self.reductions:
                    stretch = self._measure(self.reductions)
                    self.reductions.clear()
                if stretch != 1:
                    stretch_settings(optimizer, stretch, restore)

            def then_begin(closure: Callable[[], Any]) -> Any:
                restore.close()  # an optimizer may call it again
                loss = closure()
                begin()
                return loss

            if arguments and callable(arguments[0]):
                arguments[0] = functools.partial(then_begin, arguments[0])
            elif keywords.get("closure") is not None:
                keywords["closure"] = functools.partial(then_begin, keywords["closure"])
            else:
                begin()
            return plain_step(*arguments, **keywords)

"""Makes an optimizer's step() a stretched one."""

import contextlib
import functools
import weakref
from types import MethodType
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torch_adasum import _compat
from torch_adasum._any_optimizer import Arguments, after_gradients
from torch_adasum._attach.checks import inner_optimizers
from torch_adasum._attach.meter import Meter, Step
from torch_adasum._attach.stretch.probe import recipe_for
from torch_adasum._attach.stretch.recipe import Change, Recipe
from torch_adasum._group import step_guard

_steps: "weakref.WeakKeyDictionary[Optimizer, _StretchedStep]" = weakref.WeakKeyDictionary()
_meters: "list[weakref.ref[Meter]]" = []  # the newest comes first


def prepare(optimizers: list[Optimizer]) -> dict[Optimizer, Recipe]:
    """Raises for one that cannot be stretched, and changes nothing."""
    return {each: recipe_for(each) for each in optimizers if each not in _steps}


def stretch_steps(meter: Meter, recipes: dict[Optimizer, Recipe]) -> None:
    """Of these, and of any other optimizer that trains the meter's parameters, now or later."""
    _hear_all_optimizers()
    _meters[:] = [
        weakref.ref(meter),
        *(each for each in _meters if each() not in (None, meter)),
    ]
    for optimizer, recipe in recipes.items():
        _steps[optimizer] = _StretchedStep(optimizer, recipe, meter)
    for optimizer, step in _steps.items():
        if meter.is_trained_by(optimizer):  # its model may have a new wrapper
            step.meter = meter
            meter.enter(optimizer)


@functools.cache
def _hear_all_optimizers() -> None:
    register_optimizer_step_pre_hook(_adopt)


def _adopt(optimizer: Optimizer, *_: Any) -> None:
    """Before any optimizer's step. Torch runs that one's own hooks next, also new ones."""
    if _meters:
        _adopt_eagerly(optimizer)


@_compat.disable_compiler
def _adopt_eagerly(optimizer: Optimizer) -> None:
    if optimizer in _steps:
        return
    _meters[:] = [each for each in _meters if each() is not None]
    for meter in (each() for each in _meters):
        if meter is not None and meter.is_in_use() and meter.is_trained_by(optimizer):
            if inner_optimizers(optimizer) == [optimizer]:
                step = _steps[optimizer] = _StretchedStep(optimizer, recipe_for(optimizer), meter)
                step.is_stepping = True
                meter.enter(optimizer)
            return


class _StretchedStep:
    """Wraps one optimizer's step(), and changes its settings for as long as that runs.

    They change inside all other step hooks, so those read and set the user's own settings.
    Torch's hooks alone would not do, since none runs after a closure, or after a step that raises.
    Nothing here keeps the optimizer alive, so `del` frees its state at once.
    """

    def __init__(self, optimizer: Optimizer, recipe: Recipe, meter: Meter) -> None:
        self.meter = meter
        self.is_stepping = False
        self._recipe = recipe
        self._restore = contextlib.ExitStack()
        self._depth = 0  # a subclass's step() may run the hooks again, through its parent's
        self._change: Change | None = None
        self._measured: Step | None = None
        self._hooks = (
            optimizer.register_step_pre_hook(self._enter),
            optimizer.register_step_post_hook(self._leave),
        )
        _compat.optim.make_step_hooks_innermost(optimizer, *self._hooks)  # for a step under way
        self._optimizer = weakref.ref(optimizer)
        step_guard.self_confirming.add(optimizer)
        self._patched_step = vars(optimizer).get("step")  # by a scheduler

        def step(_: Optimizer, *arguments: Any, **keywords: Any) -> Any:
            return self._step(arguments, keywords)

        # Schedulers want a method that keeps their mark, and GradScaler reads its signature.
        functools.update_wrapper(step, optimizer.step)
        vars(step).update(__wrapped__=type(optimizer).step)
        vars(optimizer).update(step=MethodType(step, weakref.proxy(optimizer)))

    @_compat.disable_compiler  # the settings change on every step
    def _step(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        optimizer: Any = self._optimizer()
        plain_step = self._patched_step or MethodType(type(optimizer).step, optimizer)
        _compat.optim.make_step_hooks_innermost(optimizer, *self._hooks)
        self._restore.close()  # an adopted optimizer's first step did not come through here
        self.is_stepping, self._depth = True, 0
        try:
            return plain_step(*arguments, **keywords)
        finally:
            self.is_stepping, self._change = False, None
            self._restore.close()

    @_compat.disable_compiler
    def _enter(
        self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Arguments | None:
        if not self.is_stepping:
            raise RuntimeError(
                "adasum: this step() was taken from the optimizer before attach knew of that, so "
                "it cannot be stretched. Call attach before whatever keeps or wraps optimizer.step."
            )
        if _compat.in_backward():
            raise RuntimeError(
                "adasum: attach does not support an optimizer that steps inside the backward pass, "
                "as from register_post_accumulate_grad_hook, since the stretch needs all "
                "gradients. Call step() after backward()."
            )
        self._depth += 1
        if self._depth > 1:
            return None
        self._measured = None
        self._change = None if self._recipe.by_rate else Change(optimizer)
        begin = functools.partial(self._begin, optimizer)
        # An optimizer may call its closure again.
        return after_gradients(begin, arguments, keywords, before_closure=self._restore.close)

    @_compat.disable_compiler
    def _leave(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth -= 1
        if self._depth > 0:
            return
        change, self._change = self._change, None
        self._restore.close()
        self.is_stepping = False
        if self._measured is None:  # it has ignored its closure
            return
        if change is not None:
            change.stretch(self._measured.pace.stretch)
        self.meter.conclude(optimizer, self._measured)

    def _begin(self, optimizer: Optimizer) -> None:
        if self._measured is None or self.meter.has_reduced_for(optimizer):
            self._measured = self.meter.measure(optimizer)
        stretch, advance, _ = self._measured.pace
        if advance < 1:  # or the weights would decay more than in the tuned run
            self._recipe.scale_decay(optimizer, advance / stretch, self._restore)
        if stretch != 1:
            self._recipe.stretch_settings(optimizer, stretch, self._restore)

"""Finds how to stretch an optimizer that we do not know, by trying recipes on a tiny copy of it."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch.optim import Optimizer

from torch_adasum import _compat
from torch_adasum._attach.stretch.recipe import (
    FIRST_BETA,
    RATE_INSIDE,
    Momentum,
    Recipe,
    known_recipe,
)
from torch_adasum._attach.stretch.tiny_copy import TinyCopy, unnoticed

MakeCopy = Callable[[], TinyCopy]

_USUAL_MOMENTA = FIRST_BETA, Momentum("momentum"), Momentum("beta1")
_QUICK = 0.5  # a tiny copy's momentum, which settles in a few steps
_SETTLING, _COMPARED = 12, 12  # steps. The second covers the period of a built-in Lookahead.
_TOLERANCE = 0.05

_declared: "weakref.WeakKeyDictionary[type, Recipe]" = weakref.WeakKeyDictionary()


def declare_optimizer(
    optimizer_class: type[Optimizer],
    momentum: str | tuple[str, int] | None = None,
    *,
    buffer: str | None = None,
    scale_lr: bool = True,
) -> None:
    """Tells `attach` how to stretch the steps of a class of optimizers, and of its subclasses.

    Without it, `attach` finds that out by stepping a copy of the optimizer on tiny parameters, and
    looks for the momentum under `betas[0]`, `momentum` and `beta1`. Call it before `attach`, which
    checks the declaration in the same way, or trusts it if such a copy cannot step.

    Args:
        optimizer_class: a subclass of torch.optim.Optimizer.
        momentum: the setting of the parameter groups by which earlier gradients fade, such as
            "decay" or ("betas", 1). None leaves all settings but the rate alone.
        buffer: for a momentum that is a sum, as SGD's is, its key in each parameter's state. None
            for a moving average, as Adam's is.
        scale_lr: whether a step is proportional to the groups' "lr", which the optimizer itself
            never sets. If False, the change of the weights is stretched, at the cost of a copy.

    Raises:
        TypeError: for an argument of another type. `attach` raises it too, if steps that are
            stretched as declared do not get longer in proportion.

    Example:
        >>> class HeavyBall(torch.optim.SGD):
        ...     pass
        >>> adasum.declare_optimizer(HeavyBall, "momentum", buffer="momentum_buffer")
    """
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer)):
        raise TypeError(
            f"adasum: declare_optimizer takes an Optimizer's class, not {optimizer_class!r}"
        )
    if not isinstance(scale_lr, bool):
        raise TypeError(f"adasum: scale_lr is {scale_lr!r}, but must be True or False")
    match momentum, buffer:
        case None, None:
            momenta: tuple[Momentum, ...] = ()
        case str(setting), str() | None:
            momenta = (Momentum(setting, None, buffer),)
        case (str(setting), int(index)), str() | None:
            momenta = (Momentum(setting, index, buffer),)
        case _:
            raise TypeError(
                f"adasum: momentum is {momentum!r} and buffer is {buffer!r}, but the first must be "
                "a setting's name, or a name and an index, and the second a key of its state"
            )
    _declared[optimizer_class] = Recipe(momenta, scale_lr)


def recipe_for(optimizer: Optimizer) -> Recipe:
    """Raises TypeError if none makes a settled step L times the plain one."""
    kind = type(optimizer).__name__
    if not _compat.optim.runs_step_hooks(optimizer):
        raise TypeError(
            f"adasum: attach cannot stretch {kind}, which does not call Optimizer.__init__ and "
            "wraps no optimizer that does"
        )
    declared = next((_declared[each] for each in type(optimizer).mro() if each in _declared), None)
    if declared is None and (known := known_recipe(optimizer)) is not None:
        return known
    for each in declared.momenta if declared else ():
        _check_is_number(optimizer, each)

    with unnoticed():
        try:
            make = _copies_of(optimizer, declared.momenta if declared else _USUAL_MOMENTA)
        except Exception as error:
            if declared:
                return declared
            raise TypeError(
                f"adasum: attach cannot tell how to stretch {kind}, since a copy of it on tiny "
                f"parameters failed to step: {error!r}. Describe it with declare_optimizer()."
            ) from error
        trial = _Trial(make)
        if found := trial.check(declared) if declared else trial.search(_prefers_rate(optimizer)):
            return found
    cure = "Check its `momentum` and `buffer`" if declared else "Use another optimizer"
    raise TypeError(
        f"adasum: attach cannot stretch {kind}{' as declared' if declared else ''}, whose steps "
        f"would not get longer in proportion. {cure}, or use DistributedOptimizer."
    )


def _check_is_number(optimizer: Optimizer, momentum: Momentum) -> None:
    if not any(_is_number(momentum, group) for group in optimizer.param_groups):
        raise ValueError(
            f"adasum: the declared momentum {momentum.setting!r} is no number in the parameter "
            f"groups of this {type(optimizer).__name__}, which has {sorted(optimizer.defaults)}"
        )


def _is_number(momentum: Momentum, group: dict[str, object]) -> bool:
    try:
        return isinstance(momentum.read(group), int | float | torch.Tensor)
    except (TypeError, IndexError):
        return False


def _prefers_rate(optimizer: Optimizer) -> bool:
    """A subclass of one of torch's may be there to set the rate, at a step beyond our trial."""
    bases = (each for each in type(optimizer).mro()[1:] if each is not Optimizer)
    return not any(each.__module__.startswith("torch.optim.") for each in bases)


def _copies_of(optimizer: Optimizer, momenta: tuple[Momentum, ...]) -> MakeCopy:
    """Raises what a tiny copy's step does, if there is no place where it works."""

    def make(on_host: bool, with_state: bool, with_closure: bool) -> TinyCopy:
        tiny = TinyCopy(optimizer, on_host, with_state, with_closure)
        for group, each in itertools.product(tiny.optimizer.param_groups, momenta):
            if _is_number(each, group) and each.read(group):
                group[each.setting] = each.with_value(group, each.read(group) * 0 + _QUICK)
        return tiny

    # Some step only on a GPU, some make their state in the constructor, and some ignore a closure.
    errors = []
    for with_closure, with_state, on_host in itertools.product(
        (True, False), (False, True), (True, False)
    ):
        try:
            tiny = make(on_host, with_state, with_closure)
            for _ in range(_SETTLING + _COMPARED):
                tiny.step()
            return partial(make, on_host, with_state, with_closure)
        except Exception as error:
            errors.append(error)
    raise errors[0]


class _Trial:
    def __init__(self, make: MakeCopy) -> None:
        self._make = make
        self._plain = make()
        self._weights, self._changes = [], []
        for _ in range(_SETTLING + _COMPARED):
            self._weights.append(self._plain.weights())
            self._changes.append(self._plain.step())
        self._follows = self._follows_weights()

    def search(self, prefers_rate: bool) -> Recipe | None:
        """Momentum comes first, and then the memory that a copy of the weights would take."""
        groups = self._plain.optimizer.param_groups
        present = [m for m in _USUAL_MOMENTA if any(_is_number(m, g) and m.read(g) for g in groups)]
        ways = [Recipe(by_rate=each) for each in (prefers_rate, not prefers_rate)]
        best: Recipe | None = None
        for recipe in filter(self._settles_right, ways):
            for momentum in present:
                tries = (
                    replace(recipe, momenta=(*recipe.momenta, m)) for m in self._forms(momentum)
                )
                recipe = next(filter(self._settles_right, tries), recipe)
            if best is None or len(recipe.momenta) > len(best.momenta):
                best = recipe
            if len(best.momenta) == len(present):
                break
        return best or (Recipe() if self._is_right_once(Recipe()) else None)

    def check(self, recipe: Recipe) -> Recipe | None:
        rate_only = replace(recipe, momenta=())
        if self._settles_right(rate_only):
            return recipe if self._settles_right(recipe) else None
        return recipe if recipe.by_rate and self._is_right_once(rate_only) else None

    def _forms(self, momentum: Momentum) -> Iterator[Momentum]:
        yield momentum
        states = self._plain.optimizer.state
        names = {
            name
            for each in self._plain.parameters
            for name, value in states.get(each, {}).items()
            if torch.is_tensor(value) and value.shape == each.shape and value.is_floating_point()
        }
        for name in [*sorted(names, key=str), RATE_INSIDE]:
            yield replace(momentum, buffer=name)

    def _follows_weights(self) -> bool:
        """False if it keeps a copy of the weights, by which it would undo a change to them."""
        tiny, shift = self._make(), 0.01
        for step in range(_SETTLING + _COMPARED):
            if step == _SETTLING:
                tiny.set_weights(tiny.weights() + shift)
            tiny.step()
        kept = (tiny.weights() - self._plain.weights()) / shift
        return bool(0.8 < kept.mean() < 1.2)

    def _settles_right(self, recipe: Recipe) -> bool:
        """Where it can, it takes the plain run's weights and varies L, as a real run does."""
        if not (recipe.by_rate or self._follows):
            return False
        tiny, stretches = (
            self._make(),
            itertools.cycle((2.0, 1.25, 3.0) if self._follows else (2.0,)),
        )
        changes = []
        try:
            for weights, stretch in zip(self._weights, stretches, strict=False):
                if self._follows:
                    tiny.set_weights(weights)
                changes.append(tiny.step(recipe, stretch) / stretch)
        except (RuntimeError, TypeError, KeyError):  # it sets its own rate, or has none
            return False
        return _are_close(changes[_SETTLING:], self._changes[_SETTLING:])

    def _is_right_once(self, recipe: Recipe) -> bool:
        """For one that never settles: single steps, each from a state of the plain run."""
        steps, changes = (_SETTLING, _SETTLING + 1, _SETTLING + _COMPARED - 1), []
        for step in steps:
            tiny = self._make()
            for _ in range(step):
                tiny.step()
            try:
                changes.append(tiny.step(recipe, 2.0) / 2)
            except (RuntimeError, TypeError, KeyError):
                return False
        return _are_close(changes, [self._changes[step] for step in steps])


def _are_close(changes: list[torch.Tensor], plain: list[torch.Tensor]) -> bool:
    pairs = zip(changes, plain, strict=True)
    errors = [(ours - theirs).norm() <= _TOLERANCE * theirs.norm() for ours, theirs in pairs]
    return all(errors) and any(each.any() for each in plain)

"""How an optimizer takes L steps' worth in one, for a stretch L.

Under a constant gradient, once momentum has settled, it then moves L times as far as it would.
"""

import inspect
import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import optim
from torch.optim import Optimizer

from torch_adasum import _compat
from torch_adasum._any_optimizer import parameters_of

Group = dict[str, Any]

# For each doubling of L, the values that it may take in a setting where each new number costs.
_VALUES_FOR_DTENSOR = 16  # which caches a plan for it
_VALUES_FOR_COMPILER = 2  # which compiles the step anew
# For the buffer of a sum whose terms include the rate, which then weighs them by itself.
RATE_INSIDE = ""


@dataclass(frozen=True)
class Momentum:
    """A setting of the parameter groups by which earlier gradients fade."""

    setting: str
    index: int | None = None  # where the setting has several numbers, as `betas` does
    buffer: str | None = None  # the state that holds their sum. None for a moving average.

    def read(self, group: Group) -> Any:
        value = group.get(self.setting)
        return value if self.index is None or value is None else value[self.index]

    def with_value(self, group: Group, value: Any) -> Any:
        if self.index is None:
            return value
        values = list(group[self.setting])
        values[self.index] = value
        return tuple(values)


@dataclass(frozen=True)
class Recipe:
    momenta: tuple[Momentum, ...] = ()
    by_rate: bool = True  # else the change of the weights is stretched, which takes a copy of them

    def stretch_settings(self, optimizer: Optimizer, stretch: float, restore: ExitStack) -> None:
        """Puts on the stack what undoes its changes."""
        for group in optimizer.param_groups:
            factor = stretch if self.by_rate else 1.0
            for momentum in self.momenta:
                if plain := momentum.read(group):
                    short = self.shorten(plain, stretch, group)
                    _change(group, momentum.setting, momentum.with_value(group, short), restore)
                    if momentum.buffer is not None:
                        weight = stretch if plain == 1 else (1 - short) / (1 - plain)
                        _weigh_new_terms(optimizer, group, momentum.buffer, weight, restore)
                        factor *= weight
            if factor != 1:
                _change(group, "lr", group["lr"] * factor, restore)

    def scale_decay(self, optimizer: Optimizer, factor: float, restore: ExitStack) -> None:
        for group in optimizer.param_groups:
            if isinstance(decay := group.get("weight_decay"), float | int) and decay:
                _change(group, "weight_decay", decay * self.coarsen(factor, group), restore)

    def shorten(self, momentum: Any, stretch: float, group: Group) -> Any:
        return momentum ** self.coarsen(stretch, group)

    def coarsen(self, number: float, group: Group) -> float:
        return _rounded(number, _VALUES_FOR_DTENSOR) if _is_distributed(group) else number


class Exact(Recipe):
    """For optimizers whose ops DTensor caches without their numbers."""

    def coarsen(self, number: float, group: Group) -> float:
        return number


class Compiled(Recipe):
    """For optimizers that compile their own step."""

    def coarsen(self, number: float, group: Group) -> float:
        return _rounded(number, _VALUES_FOR_COMPILER)


class Adam(Exact):
    """Only its loop over single tensors fills DTensor's cache, and that takes a tensor instead."""

    def shorten(self, momentum: Any, stretch: float, group: Group) -> Any:
        if _is_distributed(group) and not group["fused"]:
            foreach = group["foreach"]
            if foreach is False or (foreach is None and group["params"][0].is_cpu):
                return torch.as_tensor(momentum**stretch, dtype=torch.float64, device="cpu")
        return momentum**stretch


class Adafactor(Recipe):
    """Its step is min(lr, 1/√t) times max(eps[1], the parameter's root mean square).

    The cap leaves only the second factor to stretch, which takes a group for each parameter.
    """

    @torch.no_grad()
    def stretch_settings(self, optimizer: Optimizer, stretch: float, restore: ExitStack) -> None:
        singles = []
        for group in optimizer.param_groups:
            for each in group["params"]:
                if each.grad is not None:
                    scale = max(group["eps"][1], each.norm(2).item() / each.numel() ** 0.5)
                    eps, decay = (group["eps"][0], stretch * scale), stretch * group["weight_decay"]
                    singles.append({**group, "params": [each], "eps": eps, "weight_decay": decay})
        restore.callback(setattr, optimizer, "param_groups", optimizer.param_groups)
        optimizer.param_groups = singles


FIRST_BETA = Momentum("betas", 0)
_SUMMED = Exact((Momentum("momentum", buffer="momentum_buffer"),))
_OF_TORCH: dict[type, Recipe] = {
    optim.Adam: Adam((FIRST_BETA,)),
    optim.Adamax: Recipe((FIRST_BETA,)),
    optim.NAdam: Recipe((FIRST_BETA,)),
    optim.RAdam: Recipe((FIRST_BETA,)),
    optim.SparseAdam: Recipe((FIRST_BETA,)),
    optim.Muon: Recipe((Momentum("momentum"),)),
    optim.SGD: _SUMMED,
    optim.RMSprop: _SUMMED,
    optim.Adafactor: Adafactor(),
    optim.Adagrad: Recipe(),
}


def known_recipe(optimizer: Optimizer) -> Recipe | None:
    """None where the code of its step is not one that we have read."""
    kinds = type(optimizer).mro()
    if "torchao.optim.adam" in (each.__module__ for each in kinds):  # a probe would compile
        return Compiled((FIRST_BETA,))
    if any(map(_changes_step, kinds)):
        return None
    return next((_OF_TORCH[each] for each in kinds if each in _OF_TORCH), None)


def _changes_step(kind: type) -> bool:
    """Torch puts a step() on every class, which may only wrap the inherited one."""
    own = (
        inspect.unwrap(vars(kind)[name]) for name in ("step", "_init_group") if name in vars(kind)
    )
    return any(not each.__module__.startswith("torch.optim.") for each in own)


class Change:
    """Of the weights, from now on."""

    def __init__(self, optimizer: Optimizer) -> None:
        trained = parameters_of(optimizer)
        self._before = {
            p: p.detach().clone() for p in trained if p.requires_grad or p.grad is not None
        }

    @torch.no_grad()
    def stretch(self, stretch: float) -> None:
        for parameter, before in self._before.items() if stretch != 1 else []:
            after, before = map(_compat.model.local_values, (parameter, before))
            after.lerp_(before, 1 - stretch)


def _rounded(stretch: float, per_doubling: int) -> float:
    return math.pow(2, round(math.log2(stretch) * per_doubling) / per_doubling)


def _is_distributed(group: Group) -> bool:
    return any(map(_compat.model.is_distributed, group["params"]))


def _change(group: Group, setting: str, value: Any, restore: ExitStack) -> None:
    restore.callback(_change_back, group, setting, value, group[setting])
    group[setting] = value


def _change_back(group: Group, setting: str, ours: Any, users: Any) -> None:
    found, group[setting] = group[setting], users
    if found is not ours and found != ours:
        raise RuntimeError(
            f"adasum: the optimizer has set its own {setting!r} inside step(), where attach had "
            "stretched that, so the new value is lost. Tell attach to leave it alone, with "
            "torch_adasum.declare_optimizer()."
        )


def _weigh_new_terms(
    optimizer: Optimizer, group: Group, buffer: str, weight: float, restore: ExitStack
) -> None:
    """The buffer is a sum, which keeps its size if each new term gets a weight.

    No setting weighs the term, with its weight decay and Nesterov's use of it. So the buffer is
    divided by the weight for the length of the step, and the rate is multiplied.
    """
    stepped = [each for each in group["params"] if each.grad is not None]

    @torch.no_grad()
    def scale(factor: float) -> None:
        buffers = [optimizer.state.get(each, {}).get(buffer) for each in stepped]
        if local := [_compat.model.local_values(each) for each in buffers if each is not None]:
            _compat.foreach_mul_(local, factor)

    scale(1 / weight)
    restore.callback(scale, weight)

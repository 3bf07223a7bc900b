"""The settings with which each optimizer takes L steps' worth in one, for a stretch L.

Under a constant gradient, once momentum has settled, each then moves L times as far as it would.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import optim
from torch.optim import Optimizer

from torch_adasum import _compat

Group = dict[str, Any]
# Puts on the stack what undoes its changes.
Rule = Callable[[Optimizer, float, ExitStack], None]


def _change(group: Group, restore: ExitStack, **settings: Any) -> None:
    restore.callback(group.update, {name: group[name] for name in settings})
    group.update(settings)


def _rate_only(optimizer: Optimizer, stretch: float, restore: ExitStack) -> None:
    for group in optimizer.param_groups:
        if group.get("lr") is not None:
            _change(group, restore, lr=group["lr"] * stretch)


def _adam(optimizer: Optimizer, stretch: float, restore: ExitStack) -> None:
    for group in optimizer.param_groups:
        first, second = group["betas"]
        _change(group, restore, lr=group["lr"] * stretch, betas=(first**stretch, second))


def _muon(optimizer: Optimizer, stretch: float, restore: ExitStack) -> None:
    for group in optimizer.param_groups:
        _change(group, restore, lr=group["lr"] * stretch, momentum=group["momentum"] ** stretch)


def _summed_momentum(optimizer: Optimizer, stretch: float, restore: ExitStack) -> None:
    """The buffer is a sum, which keeps its size if each new term gets a weight.

    No setting weighs the term, with its weight decay and Nesterov's use of it. So the buffer is
    divided by the weight for the length of the step, and the rate is multiplied.
    """
    for group in optimizer.param_groups:
        momentum = group["momentum"]
        weight = stretch if momentum == 1 else (1 - momentum**stretch) / (1 - momentum)
        _change(group, restore, lr=group["lr"] * stretch * weight, momentum=momentum**stretch)
        if momentum != 0:
            stepped = [each for each in group["params"] if each.grad is not None]
            _scale_buffers(optimizer, stepped, 1 / weight)
            restore.callback(_scale_buffers, optimizer, stepped, weight)


@torch.no_grad()
def _scale_buffers(optimizer: Optimizer, parameters: list[torch.Tensor], factor: float) -> None:
    buffers = [optimizer.state.get(each, {}).get("momentum_buffer") for each in parameters]
    # A DTensor's own shard, since one list cannot mix the two kinds.
    if local := [b.to_local() if hasattr(b, "to_local") else b for b in buffers if b is not None]:
        _compat.foreach_mul_(local, factor)


@torch.no_grad()
def _adafactor(optimizer: Optimizer, stretch: float, restore: ExitStack) -> None:
    """Its step is min(lr, 1/√t) times max(eps[1], the parameter's root mean square).

    The cap leaves only the second factor to stretch, which takes a group for each parameter.
    """
    singles = []
    for group in optimizer.param_groups:
        for each in group["params"]:
            if each.grad is not None:
                scale = max(group["eps"][1], each.norm(2).item() / each.numel() ** 0.5)
                eps, decay = (group["eps"][0], stretch * scale), stretch * group["weight_decay"]
                singles.append({**group, "params": [each], "eps": eps, "weight_decay": decay})
    restore.callback(setattr, optimizer, "param_groups", optimizer.param_groups)
    optimizer.param_groups = singles


_RULES: dict[type[Optimizer], Rule] = {
    optim.Adam: _adam,
    optim.AdamW: _adam,
    optim.Adamax: _adam,
    optim.RAdam: _adam,
    optim.SparseAdam: _adam,
    optim.Muon: _muon,
    optim.SGD: _summed_momentum,
    optim.RMSprop: _summed_momentum,
    optim.Adafactor: _adafactor,
}


def _rule_for(optimizer: Optimizer) -> Rule:
    return next((_RULES[kind] for kind in type(optimizer).mro() if kind in _RULES), _rate_only)


def knows_momentum(optimizer: Optimizer) -> bool:
    return _rule_for(optimizer) is not _rate_only


def stretch_settings(optimizer: Optimizer, stretch: float, restore: ExitStack) -> None:
    _rule_for(optimizer)(optimizer, stretch, restore)

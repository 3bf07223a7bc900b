"""Repairs an optimizer's state whose tensors come from different ranks.

A distributed checkpoint of format 1 took each tensor from any rank. One rank's first moment over
another's second can give a huge step. Saved by name, such a state has no mark that would tell it
from a plain optimizer's, so its values have to.
"""

import logging
from typing import Any

import torch
from torch import optim

_log = logging.getLogger("torch_adasum")

_ADAMS = (optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.SparseAdam)
_FIRST_MOMENTS = ("exp_avg", "grad_avg")
_ROUNDING = 1.1


def repair_if_mixed(optimizer: optim.Optimizer, is_suspect: bool) -> None:
    """`is_suspect` if it is known to come from such a checkpoint, of ranks that stepped alone."""
    states = [
        (optimizer.state[each], group)
        for group in optimizer.param_groups
        for each in group["params"]
        if optimizer.state.get(each)
    ]
    if not _is_torchs(optimizer):  # so what its state means is unknown
        if is_suspect and any(_count_tensors(state) > 1 for state, _ in states):
            _log.warning(
                "adasum: this state may mix different ranks', so the optimizer starts anew"
            )
            optimizer.state.clear()
    elif any(_is_impossible(optimizer, state, group, is_suspect) for state, group in states):
        _log.warning("adasum: this state mixes different ranks', so its first moments start anew")
        for state, _ in states:
            state.update({k: torch.zeros_like(state[k]) for k in _FIRST_MOMENTS if k in state})


def _is_torchs(optimizer: optim.Optimizer) -> bool:
    kinds = set(type(optimizer).mro()) - {optim.Optimizer}
    return any(each.__module__.startswith("torch.optim.") for each in kinds)


def _count_tensors(state: dict[str, Any]) -> int:
    return sum(isinstance(each, torch.Tensor) and each.dim() > 0 for each in state.values())


def _is_impossible(
    optimizer: optim.Optimizer, state: dict[str, Any], group: dict[str, Any], is_suspect: bool
) -> bool:
    """Whether no gradients could have led to it. Torch's other optimizers bound their steps."""
    if isinstance(optimizer, optim.RMSprop) and "grad_avg" in state:
        return _exceeds(state["grad_avg"], state["square_avg"], 1)
    if isinstance(optimizer, optim.Adamax):
        bound = _adams_bound(group, int(state["step"]), steady=False)
        return _exceeds(state["exp_avg"], state["exp_inf"], bound, power=2)
    if isinstance(optimizer, _ADAMS) and {"exp_avg", "exp_avg_sq", "step"} <= state.keys():
        bound = _adams_bound(group, int(state["step"]), steady=is_suspect)
        return _exceeds(state["exp_avg"], state["exp_avg_sq"], bound)
    return False


def _adams_bound(group: dict[str, Any], steps: int, steady: bool) -> float:
    """Of the first moment's square over the second. Schedulers and `attach` vary the first beta."""
    first, second = map(float, group["betas"])
    if first >= second:
        return torch.inf
    if not steady:
        return 1 / (1 - second)
    ratio = first**2 / second  # by the Cauchy-Schwarz inequality
    return (1 - first) ** 2 / (1 - second) * (1 - ratio**steps) / (1 - ratio)


def _exceeds(first: torch.Tensor, second: torch.Tensor, bound: float, power: int = 1) -> bool:
    if first.is_complex():
        first, second = torch.view_as_real(first), torch.view_as_real(second)
    underflow = torch.finfo(second.dtype).tiny
    most = (second.double() + underflow) ** power * (bound * _ROUNDING)
    return bool((first.double().square() > most).any())

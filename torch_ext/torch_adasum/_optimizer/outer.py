"""The outer optimizer, which takes a reduction's combined change, negated, for a gradient."""

import weakref
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer, SparseAdam

from torch_adasum._any_optimizer import parameters_of

_just_loaded: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def check(outer: Optimizer, inner: Optimizer) -> None:
    if outer is inner:
        raise ValueError("adasum: outer_optimizer must be a second optimizer, not the wrapped one")
    if isinstance(outer, LBFGS):
        raise TypeError("adasum: outer_optimizer cannot be LBFGS, since it would get no closure")
    known = set(parameters_of(inner))
    for index, each in enumerate(parameters_of(outer)):
        if each not in known:
            raise ValueError(
                f"adasum: parameter {index} of outer_optimizer is not one of the wrapped "
                "optimizer's; give it none but those, not copies of them"
            )


def load_outer(outer: Optimizer, state_dict: dict[str, Any] | None) -> None:
    outer.state.clear()  # its momentum belongs to the training that was left
    if state_dict is not None:
        outer.load_state_dict(state_dict)
    _just_loaded.add(outer)


def keep_loaded_state(outer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any] | None:
    """A hook before its load, for a checkpoint that lists it beside the DistributedOptimizer.

    `dcp.load` reads no state for an optimizer that had none, and so would erase what we loaded.
    """
    if outer in _just_loaded and outer.state and not state_dict["state"]:
        return outer.state_dict()
    return None


def step(outer: Optimizer, gradients: dict[torch.Tensor, torch.Tensor]) -> None:
    """The parameters' own gradients are back in place afterwards."""
    _just_loaded.discard(outer)
    own = {each: each.grad for each in parameters_of(outer)}
    try:
        for each in own:
            each.grad = gradients.get(each)
            if isinstance(outer, SparseAdam) and each.grad is not None:
                each.grad = each.grad.to_sparse()
        outer.step()
    finally:
        for each, gradient in own.items():
            each.grad = gradient

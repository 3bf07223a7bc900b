"""Keeps a failed reduction's gradients out of the weights, on a GPU.

A stream runs on after a failure, and backward() does not wait for it. So the next step of any
optimizer first waits for the reductions. Where the weights are updated by hand, state_dict() does.
"""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torch_adasum import _compat
from torch_adasum._closures import Arguments, Closure, wrap_closure
from torch_adasum._native import C


class _Guard:
    """Of one model. It is also the hook before that model's state_dict()."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self.parameters = parameters
        self.unconfirmed: C.Backend | None = None
        self.has_ended_a_pass = False
        self.has_optimizer = False

    def __call__(self, *_: object) -> None:
        if not self.has_optimizer:
            self.confirm()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets a hook that does nothing, and needs no package to load."""
        return functools.partial, (slice,)

    def confirm(self) -> None:
        if self.unconfirmed is None:
            return
        try:
            self.unconfirmed.confirm_calls()
        except dist.DistBackendError:
            self.unconfirmed = None
            for each in self.parameters:
                each.grad = None  # or a step after the error would apply them
            raise
        self.unconfirmed = None


# By module, so that a new DDP on a new group takes over from one that has failed.
_guards: weakref.WeakKeyDictionary[nn.Module, _Guard] = weakref.WeakKeyDictionary()


def guard_weights(ddp: Any, backend: C.Backend, ends_pass: bool | None) -> None:
    """For a reduction that has started. `ends_pass` is None if DDP does not tell."""
    if (guard := _guards.get(ddp.module)) is None:
        _hear_all_optimizers()
        guard = _guards[ddp.module] = _Guard(_compat.ddp.parameters(ddp))
        ddp.module.register_state_dict_pre_hook(guard)
    guard.unconfirmed = backend
    # The first pass may be in the closure of a step that began before optimizers were heard.
    if ends_pass is not False and not (guard.has_ended_a_pass or guard.has_optimizer):
        guard.has_ended_a_pass = bool(ends_pass)
        guard.confirm()


@functools.cache
def _hear_all_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


@_compat.disable_compiler
def _before_step(
    optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Arguments | None:
    if not _guards:
        return None
    _confirm_for(optimizer)
    return wrap_closure(arguments, keywords, functools.partial(_run_and_confirm, optimizer))


def _run_and_confirm(optimizer: Optimizer, closure: Closure) -> Any:
    loss = closure()
    _confirm_for(optimizer)
    return loss


@_compat.disable_compiler
def _confirm_for(optimizer: Optimizer) -> None:
    """It may own copies of a model's parameters, so it waits for all models whose group is open."""
    for guard in list(_guards.values()):
        if guard.unconfirmed is None or not guard.unconfirmed.closed or _owns(optimizer, guard):
            guard.has_optimizer = True
            guard.confirm()


def _owns(optimizer: Optimizer, guard: _Guard) -> bool:
    owned = {each for group in optimizer.param_groups for each in group["params"]}
    return not owned.isdisjoint(guard.parameters)

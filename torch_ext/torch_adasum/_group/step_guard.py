"""Keeps the results of a failed collective out of the weights, on a GPU.

A stream runs on after a failure, over undefined data, and the process lives on to save it. So the
step of any optimizer first waits for the collectives that streams have been ordered behind.
"""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torch_adasum import _compat
from torch_adasum._closures import Arguments, Closure, wrap_closure
from torch_adasum._native import C

# Optimizers whose step calls confirm_calls() later, where it waits for the GPU anyway.
self_confirming: weakref.WeakSet[Optimizer] = weakref.WeakSet()

# The backends over NCCL, and whether a step has asked each.
_asked: weakref.WeakKeyDictionary[C.Backend, bool] = weakref.WeakKeyDictionary()


def watch(backend: C.Backend) -> None:
    _hear_all_optimizers()
    _asked.setdefault(backend, False)


def has_guarded_a_step(backend: C.Backend) -> bool:
    return _asked.get(backend, False)


@_compat.disable_compiler
def confirm_calls(optimizer: Optimizer) -> None:
    """Raises until a group that has failed is destroyed."""
    if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
        return
    for backend in [each for each in _asked if not each.closed]:
        _asked[backend] = True
        try:
            backend.confirm_calls()
        except dist.DistBackendError:
            optimizer.zero_grad()  # or a step on the next group would apply them
            raise


@functools.cache
def _hear_all_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


@_compat.disable_compiler
def _before_step(
    optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Arguments | None:
    if not _asked or optimizer in self_confirming:
        return None
    confirm_calls(optimizer)
    return wrap_closure(arguments, keywords, functools.partial(_run_and_confirm, optimizer))


def _run_and_confirm(optimizer: Optimizer, closure: Closure, /, *given: Any, **named: Any) -> Any:
    loss = closure(*given, **named)
    confirm_calls(optimizer)
    return loss

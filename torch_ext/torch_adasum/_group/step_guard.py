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
from torch_adasum._any_optimizer import Arguments, after_gradients
from torch_adasum._native import C

# Optimizers whose step calls confirm_calls() later, where it waits for the GPU anyway.
self_confirming: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_captured: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # whose step is in a CUDA graph

# The backends over NCCL that the next step will ask, and those that any step has.
_watched: weakref.WeakSet[C.Backend] = weakref.WeakSet()
_asked: weakref.WeakSet[C.Backend] = weakref.WeakSet()


def watch(backend: C.Backend) -> None:
    _hear_all_optimizers()
    # Whoever makes a new group has dealt with the end of the earlier ones.
    _watched.difference_update([each for each in _watched if each.closed])
    _watched.add(backend)


def has_guarded_a_step(backend: C.Backend) -> bool:
    return backend in _asked


@_compat.disable_compiler
def confirm_calls(optimizer: Optimizer) -> None:
    """Raises until a group that has failed is destroyed, and once after an abort."""
    if not torch.cuda.is_initialized():
        return
    if torch.cuda.is_current_stream_capturing():
        if _watched:  # a replay of this step will run none of the optimizer's hooks
            _captured.add(optimizer)
            _compat.call_before_replays(_before_replay)
        return
    try:
        _confirm_all()
    except dist.DistBackendError:
        optimizer.zero_grad()  # or a step on the next group would apply them
        raise


def _before_replay() -> None:
    try:
        _confirm_all()
    except dist.DistBackendError:
        for each in _captured:
            each.zero_grad(set_to_none=False)  # the graph has their addresses
        raise


def _confirm_all() -> None:
    for backend in [each for each in _watched if not each.destroyed]:
        if backend.closed:  # perhaps by another thread's abort(), unknown to the training loop
            _watched.discard(backend)
        _asked.add(backend)
        backend.confirm_calls()


@functools.cache
def _hear_all_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


@_compat.disable_compiler
def _before_step(
    optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Arguments | None:
    if not _watched or optimizer in self_confirming:
        return None
    confirm = functools.partial(confirm_calls, optimizer)
    if (wrapped := after_gradients(confirm, arguments, keywords)) is not None:
        confirm()  # the optimizer may not call its closure
    return wrapped

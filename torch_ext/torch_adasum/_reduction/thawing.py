"""DDP reduces only what needed a gradient when it was made. This has it take in the rest later."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torch_adasum import _compat
from torch_adasum._compat import ddps

_followed: weakref.WeakSet[Any] = weakref.WeakSet()


@contextmanager
def thawed(parameter: torch.Tensor) -> Iterator[None]:
    """For a moment, since autograd lets nothing be registered on a frozen parameter."""
    is_trained = parameter.requires_grad
    parameter.requires_grad_()
    try:
        yield
    finally:
        parameter.requires_grad_(is_trained)


def follow_thawing(ddp: Any, module: nn.Module) -> None:
    """`module` is DDP itself, or the one that `replicate` was applied to."""
    if ddps.left_out(ddp) and ddp not in _followed and _compat.ddp.can_replace_reducer(ddp):
        _followed.add(ddp)
        module.register_forward_pre_hook(_BeforeForward(ddp), prepend=True)


def refuse_thawed(ddp: Any) -> None:
    """For a reduction's start, when it is too late to take them in."""
    if late := _unreduced(ddp):
        names = {each: name for name, each in ddp.module.named_parameters()}
        raise RuntimeError(
            f"adasum: {names.get(late[0], 'a parameter')} was frozen when DDP was made and has "
            "been thawed, so its replicas would drift apart. Thaw layers before you make DDP, or "
            "make DDP anew."
        )


def _unreduced(ddp: Any) -> list[torch.Tensor]:
    return [each for each in ddps.left_out(ddp) if each.requires_grad]


class _BeforeForward:
    def __init__(self, ddp: Any) -> None:
        self._ddp = weakref.ref(ddp)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets a hook that returns its inputs, and needs nothing of ours."""
        return getattr, ({}, "get")

    @_compat.disable_compiler
    def __call__(self, *_: Any) -> None:
        # A new reducer communicates, so an evaluation on one rank must not bring it.
        if torch.is_grad_enabled() and _unreduced(ddp := self._ddp()):
            _compat.ddp.replace_reducer(ddp)

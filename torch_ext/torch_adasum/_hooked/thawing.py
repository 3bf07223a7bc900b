"""DDP never reduces a parameter that was frozen when it was made, even once it is thawed."""

import weakref
from typing import Any

import torch

from torch_adasum import _compat
from torch_adasum._compat import ddps

_followed: weakref.WeakSet[Any] = weakref.WeakSet()


def reduce_thawed_or_refuse(ddp: Any) -> None:
    """For a reduction's start. Later forward passes give DDP buckets for what has been thawed."""
    if not ddps.left_out(ddp):
        return
    if thawed := _thawed(ddp):
        names = {each: name for name, each in ddp.module.named_parameters()}
        raise RuntimeError(
            f"adasum: {names.get(thawed[0], 'a parameter')} was frozen when DDP was made and has "
            "been thawed, so its replicas would drift apart. Thaw layers before you make DDP, or "
            "make DDP anew."
        )
    if ddp not in _followed and ddps.can_replace_reducer(ddp):
        _followed.add(ddp)
        ddp.register_forward_pre_hook(take_in_thawed)


@_compat.disable_compiler
def take_in_thawed(ddp: Any, _: object) -> None:
    """A pickled DDP holds this function's name."""
    if torch.is_grad_enabled() and _thawed(ddp):
        _compat.ddp.replace_reducer(ddp)


def _thawed(ddp: Any) -> list[torch.Tensor]:
    return [each for each in ddps.left_out(ddp) if each.requires_grad]

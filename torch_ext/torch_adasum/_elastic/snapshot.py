"""Copies of what a dropped step may have changed."""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from torch_adasum._elastic.transfer import is_dense, map_leaves


class Snapshot:
    """Of a model's buffers, and of objects with state_dict() and load_state_dict()."""

    def __init__(self, model: nn.Module, on_host: Iterable[Any], in_place: Iterable[Any]) -> None:
        """The copies of `in_place` stay on their devices."""
        self._states = [
            (each, map_leaves(each.state_dict(), partial(_copied, device=device)))
            for owners, device in [(on_host, "cpu"), (in_place, None)]
            for each in owners
        ]
        # A state_dict() would lack those that are not persistent.
        self._buffers = [
            (module, name, buffer, _copied(buffer))
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        ]

    def restore(self) -> None:
        """Only once, since the owners may keep the copies."""
        for module, name, buffer, kept in self._buffers:
            setattr(module, name, buffer)  # the step may have assigned another
            _overwrite(buffer, kept.to(buffer.device))
        for owner, state in self._states:
            owner.load_state_dict(state)


def _copied(value: Any, device: str | None = None) -> Any:
    if is_dense(value):
        return value.detach().to(device or value.device, copy=True)
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def _overwrite(buffer: torch.Tensor, value: torch.Tensor) -> None:
    if buffer.shape != value.shape:  # the observers of quantization resize theirs
        buffer.data = value
    elif not (is_dense(buffer) and buffer.equal(value)):  # copy_() refuses an expanded constant
        with torch.inference_mode():  # in which an evaluation may have made it
            buffer.copy_(value)

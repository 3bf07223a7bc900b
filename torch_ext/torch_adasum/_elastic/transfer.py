"""Copies one rank's state to others, a tensor at a time.

What a peer sends is read by `torch.load(weights_only=True)`, so it cannot run code.
"""

import copy
import io
import pickle
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from torch_adasum._reduction import plain_data


def map_leaves(state: Any, function: Callable[[Any], Any]) -> Any:
    """Containers keep their classes and attributes, such as a module's versions."""
    if isinstance(state, dict | list):
        mapped = copy.copy(state)
        for key, value in state.items() if isinstance(state, dict) else enumerate(state):
            mapped[key] = map_leaves(value, function)
        return mapped
    if type(state) is tuple:
        return tuple(map_leaves(each, function) for each in state)
    return function(state)


def is_dense(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and type(value) in (torch.Tensor, nn.Parameter)
        and value.layout == torch.strided
        and not value.is_quantized
    )


def check(state: Any, owner: str) -> None:
    """Raises if a peer would not take it."""
    try:
        torch.save(_outline(state)[0], file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True, mmap=False)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        what = named[1] if named else f"an object ({str(error).splitlines()[0]})"
        raise TypeError(
            f"adasum: the state_dict() of {owner} holds {what}, which ranks do not take from each "
            "other. Keep it to what torch.load(weights_only=True) reads: tensors, numbers, strings "
            "and their containers, and the classes that every process has given to "
            "torch.serialization.add_safe_globals."
        ) from error


def broadcast(state: Any, source: int, wanted: bool) -> Any:
    """All ranks call it. Returns the source's state in host memory, or None if it is not wanted."""
    if dist.get_rank() == source:
        outline, tensors = _outline(state)
        plain_data.broadcast(outline, source, None)
        for each in tensors:
            dist.broadcast(each.cpu().contiguous(), source)
        return None

    def receive(value: Any) -> Any:
        if not (is_dense(value) and value.is_meta):
            return value
        dist.broadcast(tensor := torch.empty_like(value, device="cpu"), source)
        return tensor if wanted else None

    state = map_leaves(plain_data.broadcast(None, source, None), receive)
    return state if wanted else None


def _outline(state: Any) -> tuple[Any, list[torch.Tensor]]:
    """The state with a meta tensor in place of each dense one, and those."""
    tensors: list[torch.Tensor] = []

    def take_out(value: Any) -> Any:
        if is_dense(value):
            tensors.append(value.detach())
            return torch.empty(value.shape, dtype=value.dtype, device="meta")
        # A schedule that is written with NumPy leaves its scalars in the rates.
        is_scalar = type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
        return value.item() if is_scalar else value

    return map_leaves(state, take_out), tensors

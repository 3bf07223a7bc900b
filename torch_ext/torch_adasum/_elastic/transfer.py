"""Copies one rank's state to others, a tensor at a time."""

import io
import pickle
from typing import Any

import torch
import torch.distributed as dist


def broadcast(state: Any, source: int, wanted: bool) -> Any:
    """All ranks call it. Returns the source's state in host memory, or None if it is not wanted."""
    tensors: list[torch.Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
                return None
            tensors.append(value.detach())
            return len(tensors) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> torch.Tensor:
            return tensors[index]

    is_source = dist.get_rank() == source
    file = io.BytesIO()
    if is_source:
        Pickler(file).dump(state)
    box: list[Any] = [file.getvalue(), [(each.shape, each.dtype) for each in tensors]]
    dist.broadcast_object_list(box, source)
    for index, (shape, dtype) in enumerate(box[1]):
        value = tensors[index].cpu() if is_source else torch.empty(shape, dtype=dtype, device="cpu")
        dist.broadcast(value.contiguous(), source)
        if wanted and not is_source:
            tensors.append(value)
    return Unpickler(io.BytesIO(box[0])).load() if wanted and not is_source else None

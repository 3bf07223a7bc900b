"""Collectives of tensors and plain data.

Torch's object collectives unpickle whatever a peer sends, which can run code. These read only what
`torch.load(weights_only=True)` does.
"""

import io
import pickle
from typing import Any

import torch
import torch.distributed as dist

from torch_adasum import _compat


def all_gather(own: Any, group: dist.ProcessGroup | None) -> list[Any]:
    data, ranks = _encoded(own, group), range(dist.get_world_size(group))
    sizes = [data.new_zeros(1, dtype=torch.int64) for _ in ranks]
    dist.all_gather(sizes, torch.tensor([len(data)], device=data.device), group)
    padded = data.new_zeros(max(map(int, sizes)))
    padded[: len(data)] = data
    parts = [torch.empty_like(padded) for _ in ranks]
    dist.all_gather(parts, padded, group)
    return [_decoded(part[: int(size)]) for part, size in zip(parts, sizes, strict=True)]


def broadcast(value: Any, source: int, group: dist.ProcessGroup | None) -> Any:
    """A copy of the source's, with its tensors on the CPU. If that is refused, all ranks raise."""
    is_source = dist.get_rank(group) == source
    data = _encoded(value if is_source else None, group)
    size = torch.tensor([len(data)], device=data.device)
    dist.broadcast(size, group=group, group_src=source)
    data = data if is_source else data.new_empty(int(size))
    dist.broadcast(data, group=group, group_src=source)
    return _decoded(data)


def _encoded(value: Any, group: dist.ProcessGroup | None) -> torch.Tensor:
    file = io.BytesIO()
    torch.save(value, file)
    data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    return data.to(_compat.checkpoint.device_for_objects(group))


def _decoded(data: torch.Tensor) -> Any:
    file = io.BytesIO(data.cpu().numpy().tobytes())
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        raise TypeError(
            "adasum: a rank has sent more than tensors and plain data. If an optimizer's state "
            "holds a class that you trust, allow it on all ranks with "
            "torch.serialization.add_safe_globals."
        ) from error

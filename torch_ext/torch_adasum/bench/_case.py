"""One collective at one size, ready to be timed and checked on any group."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from torch_adasum._group import registry

Allocate = Callable[[int], torch.Tensor]


@dataclass
class Case:
    count: int  # of elements, in the larger of input and output
    call: Callable[[dist.ProcessGroup], object]
    restore: Callable[[], object]
    count_wrong: Callable[[dist.ProcessGroup], int]  # after one call on restored tensors
    bus_factor: float  # as nccl-tests defines it
    layers: int = 1


def allocator(
    dtype: torch.dtype, device: torch.device, shared_by: dist.ProcessGroup | None
) -> Allocate:
    if shared_by is None:
        return lambda count: torch.empty(count, dtype=dtype, device=device)
    backend = registry.backend_of(shared_by)
    return lambda count: backend.allocate_tensor(count, dtype=dtype, device=device)

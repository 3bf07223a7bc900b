"""Keeps a model's buffers equal across ranks, as DDP does: by copying one rank's."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn

from torch_adasum._collectives import reduce_now
from torch_adasum._reduction.checksum import as_bytes
from torch_adasum._reduction.reducer import Reducer, Tensors

# A module is asked anew each time, since `to()` and assignments replace its buffers.
Buffers = nn.Module | Tensors
Received = list[tuple[torch.Tensor, torch.Tensor]]  # each buffer, and the source's bytes


def checked(buffers: nn.Module | Iterable[torch.Tensor] | None) -> Buffers:
    if buffers is None:
        return []
    if not isinstance(buffers, Iterable | nn.Module) or isinstance(buffers, str | torch.Tensor):
        raise TypeError(
            f"adasum: buffers is {type(buffers).__name__}, not a module or a list of tensors"
        )
    kept = buffers if isinstance(buffers, nn.Module) else list(buffers)
    for index, each in enumerate(tensors_of(kept)):
        if not isinstance(each, torch.Tensor) or each.layout != torch.strided:
            kind = each.layout if isinstance(each, torch.Tensor) else type(each).__name__
            raise TypeError(f"adasum: buffer {index} is {kind}, but must be a dense tensor")
    return kept


def tensors_of(buffers: Buffers) -> Tensors:
    return list(buffers.buffers()) if isinstance(buffers, nn.Module) else buffers


def receive(source: int, buffers: Buffers, reducer: Reducer) -> Received:
    """Changes nothing yet, since on a GPU a failure shows only later."""
    received: Received = []
    by_device: dict[torch.device, Tensors] = {}
    for each in tensors_of(buffers):
        by_device.setdefault(each.device, []).append(each)
    is_source = dist.get_rank(reducer.group) == source
    for tensors in by_device.values():
        # The widest first, so that each starts at a multiple of its element's size.
        tensors.sort(key=lambda each: -each.element_size())
        sizes = [each.nbytes for each in tensors]
        if is_source:
            flat = torch.cat([as_bytes(each) for each in tensors])
        else:
            flat = tensors[0].new_zeros(sum(sizes), dtype=torch.uint8)
        # Unlike a broadcast, this raises if a buffer has grown on some ranks only.
        reduce_now(reducer.backend, flat, dist.ReduceOp.MAX)
        received += [] if is_source else zip(tensors, flat.split(sizes), strict=True)
    return received


@torch.inference_mode()  # evaluation may have replaced a buffer with one that only this can write
def overwrite(received: Received) -> None:
    for buffer, data in received:
        if buffer.numel():
            # copy_() refuses an expanded tensor, such as the position numbers of a transformer.
            once = tuple(slice(1 if stride == 0 else None) for stride in buffer.stride())
            buffer[once].copy_(data.view(buffer.dtype).view(buffer.shape)[once])

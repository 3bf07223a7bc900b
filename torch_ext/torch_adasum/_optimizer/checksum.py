"""Checksums of parameters, which depend on each element's bits and place, not on the strides."""

import torch

from torch_adasum import _compat
from torch_adasum._native import C
from torch_adasum._optimizer.grouping import Grouping
from torch_adasum._reduction.channel import Tensors

_ROW_BYTES = 4096
_ODD = 0x2545F4914F6CDD1D


def copy_with_checksums(copies: Tensors, sources: Tensors) -> dict[torch.Tensor, int]:
    """Returns those of the sources on the CPU, which the copy's own pass over memory gives."""
    pairs = dict(zip(sources, copies, strict=True))
    if on_gpu := [each for each in sources if not each.is_cpu]:
        _compat.foreach_copy_([pairs[each] for each in on_gpu], on_gpu)
    on_cpu = [each for each in sources if each.is_cpu]
    return dict(zip(on_cpu, C.checksums(on_cpu, [pairs[each] for each in on_cpu]), strict=True))


def checksums(tensors: Tensors, known: dict[torch.Tensor, int]) -> list[int]:
    """One for each tensor on the CPU, then one for each group on the GPU, which it waits for."""
    unknown = [each for each in tensors if each.is_cpu and each not in known]
    known = known | dict(zip(unknown, C.checksums(unknown, []), strict=True))
    sums = [known[each] for each in tensors if each.is_cpu]
    if on_gpu := [each for each in tensors if not each.is_cpu]:
        groups = Grouping(None, []).split(on_gpu)
        sums += torch.stack([group_checksum(group) for group in groups]).tolist()
    return sums


def group_checksum(group: Tensors) -> torch.Tensor:
    """In a few kernels, and in integers, so that the order of a sum does not matter."""
    pieces = [as_bytes(each) for each in group]
    padding = pieces[0].new_zeros(-sum(map(len, pieces)) % _ROW_BYTES)
    words = torch.cat([*pieces, padding]).view(torch.int32).view(-1, _ROW_BYTES // 4)
    # An element that moves changes its row or its column.
    sums = torch.cat([words.sum(0), words.sum(1)])
    weights = torch.arange(1, len(sums) + 1, device=sums.device) * _ODD
    return (sums * (weights ^ weights >> 29 | 1)).sum()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    # A contiguous tensor of one element, or none, may still have any stride.
    flat = tensor.detach().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8)

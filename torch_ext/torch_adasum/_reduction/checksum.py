"""Checksums of parameters, which depend on each element's bits and place, not on the strides."""

from collections.abc import Iterator

import torch

from torch_adasum import _compat
from torch_adasum._native import C
from torch_adasum._reduction.grouping import Grouping
from torch_adasum._reduction.reducer import Tensors

# An odd number of words, so that negating them all, which flips their top bits, shows in the sum.
_ROW_BYTES = 8 * 511
_MOST_BYTES = 16 * 2**20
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
        sums += _on_gpu(on_gpu).tolist()
    return sums


def checksums_in_place(tensors: Tensors) -> Tensors:
    """The same numbers, in a tensor on each device, so that no GPU is waited for."""
    sums = [torch.tensor(C.checksums([each for each in tensors if each.is_cpu], []), device="cpu")]
    if on_gpu := [each for each in tensors if not each.is_cpu]:
        sums.append(_on_gpu(on_gpu))
    return sums


def _on_gpu(tensors: Tensors) -> torch.Tensor:
    return torch.stack([group_checksum(each).to(tensors[0].device) for each in _in_groups(tensors)])


def _in_groups(tensors: Tensors) -> Iterator[Tensors]:
    """Each is copied, so a large tensor is cut."""
    for group in Grouping().split(tensors):
        if len(group) > 1:
            yield group
        else:
            yield from ([piece] for piece in as_bytes(group[0]).split(_MOST_BYTES))


def group_checksum(group: Tensors) -> torch.Tensor:
    """In a few kernels, and in integers, so that the order of a sum does not matter."""
    pieces = [as_bytes(each) for each in group]
    padding = pieces[0].new_zeros(-sum(map(len, pieces)) % _ROW_BYTES)
    words = torch.cat([*pieces, padding]).view(torch.int64).view(-1, _ROW_BYTES // 8)
    # An element that moves changes its row or its column.
    sums = torch.cat([words.sum(0), words.sum(1)])
    mixed = sums + torch.arange(len(sums), device=sums.device) * _ODD
    for _ in range(2):  # a product spreads bits upwards, and a shift downwards
        mixed *= _ODD
        mixed ^= mixed >> 32 & 0xFFFFFFFF
    return mixed.sum()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    # A contiguous tensor of one element, or none, may still have any stride.
    flat = tensor.detach().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8)

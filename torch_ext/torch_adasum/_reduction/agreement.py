"""Whether the ranks have the same settings, and the same bits in their tensors."""

import struct
import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist

from torch_adasum._collectives import reduce_now
from torch_adasum._group.rendezvous import Settings, check_shared
from torch_adasum._reduction import plain_data
from torch_adasum._reduction.checksum import checksums
from torch_adasum._reduction.reducer import Reducer


def check_settings(own: Settings, group: dist.ProcessGroup | None) -> None:
    """Raises ValueError on all ranks if they differ."""
    by_rank = plain_data.all_gather(own, group)
    check_shared(by_rank, list(by_rank[0]))


def fold(sums: list[int]) -> int:
    """One checksum for many. It is never 0, and fits an int32."""
    return zlib.crc32(struct.pack(f"{len(sums)}q", *sums)) // 4 + 1


def differing(
    reducer: Reducer, tensors: Sequence[torch.Tensor | None], takes_part: bool = True
) -> list[int]:
    """The places in the list where the ranks of this data-parallel group have different values.

    All of the reducer's ranks call it, with lists of one length. It waits for the GPU.
    """
    is_there = [int(each is not None) for each in tensors]
    if not _compare(reducer, [fold([_checksum(tensors), *is_there])], takes_part).any():
        return []  # which on a GPU has taken far fewer kernels than a checksum for each
    flags = _compare(reducer, [_checksum([each]) for each in tensors], takes_part)
    return flags[reducer.dp_group].nonzero().flatten().tolist()


def _checksum(tensors: Sequence[torch.Tensor | None]) -> int:
    dense = [each for each in tensors if each is not None and not each.is_sparse]
    sparse = [each.coalesce() for each in tensors if each is not None and each.is_sparse]
    parts = [part for each in sparse for part in (each.indices(), each.values())]
    return fold(checksums(dense + parts, {}))


def _compare(reducer: Reducer, numbers: list[int], takes_part: bool) -> torch.Tensor:
    """For each data-parallel group, whether its ranks differ in each number."""
    bounds = torch.full((2, reducer.dp_groups, len(numbers)), -(2**32), device="cpu")
    if takes_part:
        bounds[:, reducer.dp_group] = bounds.new_tensor([numbers, [-each for each in numbers]])
    reduce_now(reducer.backend, bounds, dist.ReduceOp.MAX)
    return bounds.sum(0) > 0

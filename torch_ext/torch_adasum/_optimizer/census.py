"""The small call that opens each reduction: who takes part, and whether their replicas agree."""

import struct
import zlib
from typing import NamedTuple

import torch
import torch.distributed as dist

from torch_adasum._optimizer import plain_data
from torch_adasum._optimizer.checksum import checksums
from torch_adasum._reduction.channel import Channel, Tensors


class Census(NamedTuple):
    contributors: list[int]
    totals: list[int]
    all_compared: bool


def take_census(
    channel: Channel,
    contributes: bool,
    numbers: list[int],
    replica: Tensors | None,
    known: dict[torch.Tensor, int],
) -> Census:
    """Adds up `numbers`, and raises on all ranks if their replicas differ.

    A rank that is known to lag gives no replica. `known` has checksums that were taken already.
    """
    rank, size = dist.get_rank(channel.group), dist.get_world_size(channel.group)
    slots = [0] * (2 * size)
    slots[rank] = contributes
    if replica is not None:
        slots[size + rank] = _fold(checksums(replica, known)) if size > 1 else 1
    with torch.profiler.record_function("adasum:census"):  # where a step waits for late ranks
        totals = channel.count(slots + numbers)
    by_rank = totals[size : 2 * size]
    if len(set(by_rank) - {0}) > 1:
        raise RuntimeError(_describe_drift(channel, by_rank, replica))
    contributors = [each for each in range(size) if totals[each]]
    return Census(contributors, totals[2 * size :], all(by_rank))


def _fold(sums: list[int]) -> int:
    """Never 0, and fits an int32."""
    return zlib.crc32(struct.pack(f"{len(sums)}q", *sums)) // 4 + 1


def _describe_drift(channel: Channel, by_rank: list[int], replica: Tensors | None) -> str:
    ranks_with: dict[int, list[int]] = {}
    for rank, checksum in enumerate(by_rank):
        if checksum:
            ranks_with.setdefault(checksum, []).append(rank)
    own = [checksums([each], {})[0] for each in replica or []]
    tables = plain_data.all_gather(own, channel.group)
    columns = zip(*filter(None, tables), strict=True)
    differing = [index for index, column in enumerate(columns) if len(set(column)) > 1]
    return (
        "adasum: the replicas have drifted apart: ranks "
        f"{' and '.join(map(str, ranks_with.values()))} have different values in the optimizer's "
        f"parameters {differing[:8]}{' and more' if differing[8:] else ''}. Load the same "
        "checkpoint on all ranks, change parameters outside step() on all ranks alike, and give "
        "an optimizer that steps after the reduction the same settings and seed on all ranks."
    )

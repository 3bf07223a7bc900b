"""Makes the group and the meshes that a model's reductions run on."""

import functools
from collections.abc import Mapping

import torch
import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum._attach.channel import MeshChannel
from torch_adasum._attach.checks import check_parts_can_change, check_whole_model
from torch_adasum._attach.ledger import Ledger
from torch_adasum._attach.part import Part
from torch_adasum._collectives import reduce_now
from torch_adasum._group.registry import backend_of, is_adasum, world_can_change
from torch_adasum._group.rendezvous import check_shared
from torch_adasum._native import C
from torch_adasum._reduction.channel import one_column
from torch_adasum._reduction.compression import CHOICES


def connect(
    parts: list[Part],
    names: Mapping[torch.Tensor, str],
    tuned_for: int,
    compression: torch.dtype | None,
    whole_model: bool,
    ledger: Ledger,
) -> list[MeshChannel | None]:
    """A channel for each part, or None where torch's own mean is the right result."""
    first, size = parts[0], len(parts[0].column)
    for part in parts:
        if (part.column, part.position) != (first.column, first.position):
            raise ValueError(
                f"adasum: {names.get(part.parameters[0])} has a data-parallel mesh of its own, "
                f"other than {names.get(first.parameters[0])}'s, which attach does not support"
            )
    if world_can_change():
        check_parts_can_change(parts)
        on_world = functools.partial(_mesh_of_members, first.group, tuned_for)
        return [MeshChannel(first.group, on_world, False, compression, ledger)] * len(parts)
    if size == 1:
        return [None] * len(parts)

    group = _group_of(sorted(set().union(*(part.ranks() for part in parts))), first.group)
    columns = _agree_on_columns(group, first, tuned_for, compression)
    for shards in {part.shards for part in parts}:
        _check_blocks(size, shards, tuned_for)
    if tuned_for == size and compression is None:
        return [None] * len(parts)
    if tuned_for < size:
        check_whole_model(group.size(), whole_model)
    ledger.is_split |= len(columns) > 1 or any(part.shards > 1 for part in parts)

    @functools.cache
    def channel(shards: int) -> MeshChannel:
        mesh = C.Mesh(group.rank(), columns, shards, tuned_for)
        return MeshChannel(group, lambda: mesh, len(columns) > 1, compression, ledger)

    return [channel(part.shards) for part in parts]


def _mesh_of_members(group: dist.ProcessGroup, tuned_for: int) -> C.Mesh:
    return one_column(group.rank(), group.size(), min(tuned_for, group.size()))


def _check_blocks(size: int, shards: int, tuned_for: int) -> None:
    fitting = [n for n in range(1, size + 1) if size % n == 0 and 0 in (n % shards, shards % n)]
    if tuned_for not in fitting:
        reason = (
            f"does not divide the {size} data-parallel ranks"
            if size % tuned_for
            else f"neither divides nor is a multiple of the {shards} ranks of a shard group"
        )
        raise ValueError(
            f"adasum: tuned_for={tuned_for} {reason}. Change the ranks, or use settings that work "
            f"on one of {fitting}."
        )


def _group_of(ranks: list[int], models: dist.ProcessGroup) -> dist.ProcessGroup:
    for group in (models, _compat.c10d.default_group()):
        if is_adasum(group) and sorted(dist.get_process_group_ranks(group)) == ranks:
            return group
    return _compat.c10d.group_among("adasum", ranks, _compat.c10d.timeout_of(models))


def _agree_on_columns(
    group: dist.ProcessGroup, part: Part, tuned_for: int, compression: torch.dtype | None
) -> list[list[int]]:
    """The group's ranks, by column and position."""
    table = torch.zeros(group.size(), 4, dtype=torch.int64, device="cpu")
    own = [min(part.column), part.position, tuned_for, CHOICES.index(compression)]
    table[group.rank()] = table.new_tensor(own)
    reduce_now(backend_of(group), table, dist.ReduceOp.SUM)
    rows = table.tolist()
    settings = [{"tuned_for": row[2], "compression": CHOICES[row[3]]} for row in rows]
    check_shared(settings, ["tuned_for", "compression"])

    size = len(part.column)
    ranks = sorted(range(len(rows)), key=rows.__getitem__)
    columns = [ranks[first : first + size] for first in range(0, len(ranks), size)]
    if any([rows[rank][1] for rank in column] != list(range(size)) for column in columns):
        raise ValueError(
            "adasum: the model's data-parallel and tensor-parallel groups do not form a grid. Take "
            "both from one DeviceMesh."
        )
    return columns

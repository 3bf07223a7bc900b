"""Makes the group and the meshes that a model's reductions run on."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum._attach.channel import MeshChannel
from torch_adasum._attach.checks import check_parts_can_change, check_whole_model
from torch_adasum._attach.clock import KEEPS, Clock
from torch_adasum._attach.ledger import Ledger
from torch_adasum._attach.part import Part
from torch_adasum._collectives import reduce_now
from torch_adasum._group.registry import backend_of, is_adasum, world_can_change
from torch_adasum._group.rendezvous import check_shared
from torch_adasum._native import C
from torch_adasum._reduction.channel import one_column
from torch_adasum._reduction.compression import CHOICES


class Settings(NamedTuple):
    tuned_for: float
    compression: torch.dtype | None
    keep: str | None
    whole_model: bool

    def is_plain(self, ranks: int) -> bool:
        """Whether the plain mean and the plain step are right, with nothing to measure."""
        if world_can_change():
            return False
        if ranks == 1:
            return self.keep is None or self.tuned_for == 1
        return self.tuned_for == ranks and self.keep is None and self.compression is None


def connect(
    parts: list[Part], names: Mapping[torch.Tensor, str], settings: Settings, ledger: Ledger
) -> list[MeshChannel | None]:
    """A channel for each part, or None where torch's own mean is the right result."""
    first, size = parts[0], len(parts[0].column)
    for part in parts:
        if (part.column, part.position) != (first.column, first.position):
            raise ValueError(
                f"adasum: {names.get(part.parameters[0])} has a data-parallel mesh of its own, "
                f"other than {names.get(first.parameters[0])}'s, which attach does not support"
            )
    clock, (tuned_for, compression, keep, whole_model) = ledger.clock, settings
    if world_can_change():
        check_parts_can_change(parts)
        clock.count_ranks, clock.in_blocks = dist.get_world_size, not keep and tuned_for % 1 == 0
        on_world = functools.partial(_mesh_of_members, first.group, clock)
        return [MeshChannel(first.group, on_world, False, compression, ledger)] * len(parts)
    if size == 1 and settings.is_plain(size):
        return [None] * len(parts)

    group = _group_of(sorted(set().union(*(part.ranks() for part in parts))), first.group)
    columns = _agree_on_columns(group, first, settings)
    if tuned_for != size:
        check_whole_model(group.size(), whole_model)
    clock.count_ranks = lambda: size
    clock.in_blocks = not keep and all(_blocks_fit(size, each.shards, tuned_for) for each in parts)
    if settings.is_plain(size):
        return [None] * len(parts)
    ledger.ranks = [dist.get_global_rank(group, each) for each in columns[0]]
    ledger.is_split |= len(columns) > 1 or any(part.shards > 1 for part in parts)

    @functools.cache
    def channel(shards: int) -> MeshChannel:
        mesh = C.Mesh(group.rank(), columns, shards, clock.block, _rule_for(clock))
        return MeshChannel(group, lambda: mesh, len(columns) > 1, compression, ledger)

    return [channel(part.shards) for part in parts]


def _mesh_of_members(group: dist.ProcessGroup, clock: Clock) -> C.Mesh:
    return one_column(group.rank(), group.size(), clock.block, _rule_for(clock))


def _rule_for(clock: Clock) -> C.MeshRule:
    return C.MeshRule.MEAN if clock.averages else C.MeshRule.GUARDED


def _blocks_fit(size: int, shards: int, block: float) -> bool:
    return block % 1 == 0 and size % block == 0 and 0 in (block % shards, shards % block)


def _group_of(ranks: list[int], models: dist.ProcessGroup) -> dist.ProcessGroup:
    for group in (models, _compat.c10d.default_group()):
        if is_adasum(group) and sorted(dist.get_process_group_ranks(group)) == ranks:
            return group
    return _compat.c10d.group_among("adasum", ranks, _compat.c10d.timeout_of(models))


def _agree_on_columns(group: dist.ProcessGroup, part: Part, settings: Settings) -> list[list[int]]:
    """The group's ranks, by column and position."""
    table = torch.zeros(group.size(), 5, dtype=torch.float64, device="cpu")
    choices = CHOICES.index(settings.compression), KEEPS.index(settings.keep)
    own = [min(part.column), part.position, settings.tuned_for, *choices]
    table[group.rank()] = table.new_tensor(own)
    reduce_now(backend_of(group), table, dist.ReduceOp.SUM)
    rows = [[int(each) if each.is_integer() else each for each in row] for row in table.tolist()]
    by_rank = [
        {"tuned_for": tuned_for, "compression": CHOICES[compression], "keep": KEEPS[keep]}
        for _, _, tuned_for, compression, keep in rows
    ]
    check_shared(by_rank, list(by_rank[0]))

    size = len(part.column)
    ranks = sorted(range(len(rows)), key=rows.__getitem__)
    columns = [ranks[first : first + size] for first in range(0, len(ranks), size)]
    if any([rows[rank][1] for rank in column] != list(range(size)) for column in columns):
        raise ValueError(
            "adasum: the model's data-parallel and tensor-parallel groups do not form a grid. Take "
            "both from one DeviceMesh."
        )
    return columns

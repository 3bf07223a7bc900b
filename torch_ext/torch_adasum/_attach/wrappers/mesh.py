"""Makes the group and the meshes that a model's reductions run on."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum._attach.checks import check_members_can_change, check_whole_model
from torch_adasum._attach.clock.clock import Clock
from torch_adasum._attach.meter import Meter
from torch_adasum._attach.wrappers.wrapper import Wrapper
from torch_adasum._collectives import ADASUM
from torch_adasum._group.registry import is_adasum, world_can_change
from torch_adasum._group.rendezvous import check_shared
from torch_adasum._native import C
from torch_adasum._reduction import plain_data
from torch_adasum._reduction.reducer import Reducer, flat_mesh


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
    wrappers: list[Wrapper], names: Mapping[torch.Tensor, str], settings: Settings, meter: Meter
) -> list[Reducer | None]:
    """A reducer for each wrapper, or None where torch's own mean is the right result."""
    first, size = wrappers[0], len(wrappers[0].dp_group)
    for wrapper in wrappers:
        if (wrapper.dp_group, wrapper.position) != (first.dp_group, first.position):
            raise ValueError(
                f"adasum: {names.get(wrapper.parameters[0])} has a data-parallel mesh of its own, "
                f"other than {names.get(first.parameters[0])}'s, which attach does not support"
            )
    clock, (tuned_for, compression, keep, whole_model) = meter.clock, settings

    def reducer(group: dist.ProcessGroup, mesh: Callable[[], C.Mesh], **place: Any) -> Reducer:
        meter.reducer = Reducer(group, ADASUM, compression, None, mesh, clock.scale, **place)
        return replace(meter.reducer, record=meter.record)

    if world_can_change():
        check_members_can_change(wrappers)
        clock.count_ranks, clock.in_blocks = dist.get_world_size, not keep and tuned_for % 1 == 0
        on_world = functools.partial(_mesh_of_members, first.group, clock)
        return [reducer(first.group, on_world)] * len(wrappers)
    if size == 1 and settings.is_plain(size):
        return [None] * len(wrappers)

    group = _group_of(sorted(set().union(*(wrapper.ranks() for wrapper in wrappers))), first.group)
    dp_groups = _agree_on_groups(group, first, settings)
    if tuned_for != size:
        check_whole_model(group.size(), whole_model)
    clock.count_ranks = lambda: size
    clock.in_blocks = not keep and all(
        _blocks_fit(size, each.shards, tuned_for) for each in wrappers
    )
    if settings.is_plain(size):
        return [None] * len(wrappers)
    meter.ranks = [dist.get_global_rank(group, each) for each in dp_groups[0]]
    meter.is_split |= len(dp_groups) > 1 or any(each.shards > 1 for each in wrappers)
    dp_group = next(number for number, each in enumerate(dp_groups) if group.rank() in each)

    @functools.cache
    def with_shards(shards: int) -> Reducer:
        mesh = C.Mesh(group.rank(), dp_groups, shards, clock.block, _rule_for(clock))
        return reducer(group, lambda: mesh, dp_group=dp_group, dp_groups=len(dp_groups))

    return [with_shards(each.shards) for each in wrappers]


def _mesh_of_members(group: dist.ProcessGroup, clock: Clock) -> C.Mesh:
    return flat_mesh(group.rank(), group.size(), clock.block, _rule_for(clock))


def _rule_for(clock: Clock) -> C.MeshRule:
    return C.MeshRule.MEAN if clock.averages else C.MeshRule.GUARDED


def _blocks_fit(size: int, shards: int, block: float) -> bool:
    return block % 1 == 0 and size % block == 0 and 0 in (block % shards, shards % block)


def _group_of(ranks: list[int], models: dist.ProcessGroup) -> dist.ProcessGroup:
    for group in (models, _compat.c10d.default_group()):
        if is_adasum(group) and sorted(dist.get_process_group_ranks(group)) == ranks:
            return group
    return _compat.c10d.group_among("adasum", ranks, _compat.c10d.timeout_of(models))


def _agree_on_groups(
    group: dist.ProcessGroup, wrapper: Wrapper, settings: Settings
) -> list[list[int]]:
    """The group's ranks, by data-parallel group and position."""
    own = settings._asdict() | {"place": (min(wrapper.dp_group), wrapper.position)}
    by_rank = plain_data.all_gather(own, group)
    check_shared(by_rank, ["tuned_for", "compression", "keep"])

    size, places = len(wrapper.dp_group), [each["place"] for each in by_rank]
    ranks = sorted(range(len(places)), key=places.__getitem__)
    dp_groups = [ranks[first : first + size] for first in range(0, len(ranks), size)]
    if any([places[rank][1] for rank in each] != list(range(size)) for each in dp_groups):
        raise ValueError(
            "adasum: the model's data-parallel and tensor-parallel groups do not form a grid. Take "
            "both from one DeviceMesh."
        )
    return dp_groups

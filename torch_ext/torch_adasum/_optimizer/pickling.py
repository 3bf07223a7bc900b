"""A whole DistributedOptimizer in a pickle. From version 2 on, it names no other class."""

from typing import Any

import torch.distributed as dist

from torch_adasum._collectives import ADASUM
from torch_adasum._optimizer.local_steps import TakeLocalSteps
from torch_adasum._optimizer.reduce_changes import ReduceChanges
from torch_adasum._optimizer.reduce_gradients import ReduceGradients
from torch_adasum._optimizer.replicas import Replicas
from torch_adasum._optimizer.stored_fields import KEY, Stored
from torch_adasum._optimizer.strategy import Strategy
from torch_adasum._reduction.grouping import Grouping
from torch_adasum._reduction.reducer import Reducer, flat_mesh
from torch_adasum._stored import check_version

_VERSION = 2


def fields_of(strategy: Strategy) -> Stored:
    replicas, reducer, pending = strategy.replicas, strategy.replicas.reducer, strategy.pending
    return {
        "version": _VERSION,
        "optimizer": replicas.optimizer,
        "outer": replicas.outer,
        "group": reducer.group,
        "op": reducer.op,
        "compression": reducer.compression,
        "normalize": reducer.mesh is not None,
        "groups": (replicas.grouping.count, replicas.grouping.list_of),
        "buffers": replicas.buffers,
        "sync_every": replicas.sync_every,
        "insight": replicas.latest,
        "shared": list(replicas.shared),
        "pending": (pending.count, pending.stepped, pending.agreed),
    }


def strategy_from(fields: Stored) -> Strategy:
    """The constructor comes here too, without the last two fields."""
    group, op, sync_every = fields["group"], fields["op"], fields["sync_every"]
    reducer = Reducer(group, op, fields["compression"])
    if fields["normalize"]:
        reducer.mesh = lambda: flat_mesh(dist.get_rank(group), dist.get_world_size(group))
    replicas = Replicas(
        *(fields["optimizer"], fields["outer"], reducer, Grouping(*fields["groups"])),
        *(fields["buffers"], sync_every, fields["insight"]),
    )
    replicas.shared.update(fields.get("shared", []))
    steps_alone = op is ADASUM or fields["outer"] is not None
    kind = TakeLocalSteps if sync_every > 1 else ReduceChanges if steps_alone else ReduceGradients
    strategy = kind(replicas)
    if "pending" in fields:
        pending = strategy.pending
        pending.count, pending.stepped, pending.agreed = fields["pending"]
    return strategy


def take_fields(state: dict[str, Any]) -> Stored:
    """Out of a pickle's state, which keeps any other attributes."""
    if KEY in state:
        check_version(state[KEY], _VERSION)
        return dict(state.pop(KEY))
    names = ["_optimizer", "_outer", "_channel", "_grouping", "_steps", "_buffers", "_sync_every"]
    optimizer, outer, channel, grouping, steps, buffers, sync_every = (
        state.pop(each, None) for each in names
    )
    del state["_takes_local_steps"]
    return {
        "optimizer": optimizer,
        "outer": outer,
        **{"normalize": False} | vars(channel),
        "groups": (grouping.count, grouping.list_of),
        "buffers": [] if buffers is None else buffers,
        "sync_every": sync_every,
        "insight": channel.insight and vars(channel.insight)["_latest"],
        "shared": state.pop("_shared"),
        "pending": (steps.count, getattr(steps, "stepped", bool(steps.agreed)), steps.agreed),
    }

"""What torch calls to make a group."""

from typing import Any

from torch_adasum import _compat
from torch_adasum._group import connection, nccl, reconfigure, registry
from torch_adasum._group.registry import GroupSpec
from torch_adasum._native import C
from torch_adasum._options import Options, resolve


def create_backend(group: Any, pg_options: object) -> C.Backend:
    """Torch calls this on each member of a new group."""
    if group.global_ranks_in_group and registry.world_can_change():
        raise ValueError("adasum: a group whose members can change has no subgroups")
    if isinstance(pg_options, Options):
        options = resolve(pg_options)
    elif pg_options is None or isinstance(pg_options, _compat.c10d.BackendOptions):
        world = registry.world_spec() if group.global_ranks_in_group else None
        options = world.options if world else resolve(Options())
    else:
        raise TypeError(
            f"adasum: pg_options must be a torch_adasum.Options, not {type(pg_options).__name__}"
        )
    spec = GroupSpec(
        rank=group.group_rank,
        global_ranks=list(group.global_ranks_in_group or range(group.group_size)),
        name=group.group_id,
        timeout=group.timeout,
        options=options,
        nccl_options=pg_options if nccl.is_options(pg_options) else None,
    )
    if getattr(group, "enable_reconfigure", False):  # torch has it from 2.14 on
        return reconfigure.make_backend(group.store, spec)
    return connection.build(group.store, spec)

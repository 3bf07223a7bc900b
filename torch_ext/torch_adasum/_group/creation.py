"""Connects the members of a group, and makes their backend."""

import dataclasses
import socket
import warnings
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum._group import gloo, mpi, nccl, registry, rendezvous
from torch_adasum._group.registry import GroupSpec
from torch_adasum._native import C
from torch_adasum._options import Options, resolve

# Goes up when the messages, the shared segment or the order of sums change.
_PROTOCOL = 4
_SHARED_SETTINGS = ["protocol version", "algorithm", "transport", "shared_memory", "ranks_per_node"]


def create_backend(group: Any, pg_options: object) -> C.Backend:
    """Torch calls this on each member of a new group."""
    if isinstance(pg_options, Options):
        options = resolve(pg_options)
    elif pg_options is None or isinstance(pg_options, _compat.BackendOptions):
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
    return _build(group.store, spec)


def replace_members(
    backend: C.Backend, store: dist.Store, rank: int, global_ranks: list[int]
) -> None:
    """Gives a backend other members and new connections. All of the new members must call it."""
    spec = dataclasses.replace(registry.spec_of(backend), rank=rank, global_ranks=global_ranks)
    membership, spec = _connect(store, spec)
    backend.replace(membership)
    registry.register(backend, spec)


def _build(store: dist.Store, spec: GroupSpec) -> C.Backend:
    membership, spec = _connect(store, spec)
    backend = C.Backend(membership)
    registry.register(backend, spec)
    return backend


def _connect(store: dist.Store, spec: GroupSpec) -> tuple[C.Membership, GroupSpec]:
    options, size = spec.options, len(spec.global_ranks)
    if options.transport == "nccl" and not nccl.is_usable():
        raise ValueError(
            "adasum: transport is 'nccl', but this process has no GPU or its torch has no NCCL"
        )
    own = {
        **dataclasses.asdict(options),
        "host": socket.gethostname(),
        "protocol version": _PROTOCOL,
    }
    if options.transport == "mpi":
        own["mpi_rank"] = mpi.rank()
    store, settings = rendezvous.meet(store, spec.rank, size, spec.timeout, own)
    rendezvous.check_shared(settings, _SHARED_SETTINGS)
    hosts = [each["host"] for each in settings]
    spec = dataclasses.replace(spec, nodes=_find_nodes(spec, hosts))

    if options.transport == "mpi":
        mpi_ranks = [each["mpi_rank"] for each in settings]
        library, transport = mpi.connect(mpi_ranks, spec.name)
    else:
        library, transport = gloo.connect(
            store, spec.rank, hosts, spec.timeout, bool(options.shared_memory)
        )
    uses_nccl = options.transport in ("auto", "nccl") and nccl.is_usable()
    membership = C.Membership(
        store=store,
        library=library,
        transport=transport,
        make_nccl=partial(nccl.make, store, spec) if uses_nccl else None,
        split=partial(_split, spec),
        node_of_rank=spec.nodes,
        timeout=spec.timeout,
        algorithm=getattr(C.Algorithm, str(options.algorithm)),
        blocking_wait=bool(options.blocking_wait),
        watchdog=bool(options.watchdog),
    )
    return membership, spec


def _split(
    parent: GroupSpec,
    store: dist.Store,
    ranks: list[int],
    name: str,
    timeout: timedelta,
    options: object,
) -> C.Backend:
    members = [parent.global_ranks[rank] for rank in ranks]
    of_nccl = options if nccl.is_options(options) else parent.nccl_options
    return _build(
        store, GroupSpec(ranks.index(parent.rank), members, name, timeout, parent.options, of_nccl)
    )


def _find_nodes(spec: GroupSpec, hosts: list[str]) -> list[int]:
    if per_node := spec.options.ranks_per_node:
        nodes = [rank // per_node for rank in spec.global_ranks]
    else:
        numbers: dict[str, int] = {}
        nodes = [numbers.setdefault(host, len(numbers)) for host in hosts]
    if spec.options.algorithm == "hierarchical" and len(nodes) > 1 and len(set(nodes)) == 1:
        _warn_of_single_node(spec.rank)
    return nodes


_warned_of_single_node = False


def _warn_of_single_node(rank: int) -> None:
    global _warned_of_single_node
    if rank == 0 and not _warned_of_single_node:
        _warned_of_single_node = True
        warnings.warn(
            "adasum: all ranks of this group are on one node, so algorithm='hierarchical' gives "
            "their plain mean. Use 'tree', or set ranks_per_node.",
            stacklevel=1,
        )

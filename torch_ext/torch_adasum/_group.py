"""Makes the backend of a process group, finds it again, and closes it at exit."""

import atexit
import ctypes
import dataclasses
import os
import socket
import warnings
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from torch_adasum import _gloo, _mpi_job, _rendezvous
from torch_adasum._native import C
from torch_adasum._options import Options, resolve

# Goes up when the messages, the shared segment or the order of sums change.
_PROTOCOL = 2
_SHARED_SETTINGS = ["protocol version", "algorithm", "transport", "shared_memory", "ranks_per_node"]
_PATIENCE_AT_EXIT = timedelta(seconds=3)


@dataclass(frozen=True)
class Recipe:
    store: dist.Store
    rank: int
    global_ranks: list[int]
    name: str
    timeout: timedelta
    options: Options
    nccl_options: Any = None
    nodes: list[int] = dataclasses.field(default_factory=list)


# Holding every open backend keeps its destructor from joining threads under the GIL.
_open: dict[C.Backend, Recipe] = {}


def create_backend(group: Any, pg_options: object) -> C.Backend:
    """Torch calls this on each member of a new group."""
    is_nccl_options = dist.is_nccl_available() and isinstance(
        pg_options, dist.ProcessGroupNCCL.Options
    )
    if isinstance(pg_options, Options):
        options = resolve(pg_options)
    elif pg_options is None or isinstance(pg_options, torch._C._distributed_c10d.Backend.Options):
        world = _unwrap(dist.group.WORLD) if group.global_ranks_in_group else None
        options = _open[world].options if world in _open else resolve(Options())
    else:
        raise TypeError(
            f"adasum: pg_options must be a torch_adasum.Options, not {type(pg_options).__name__}"
        )
    return _build(
        Recipe(
            store=group.store,
            rank=group.group_rank,
            global_ranks=list(group.global_ranks_in_group or range(group.group_size)),
            name=group.group_id,
            timeout=group.timeout,
            options=options,
            nccl_options=pg_options if is_nccl_options else None,
        )
    )


def _build(recipe: Recipe) -> C.Backend:
    options, size = recipe.options, len(recipe.global_ranks)
    has_nccl = dist.is_nccl_available() and torch.cuda.device_count() > 0
    if options.transport == "nccl" and not has_nccl:
        raise ValueError(
            "adasum: transport is 'nccl', but this process has no GPU or its torch has no NCCL"
        )
    card = {
        **dataclasses.asdict(options),
        "host": socket.gethostname(),
        "protocol version": _PROTOCOL,
    }
    if options.transport == "mpi":
        card["mpi_rank"] = _mpi_job.rank()
    store, cards = _rendezvous.meet(recipe.store, recipe.rank, size, recipe.timeout, card)
    _rendezvous.check_shared(cards, _SHARED_SETTINGS)
    hosts = [card["host"] for card in cards]
    recipe = dataclasses.replace(recipe, store=store, nodes=_find_nodes(recipe, hosts))

    if options.transport == "mpi":
        mpi_ranks = [card["mpi_rank"] for card in cards]
        native, transport = _mpi_job.connect(mpi_ranks, recipe.name, recipe.timeout)
    else:
        native, transport = _gloo.connect(
            store, recipe.rank, hosts, recipe.timeout, bool(options.shared_memory)
        )
    uses_nccl = has_nccl and options.transport in ("auto", "nccl")
    backend = C.Backend(
        store=store,
        timeout=recipe.timeout,
        algorithm=getattr(C.Algorithm, str(options.algorithm)),
        node_of_rank=recipe.nodes,
        blocking_wait=bool(options.blocking_wait),
        watchdog=bool(options.watchdog),
        native=native,
        transport=transport,
        make_nccl=partial(_make_nccl, recipe) if uses_nccl else None,
        split=partial(_split, recipe),
    )
    for closed in [each for each in _open if each.closed]:
        del _open[closed]
    _open[backend] = recipe
    return backend


def _find_nodes(recipe: Recipe, hosts: list[str]) -> list[int]:
    if per_node := recipe.options.ranks_per_node:
        nodes = [rank // per_node for rank in recipe.global_ranks]
    else:
        numbers: dict[str, int] = {}
        nodes = [numbers.setdefault(host, len(numbers)) for host in hosts]
    if recipe.options.algorithm == "hierarchical" and len(nodes) > 1 and len(set(nodes)) == 1:
        _warn_of_single_node(recipe.rank)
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


def _make_nccl(recipe: Recipe) -> Any:
    options = recipe.nccl_options or dist.ProcessGroupNCCL.Options()
    options._timeout = recipe.timeout
    options.global_ranks_in_group = recipe.global_ranks
    options.group_name = recipe.name
    store = dist.PrefixStore("nccl", recipe.store)
    # Read once, by this constructor: it then starts no watchdog, which would end the process where
    # ours raises an error. We never call the wait() that it also changes.
    variable = "TORCH_NCCL_BLOCKING_WAIT"
    before = os.environ.get(variable)
    os.environ[variable] = "1"
    try:
        return dist.ProcessGroupNCCL(store, recipe.rank, len(recipe.global_ranks), options)
    finally:
        if before is None:
            del os.environ[variable]
        else:
            os.environ[variable] = before


def _split(
    parent: Recipe, store: dist.Store, ranks: list[int], name: str, timeout: timedelta
) -> C.Backend:
    members = [parent.global_ranks[rank] for rank in ranks]
    return _build(Recipe(store, ranks.index(parent.rank), members, name, timeout, parent.options))


def _unwrap(group: dist.ProcessGroup | None) -> C.Backend | None:
    for device in group._device_types if group is not None else []:
        backend = group._get_backend(device)  # type: ignore[union-attr]
        # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around it.
        backend = getattr(backend, "wrapped_pg", backend)
        if isinstance(backend, C.Backend):
            return backend
    return None


def backend_of(group: dist.ProcessGroup | None) -> C.Backend:
    group = group or dist.distributed_c10d._get_default_group()
    if (backend := _unwrap(group)) is None:
        raise ValueError(
            f"adasum: this needs a process group whose backend is 'adasum', but got one with "
            f"{group.name()!r}. Use dist.init_process_group('adasum'), or make a group with "
            "dist.new_group(backend='adasum') and pass that."
        )
    return backend


def recipe_of(backend: C.Backend) -> Recipe:
    return _open[backend]


@atexit.register
def _close_all() -> None:
    # Threads must end while Python can still run their callbacks.
    for backend in reversed(list(_open)):
        backend.close(_PATIENCE_AT_EXIT)


def _disown_all() -> None:
    # A forked child has the backends but not their threads, so it must never close or free them.
    for backend in _open:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))
    _open.clear()


os.register_at_fork(after_in_child=_disown_all)

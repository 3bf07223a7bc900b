"""A world whose members can change, through torch's `reconfigure`."""

import dataclasses
import hashlib
import secrets
from collections.abc import Callable
from datetime import timedelta
from functools import partial

import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum._group import connection, registry
from torch_adasum._group.helper_thread import on_helper
from torch_adasum._group.registry import GroupSpec
from torch_adasum._native import C

_PREFIX = "adasum:"


def make_backend(store: dist.Store, spec: GroupSpec) -> C.Backend:
    if spec.options.transport == "mpi":
        raise ValueError(
            "adasum: enable_reconfigure=True does not work with transport='mpi', since MPI ends "
            "a job that loses a rank. Use another transport."
        )
    size = len(spec.global_ranks)
    backend = C.Backend(spec.rank, size, spec.timeout)
    connection.register(backend, dataclasses.replace(spec, can_change=True))
    # Sorted, a set of handles keeps the order of the first ranks.
    handle = f"{_PREFIX}{spec.rank:08}:{secrets.token_hex(8)}"
    backend.allow_reconfigure(handle, partial(_reconfigure, backend, store, handle))
    if size == 1:  # so that a process can wrap its model before it has any peers
        replace_members(backend, dist.HashStore, 0, 1, spec.timeout)
    return backend


def _reconfigure(
    backend: C.Backend,
    store: dist.Store,
    own: str,
    uuid: int,
    handles: list[str],
    timeout: timedelta | None,
) -> None:
    if foreign := [each for each in handles if not each.startswith(_PREFIX)]:
        raise ValueError(f"adasum: {foreign[0]!r} is not the handle of an adasum group")
    if len(set(handles)) < len(handles):
        raise ValueError("adasum: reconfigure was given a handle twice")
    if own not in handles:
        raise ValueError("adasum: reconfigure needs this rank's own handle among the handles")
    if timeout is not None and timeout <= timedelta():
        raise ValueError(f"adasum: reconfigure's timeout is {timeout}, but must be positive")
    timeout = timeout or _compat.c10d.timeout_of_backend(backend)
    # Ranks that were given different handles must not meet.
    prefix = f"reconfigure/{uuid}/{hashlib.sha256(repr(handles).encode()).hexdigest()[:16]}"
    backend.disband(timeout)

    def open_store() -> dist.Store:
        # A client serves one call at a time, and an earlier attempt may still be waiting in it.
        return dist.PrefixStore(prefix, store.clone())

    replace_members(backend, open_store, handles.index(own), len(handles), timeout)


def replace_members(
    backend: C.Backend,
    open_store: Callable[[], dist.Store],
    rank: int,
    size: int,
    timeout: timedelta,
    names_missing: bool = True,
) -> None:
    """All of the new members call it. `timeout` is for their meeting."""
    spec = dataclasses.replace(
        registry.spec_of(backend),
        rank=rank,
        global_ranks=list(range(size)),
        timeout=_compat.c10d.timeout_of_backend(backend),
        names_missing=names_missing,
    )

    try:
        membership, met = on_helper(
            lambda: connection.connect(open_store(), spec, timeout), 2 * timeout
        )
    except TimeoutError:
        raise dist.DistBackendError(
            f"adasum: the new members did not connect within {2 * timeout}"
        ) from None
    backend.replace(membership)
    backend.set_timeout(spec.timeout)  # Gloo has the meeting's
    registry.register(backend, met)
    _compat.c10d.set_world_size(size)
    C.forget_recorded_calls()  # their ranks are out of date

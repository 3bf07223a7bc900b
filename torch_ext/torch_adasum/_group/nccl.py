"""Torch's NCCL backend, as a group's connection between GPUs."""

import contextlib
import copy
import ctypes
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum._group.registry import GroupSpec
from torch_adasum._native import C
from torch_adasum._options import Options

# In the order of NcclFunctions in C++.
_FUNCTIONS = ["GroupStart", "GroupEnd", "Send", "Recv", "CommGetAsyncError", "GetErrorString"]


def is_usable() -> bool:
    return dist.is_nccl_available() and torch.cuda.device_count() > 0


def is_chosen(options: Options) -> bool:
    return options.transport in ("auto", "nccl") and is_usable()


def is_options(options: object) -> bool:
    return dist.is_nccl_available() and isinstance(options, dist.ProcessGroupNCCL.Options)


def prepare(store: dist.Store, spec: GroupSpec) -> Callable[[], C.NcclParts]:
    """Returns what makes it, at the first call on a GPU."""
    # A call that is left behind may wait in the store, and a client serves one call at a time.
    # By that first call the server may have gone, and a new client would retry until its timeout.
    with contextlib.suppress(RuntimeError):  # a store that is written in Python may have no clone()
        store = store.clone()
    if spec.can_change:
        store.set_timeout(spec.timeout)  # it has the meeting's
    return partial(_make, dist.PrefixStore("nccl", store), spec)


def _make(store: dist.Store, spec: GroupSpec) -> C.NcclParts:
    backend = _make_backend(store, spec)
    return C.NcclParts(backend, _compat.c10d.communicator_of(backend), _addresses())


def _addresses() -> list[int]:
    """In the library that torch uses. A torch that has NCCL linked in hides them."""
    try:
        library = ctypes.CDLL("libtorch_cuda.so", os.RTLD_NOLOAD)
        functions = [library[f"nccl{name}"] for name in _FUNCTIONS]
    except (OSError, AttributeError):
        return []
    return [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions]


def _make_backend(store: dist.Store, spec: GroupSpec) -> Any:
    # A copy, since other groups may have the same object.
    options = copy.copy(spec.nccl_options or dist.ProcessGroupNCCL.Options())
    _compat.c10d.set_timeout(options, spec.timeout)
    options.global_ranks_in_group = spec.global_ranks
    options.group_name = spec.name
    options.split_from = None  # torch sets it for the group's other half, and all must then split
    backend: Any = dist.ProcessGroupNCCL(store, spec.rank, len(spec.global_ranks), options)
    # Its watchdog would end the process where ours raises an error. Before there is a communicator,
    # this ends only that thread. Torch's own switch is a variable, and setting one would race with
    # every thread that reads the environment.
    _compat.patches.check("nccl_watchdog")
    backend.shutdown()
    return backend

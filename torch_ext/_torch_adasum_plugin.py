"""Registers the backend's name with torch, and loads nothing until a group is made.

This module stands outside the package because torch imports it while it is itself being imported.
Whatever is wrong with the build then shows in init_process_group, not in `import torch`.
"""

import contextlib
from typing import Any


def _create(group: Any, options: Any) -> Any:
    from torch_adasum._group.creation import create_backend

    return create_backend(group, options)


def _meet_over_mpi(url: str, **keywords: Any) -> Any:
    from torch_adasum._group.mpi import rendezvous

    return rendezvous(url, **keywords)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and "adasum" not in dist.Backend.backend_list:
        dist.Backend.register_backend("adasum", _create, extended_api=True, devices=["cpu", "cuda"])
        _register_mpi_scheme()


def autoload() -> None:
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        return
    # From 2.14 on, torch calls register() itself when it first meets the name.
    if tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 14):
        _register_mpi_scheme()
    else:
        register()


def _register_mpi_scheme() -> None:
    import torch.distributed as dist

    with contextlib.suppress(RuntimeError):  # it is there already
        dist.register_rendezvous_handler("mpi", _meet_over_mpi)

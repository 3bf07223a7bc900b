"""Registers the backend's name with torch, and loads nothing until a group is made.

This module stands outside the package because torch imports it while it is itself being imported.
Whatever is wrong with the build then shows in init_process_group, not in `import torch`.
"""

import contextlib
from typing import Any


def _create(group: Any, options: Any) -> Any:
    from torch_adasum._group import create_backend

    return create_backend(group, options)


def _meet_over_mpi(url: str, **keywords: Any) -> Any:
    from torch_adasum._mpi_job import rendezvous

    return rendezvous(url, **keywords)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and "ADASUM" not in dist.Backend._plugins:
        dist.Backend.register_backend("adasum", _create, extended_api=True, devices=["cpu", "cuda"])
        _register_mpi_scheme()


def autoload() -> None:
    import torch.distributed as dist

    if not dist.is_available():
        return
    # From 2.14 on, torch calls register() itself when it first meets the name.
    if hasattr(dist.Backend, "_ensure_backend_registered"):
        _register_mpi_scheme()
    else:
        register()


def _register_mpi_scheme() -> None:
    import torch.distributed as dist

    with contextlib.suppress(RuntimeError):  # it is there already
        dist.register_rendezvous_handler("mpi", _meet_over_mpi)

"""Registers the backend's name with torch, and loads nothing until a group is made.

This module stands outside the package because torch imports it while it is itself being imported.
Whatever is wrong with the build then shows in init_process_group, not in `import torch`.
"""

from typing import Any


def _create(group: Any, options: Any) -> Any:
    from torch_adasum._group import create_backend

    return create_backend(group, options)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and "ADASUM" not in dist.Backend._plugins:
        dist.Backend.register_backend("adasum", _create, extended_api=True, devices=["cpu", "cuda"])


def autoload() -> None:
    import torch.distributed as dist

    # From 2.14 on, torch calls register() itself when it first meets the name.
    if dist.is_available() and not hasattr(dist.Backend, "_ensure_backend_registered"):
        register()

"""Torch's Gloo backend."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist


def options(devices: list[Any], timeout: timedelta) -> Any:
    made = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    made._devices, made._threads, made._timeout = devices, 2 * len(devices), timeout
    return made

"""Finds the DDP that calls the hook, and keeps the hook to that DDP's ranks."""

import gc
from typing import Any

import torch
import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum._compat import ddps


def caller_of_hook(parameter: torch.Tensor, state: object) -> Any:
    if not (found := _candidates(parameter, state)):
        raise RuntimeError("adasum: the hook was not called by a DistributedDataParallel")
    if len(found) > 1 and _differ_in_ranks(found):
        del found
        gc.collect()  # one may be garbage
        if _differ_in_ranks(found := _candidates(parameter, state)):
            raise ValueError(
                "adasum: these parameters are in several DistributedDataParallel on different "
                "ranks, which the hook cannot tell apart. Give each hook its DDP's group."
            )
    return found[-1]


def check_same_ranks(ddp: Any, group: dist.ProcessGroup | None) -> None:
    group = group or _compat.c10d.default_group()
    if group is not ddp.process_group and _ranks(group) != _ranks(ddp.process_group):
        raise ValueError(
            f"adasum: DDP runs on ranks {_ranks(ddp.process_group)}, but the hook's group has "
            f"ranks {_ranks(group)}, so it would not combine that DDP's replicas. Give the hook a "
            "group of DDP's ranks whose backend is 'adasum'."
        )


def _candidates(parameter: torch.Tensor, state: object) -> list[Any]:
    found = ddps.holding([parameter])
    if len(found) < 2:
        return found
    hooked = [each for each in found if _compat.ddp.hook_states(each)]
    # A hook of the user's may call ours with another state than its own.
    return [each for each in hooked if _compat.ddp.hook_states(each)[-1] is state] or hooked


def _differ_in_ranks(found: list[Any]) -> bool:
    """A group that has been destroyed has none."""
    return len({tuple(_ranks(each.process_group)) for each in found} - {()}) > 1


def _ranks(group: dist.ProcessGroup) -> list[int]:
    return sorted(_compat.c10d.ranks_of(group))

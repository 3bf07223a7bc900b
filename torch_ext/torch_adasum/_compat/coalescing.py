"""Torch's coalescing manager holds reductions back, and then gives all the first one's op."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from torch_adasum._compat import patches


@functools.cache
def keep_each_calls_op(is_ours: Callable[[dist.ProcessGroup], bool]) -> None:
    """On our groups, only the last run of calls with one op is fused. The rest go one by one."""
    patches.check("coalescing")

    class HeldCalls(dict[dist.ProcessGroup, list[Any]]):
        def pop(self, group: dist.ProcessGroup, /, *default: Any) -> Any:
            calls = super().pop(group, *default)
            # Torch passes a default when it drops a group, and none at the manager's end.
            if default or not is_ours(group):
                return calls
            first = len(calls)
            while first > 0 and _same_op(calls[first - 1].redop, calls[-1].redop):
                first -= 1
            if first == 0 or any(each.op is not calls[0].op for each in calls):
                return calls  # torch refuses different kinds of call itself
            for each in calls[:first]:
                output = () if each.dst_tensor is None else (each.dst_tensor,)
                each.op(*output, each.tensor, each.redop, group)
            return calls[first:]

    world = distributed_c10d._world
    world._pg_coalesce_state = HeldCalls(world._pg_coalesce_state)


def _same_op(first: Any, second: Any) -> bool:
    """Two PREMUL_SUM ops may have different factors."""
    kinds = [getattr(each, "op", each) for each in (first, second)]
    premultiplied = dist.ReduceOp.RedOpType.PREMUL_SUM  # type: ignore[attr-defined]
    return first is second or kinds[0] == kinds[1] != premultiplied

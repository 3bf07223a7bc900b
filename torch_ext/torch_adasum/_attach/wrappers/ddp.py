"""Takes over the reductions of DistributedDataParallel, also inside `replicate`."""

from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torch_adasum import _compat
from torch_adasum._attach.wrappers.wrapper import Wrapper
from torch_adasum._compat import ddps
from torch_adasum._compat.comm_hook import called_natively
from torch_adasum._reduction import plain_data
from torch_adasum._reduction.buckets import Buckets, Future
from torch_adasum._reduction.reducer import Reducer
from torch_adasum._reduction.thawing import follow_thawing


class DdpWrapper(Wrapper):
    owner: DistributedDataParallel

    def __init__(self, ddp: DistributedDataParallel, module: nn.Module, model: nn.Module) -> None:
        group: Any = ddp.process_group
        parameters = ddps.parameters(ddp)
        ranks = frozenset(dist.get_process_group_ranks(group))
        super().__init__(ddp, module, model, parameters, group, ranks, group.rank(), shards=1)

    def _tensor_parallel_ranks(self) -> set[int]:
        return {rank for each in self.parameters for rank in _compat.model.ranks_holding(each)}

    def check(self) -> None:
        if hook := _compat.ddp.hook_name(self.owner):
            raise RuntimeError(
                f"adasum: this model already has the communication hook {hook}, and attach needs "
                "its place. Remove the hook; attach has compression= of its own."
            )
        if self._tensor_parallel_ranks() and self.owner.skip_all_reduce_unused_params:
            raise ValueError(
                "adasum: beside tensor parallelism, attach needs every bucket. Leave DDP's "
                "skip_all_reduce_unused_params off."
            )

    def ranks(self) -> set[int]:
        if not (own := self._tensor_parallel_ranks()):
            return set(self.dp_group)
        return own.union(*plain_data.all_gather(sorted(own), self.group))

    def follow_thawing(self) -> None:
        follow_thawing(self.owner, self.module)

    def install(self, reducer: Reducer, layers: list[int], is_join_safe: bool) -> "_Gradients":
        _compat.patches.check("bucket_memory")
        buckets = Buckets(self.owner, layers)
        self.owner.register_comm_hook(None, _Hook(reducer, buckets, is_join_safe))
        return _Gradients(buckets)


class _Gradients:
    def __init__(self, buckets: Buckets) -> None:
        self._buckets = buckets

    def layers(self) -> dict[int, int]:
        return self._buckets.layer_of

    def is_in_use(self) -> bool:
        if (ddp := self._buckets.ddp()) is None or not _compat.c10d.ranks_of(ddp.process_group):
            return False
        return ddps.holding(self._buckets.parameters)[-1] is ddp

    def unreduced(self, is_new: bool, among: Container[int]) -> Iterable[int]:
        own, parameters = self._buckets.accumulation, self._buckets.parameters
        found = {key for key in own.unreduced(self.layers()) if key in among}
        if not is_new:
            found.update(id(p) for p in parameters if id(p) in among and not own.is_watched(p))
        return found


@called_natively
class _Hook:
    def __init__(self, reducer: Reducer, buckets: Buckets, is_join_safe: bool) -> None:
        self.__name__ = self.__qualname__ = "torch_adasum.attach"
        self._reducer, self._buckets, self._is_join_safe = reducer, buckets, is_join_safe

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of DDP runs no hook, but DDP copies its list of them."""
        return type(None), ()

    def __call__(self, state: None, bucket: dist.GradBucket) -> Future:
        if not self._is_join_safe and _compat.ddp.is_in_join(self._buckets.ddp()):
            raise RuntimeError(
                "adasum: Join does not work with keep=, or with a tuned_for that does not divide "
                "the ranks, since the clock of a rank that has left would stop. With "
                "attachment.steps(total, data=loader), no rank runs out of data."
            )
        # A rank that has left through Join reduces outside a backward pass, and takes no step.
        takes_step = isinstance(bucket, tuple) or _compat.in_backward()
        reducer = self._reducer if takes_step else replace(self._reducer, record=None)
        return self._buckets.reduce(reducer, bucket)

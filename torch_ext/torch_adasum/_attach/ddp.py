"""Takes over the reductions of DistributedDataParallel, also inside `replicate`."""

from collections.abc import Container, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from torch_adasum import _compat
from torch_adasum._attach.channel import MeshChannel
from torch_adasum._attach.part import Part
from torch_adasum._attach.stretch import Layer, Norms
from torch_adasum._native import C
from torch_adasum._reduction import buckets
from torch_adasum._reduction.channel import Reduction, Tensors

# About this many elements of whole parameters go in one call, which bounds its scratch.
_CALL_ELEMENTS = 1 << 22


class DdpPart(Part):
    owner: DistributedDataParallel

    def __init__(self, ddp: DistributedDataParallel) -> None:
        group: Any = ddp.process_group
        parameters = _compat.ddp.parameters(ddp)
        column = frozenset(dist.get_process_group_ranks(group))
        super().__init__(ddp, parameters, group, column, group.rank(), shards=1)

    def _tensor_parallel_ranks(self) -> set[int]:
        return {rank for each in self.parameters for rank in _compat.model.ranks_holding(each)}

    def check(self) -> None:
        if hook := _compat.ddp.hook_name(self.owner):
            raise RuntimeError(
                f"adasum: this model already has the communication hook {hook}, and attach needs "
                "its place. Remove the hook; attach has compression= of its own."
            )
        if sum(each.requires_grad for each in self.parameters) > _compat.ddp.count_reduced(
            self.owner
        ):
            raise ValueError(
                "adasum: some trained parameters were frozen when DDP was made, so it never "
                "reduces them. Set requires_grad first."
            )
        if self._tensor_parallel_ranks() and self.owner.skip_all_reduce_unused_params:
            raise ValueError(
                "adasum: beside tensor parallelism, attach needs every bucket. Leave DDP's "
                "skip_all_reduce_unused_params off."
            )

    def ranks(self) -> set[int]:
        if not (own := self._tensor_parallel_ranks()):
            return set(self.column)
        everyones: list[set[int]] = [set() for _ in self.column]
        dist.all_gather_object(everyones, own, self.group)
        return own.union(*everyones)

    def install(self, channel: MeshChannel, layers: list[Layer]) -> None:
        hook = _Hook(channel, dict(zip(self.parameters, layers, strict=True)))
        self.owner.register_comm_hook(None, hook)


class _Hook:
    def __init__(self, channel: MeshChannel, layers: dict[torch.Tensor, Layer]) -> None:
        self.__name__ = self.__qualname__ = "torch_adasum.attach"
        self._channel = channel
        self._layers = layers
        self._held: dict[torch.Tensor, torch.Tensor] = {}
        # Rows for a whole backward pass's norms, and the first that is free.
        self._tables: dict[torch.device, tuple[torch.Tensor, int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of DDP runs no hook, but DDP copies its list of them."""
        return type(None), ()

    def __call__(self, state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        if isinstance(bucket, tuple):
            return buckets.reduce_gradient(*bucket, self._start)
        if self._channel.splits_layers:
            return self._reduce_with_last(bucket)
        if self._channel.compression is None and (parameters := C.plain_parameters(bucket)):
            return self._reduce_in_place(bucket, parameters).get_future()
        return buckets.reduce_bucket(bucket, self._channel.backend, self._start)

    def _reduce_in_place(self, bucket: dist.GradBucket, parameters: Tensors) -> dist.Work:
        """The usual case, kept short: it calls none of torch's ops, each of which drops the GIL."""
        layers, backend = [self._layers[each] for each in parameters], self._channel.backend
        device = parameters[0].device
        table, first = self._tables.get(device, (None, 0))
        if table is None or first + len(layers) > len(table):
            table, first = torch.zeros(len(self._layers), 3, dtype=torch.float64, device=device), 0
        self._tables[device] = table, first + len(layers)
        numbers = [each.number for each in layers]
        work = backend.reduce_bucket(bucket, self._channel.mesh, numbers, table, first)
        if _compat.in_backward():
            self._channel.record(Norms(layers, table, backend, first))
        return work

    def _start(self, parameters: Tensors, tensors: Tensors) -> Reduction:
        layers = [self._layers[each] for each in parameters]
        # A rank that has left through Join reduces outside any backward pass, and takes no step.
        return self._channel.start(layers, tensors, awaited=False, for_step=_compat.in_backward())

    def _reduce_with_last(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """DDP fills buckets by local sizes, so uneven shards give the columns unlike ones.

        DDP reads no bucket before the last one's hook has returned.
        """
        if bucket.buffer().is_sparse:
            raise TypeError("adasum: beside tensor parallelism, attach takes no sparse gradients")
        self._held.update(zip(bucket.parameters(), buckets.layers_of(bucket), strict=True))
        if bucket.is_last():
            held, self._held = self._held, {}
            for parameters in self._alike_in_all_columns(held):
                self._start(parameters, [held[each] for each in parameters]).wait()
        return buckets.completed(bucket.buffer())

    def _alike_in_all_columns(self, reduced: Container[torch.Tensor]) -> Iterable[Tensors]:
        calls: dict[tuple[torch.dtype, int], Tensors] = {}
        offset = 0
        for parameter, layer in self._layers.items():
            if parameter in reduced:
                calls.setdefault((parameter.dtype, offset // _CALL_ELEMENTS), []).append(parameter)
                offset += layer.elements
        return calls.values()

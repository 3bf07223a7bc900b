"""Takes over the reductions of DistributedDataParallel, also inside `replicate`."""

import weakref
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torch_adasum import _compat
from torch_adasum._attach.channel import MeshChannel
from torch_adasum._attach.ledger import Norms
from torch_adasum._attach.part import Part
from torch_adasum._attach.stretch import Layer
from torch_adasum._compat import ddps
from torch_adasum._native import C
from torch_adasum._reduction import buckets
from torch_adasum._reduction.accumulation import Accumulation, Earlier
from torch_adasum._reduction.channel import Reduction, Tensors
from torch_adasum._reduction.thawing import follow_thawing

# About this many elements of whole parameters go in one call, which bounds its scratch.
_CALL_ELEMENTS = 1 << 22


class DdpPart(Part):
    owner: DistributedDataParallel

    def __init__(self, ddp: DistributedDataParallel, module: nn.Module, model: nn.Module) -> None:
        group: Any = ddp.process_group
        parameters = _compat.ddp.parameters(ddp)
        column = frozenset(dist.get_process_group_ranks(group))
        super().__init__(ddp, module, model, parameters, group, column, group.rank(), shards=1)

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
            return set(self.column)
        everyones: list[set[int]] = [set() for _ in self.column]
        dist.all_gather_object(everyones, own, self.group)
        return own.union(*everyones)

    def follow_thawing(self) -> None:
        follow_thawing(self.owner, self.module)

    def install(self, channel: MeshChannel, layers: list[Layer]) -> "_Gradients":
        by_parameter = dict(zip(self.parameters, layers, strict=True))
        gradients = _Gradients(by_parameter, Accumulation(self.owner), weakref.ref(self.owner))
        self.owner.register_comm_hook(None, _Hook(channel, gradients))
        return gradients


@dataclass
class _Gradients:
    by_parameter: dict[torch.Tensor, Layer]
    accumulation: Accumulation
    ddp: "weakref.ref[DistributedDataParallel]"

    def layers(self) -> Iterable[tuple[torch.Tensor, Layer]]:
        return self.by_parameter.items()

    def is_in_use(self) -> bool:
        if (ddp := self.ddp()) is None or not _compat.c10d.ranks_of(ddp.process_group):
            return False
        return ddps.holding([*self.by_parameter])[-1] is ddp

    def is_reduced(self, parameter: torch.Tensor, is_new: bool) -> bool:
        own = self.accumulation
        return own.is_reduced(parameter) and (is_new or own.is_watched(parameter))


class _Hook:
    def __init__(self, channel: MeshChannel, gradients: _Gradients) -> None:
        self.__name__ = self.__qualname__ = "torch_adasum.attach"
        self._channel, self._ddp = channel, gradients.ddp
        self._layers = gradients.by_parameter
        self._accumulation = gradients.accumulation
        self._held: dict[torch.Tensor, torch.Tensor] = {}
        self._held_earlier: list[tuple[Earlier, torch.Tensor]] = []
        # Rows for a whole backward pass's norms, and the first that is free.
        self._tables: dict[torch.device, tuple[torch.Tensor, int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of DDP runs no hook, but DDP copies its list of them."""
        return type(None), ()

    def __call__(self, state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        if not self._channel.ledger.clock.in_blocks and _compat.ddp.is_in_join(self._ddp()):
            raise RuntimeError(
                "adasum: Join does not work with keep=, or with a tuned_for that does not divide "
                "the ranks, since the clock of a rank that has left would stop. With "
                "attachment.steps(total, data=loader), no rank runs out of data."
            )
        if isinstance(bucket, tuple):
            return self._reduce_gradient(*bucket)
        plain = C.plain_parameters(bucket)
        earlier = self._accumulation.take_out(
            bucket, plain or bucket.parameters(), self._channel.backend, self._channel.splits_layers
        )
        if self._channel.splits_layers:
            return self._reduce_with_last(bucket, earlier)
        if self._channel.compression is None and plain:
            reduced = self._reduce_in_place(bucket, plain, earlier).get_future()
        else:
            start = partial(self._start, added=earlier.copies)
            reduced = buckets.reduce_bucket(bucket, self._channel.backend, start)
        return earlier.put_back_after(reduced)

    @_compat.disable_compiler
    def _reduce_gradient(
        self, gradient: torch.Tensor, parameter: torch.Tensor
    ) -> torch.futures.Future[torch.Tensor]:
        earlier = self._accumulation.take_out(
            (gradient, parameter), [parameter], self._channel.backend
        )
        start = partial(self._start, added=earlier.copies)
        future = buckets.reduce_gradient(gradient, parameter, start)
        earlier.put_back(gradient)  # on this stream, since DDP waits for no future
        return future

    def _reduce_in_place(
        self, bucket: dist.GradBucket, parameters: Tensors, earlier: Earlier
    ) -> dist.Work:
        """The usual case, kept short: it calls none of torch's ops, each of which drops the GIL."""
        layers, backend = [self._layers[each] for each in parameters], self._channel.backend
        device = parameters[0].device
        table, first = self._tables.get(device, (None, 0))
        if table is None or first + len(layers) > len(table):
            shape = len(self._layers), C.NORM_COLUMNS
            table, first = torch.zeros(shape, dtype=torch.float64, device=device), 0
        self._tables[device] = table, first + len(layers)
        numbers, scale = [each.number for each in layers], self._channel.ledger.clock.scale()
        work = backend.reduce_bucket(bucket, self._channel.mesh, numbers, table, first, scale)
        if _compat.in_backward():
            added = [self._layers[each] for each in earlier.copies]
            self._channel.ledger.record(Norms(layers, table, backend, first, added))
        return work

    def _start(
        self, parameters: Tensors, tensors: Tensors, added: Container[torch.Tensor]
    ) -> Reduction:
        return self._channel.start(
            [self._layers[each] for each in parameters],
            tensors,
            [self._layers[each] for each in parameters if each in added],
            awaited=False,
            # A rank that has left through Join reduces outside a backward pass, and takes no step.
            for_step=_compat.in_backward(),
        )

    def _reduce_with_last(
        self, bucket: dist.GradBucket, earlier: Earlier
    ) -> torch.futures.Future[torch.Tensor]:
        """DDP fills buckets by local sizes, so uneven shards give the columns unlike ones.

        DDP reads no bucket before the last one's hook has returned.
        """
        if bucket.buffer().is_sparse:
            raise TypeError("adasum: beside tensor parallelism, attach takes no sparse gradients")
        self._held.update(zip(bucket.parameters(), buckets.layers_of(bucket), strict=True))
        self._held_earlier.append((earlier, bucket.buffer()))
        if bucket.is_last():
            held, self._held = self._held, {}
            taken, self._held_earlier = self._held_earlier, []
            added = {parameter for each, _ in taken for parameter in each.copies}
            for parameters in self._alike_in_all_columns(held):
                # A column whose own shard was zero must count the earlier result all the same.
                flags = torch.tensor([each in added for each in parameters], dtype=torch.float64)
                layers = [self._layers[each] for each in parameters]
                tensors, for_step = [held[each] for each in parameters], _compat.in_backward()
                self._channel.start(
                    layers, tensors, layers, flags, awaited=False, for_step=for_step
                ).wait()
            for each, buffer in taken:
                each.put_back(buffer)
        return buckets.completed(bucket.buffer())

    def _alike_in_all_columns(self, reduced: Container[torch.Tensor]) -> Iterable[Tensors]:
        calls: dict[tuple[torch.dtype, int], Tensors] = {}
        offset = 0
        for parameter, layer in self._layers.items():
            if parameter in reduced:
                calls.setdefault((parameter.dtype, offset // _CALL_ELEMENTS), []).append(parameter)
                offset += layer.elements
        return calls.values()

"""Reducing gradients on a mesh, and reporting their norms."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum._attach.ledger import Ledger, Norms
from torch_adasum._attach.stretch import Layer
from torch_adasum._group.registry import backend_of
from torch_adasum._native import C
from torch_adasum._reduction.channel import Reduction, Tensors
from torch_adasum._reduction.compression import Compressed, is_narrower


@dataclass
class MeshChannel:
    group: dist.ProcessGroup
    current_mesh: Callable[[], C.Mesh]
    splits_layers: bool  # as tensor parallelism does
    compression: torch.dtype | None
    ledger: Ledger

    @property
    def backend(self) -> C.Backend:
        return backend_of(self.group)

    @property
    def mesh(self) -> C.Mesh:
        return self.current_mesh()

    def start(
        self,
        layers: Sequence[Layer],
        tensors: Tensors,
        added: Sequence[Layer],
        added_to_nonzero: torch.Tensor | None = None,
        *,
        awaited: bool,
        for_step: bool = True,
    ) -> Reduction:
        """The tensors have one dtype. With several shards, each has a row for every shard."""
        backend, compressed = self.backend, None
        if self.compression is not None and is_narrower(self.compression, tensors[0].dtype):
            compressed = Compressed(tensors, self.compression)
        norms = tensors[0].new_zeros(len(tensors), C.NORM_COLUMNS, dtype=torch.float64)
        numbers, scale = [each.number for each in layers], self.ledger.clock.scale()
        with compressed.narrowed(backend) if compressed else nullcontext(tensors) as wire:
            on_wire = 1.0 if compressed else scale  # which might leave float16's range
            work = backend.reduce_on_mesh(self.mesh, wire, numbers, norms, awaited, on_wire)
        if for_step:
            self.ledger.record(Norms(layers, norms, backend, 0, added, added_to_nonzero))

        def finish() -> None:
            if compressed:
                compressed.widen()
            if scale != on_wire:
                _compat.foreach_mul_(tensors, scale)
            if compressed and for_step:  # else nothing keeps the norms until the GPU gets here
                compressed.unscale_squares(norms[:, :3])

        return Reduction(work, finish)

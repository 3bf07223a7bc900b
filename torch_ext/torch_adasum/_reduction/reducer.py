"""Reduces gradients over a group. Every gradient passes through `Reducer.start`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum._collectives import ADASUM, ReduceOp
from torch_adasum._group.registry import backend_of
from torch_adasum._native import C
from torch_adasum._reduction.sparse import TouchedRows

Tensors = list[torch.Tensor]


class Norms(NamedTuple):
    """What one reduction has measured. The table stays on its device until someone reads it."""

    layers: Sequence[int]
    table: torch.Tensor  # a row for each layer, with the columns of NormColumn in C++
    # The layers whose result was added to an earlier one. For the others, it is the whole gradient.
    added: Sequence[int] = ()
    # For each of those, whether this rank's shard of the earlier one had anything but zeros.
    added_to_nonzero: torch.Tensor | None = None


@dataclass
class Reducer:
    """Starts the reductions of one model, and passes the norms that they measure to `record`.

    A layer is one parameter's gradient. It has a number, which is the same on all ranks.
    """

    group: dist.ProcessGroup | None
    op: ReduceOp = ADASUM
    compression: torch.dtype | None = None
    record: Callable[[Norms], None] | None = None
    # With a mesh (csrc/collectives/mesh.h), a result is shortened to the length of one input.
    mesh: Callable[[], C.Mesh] | None = None
    scale: Callable[[], float] = lambda: 1.0
    # Under tensor parallelism, this rank's data-parallel group, and how many there are.
    dp_group: int = 0
    dp_groups: int = 1
    tables: C.NormTables = field(default_factory=C.NormTables)

    @property
    def backend(self) -> C.Backend:
        return backend_of(self.group)

    def start(
        self,
        layers: Sequence[int],
        gradients: Tensors | dist.GradBucket,
        added: Sequence[int] = (),
        added_to_nonzero: torch.Tensor | None = None,
        *,
        awaited: bool = False,
    ) -> dist.Work:
        """In place. The gradients are dense, and have one dtype and one device."""
        work, table = self.backend.reduce_gradients(
            gradients,
            self.op,
            self.scale(),
            self.compression,
            self.tables if self.record or self.mesh else None,
            self.mesh() if self.mesh else None,
            layers,
            awaited,
        )
        if self.record is not None and table is not None:
            self.record(Norms(layers, table, added, added_to_nonzero))
        return work

    def reduce_sparse(
        self, layer: int, gradient: torch.Tensor, added: Sequence[int] = ()
    ) -> torch.Tensor:
        rows = TouchedRows(self.backend, gradient)
        self.start([layer], [rows.block], added).wait()
        return rows.to_sparse()


@functools.cache
def flat_mesh(rank: int, size: int, block: int = 1, rule: C.MeshRule = C.MeshRule.ADASUM) -> C.Mesh:
    """Of ranks that each have the whole model."""
    return C.Mesh(rank, [list(range(size))], 1, block, rule)


def check_compression(compression: object) -> None:
    if not any(compression is each for each in (None, torch.float16, torch.bfloat16)):
        raise ValueError(
            f"adasum: compression is {compression!r}, but must be None, torch.float16 or "
            "torch.bfloat16"
        )


def checked_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """None for the world, which can be pickled, and still means it after it has been made anew."""
    if group is not None:
        if _compat.c10d.is_not_member(group):
            raise ValueError("adasum: this rank is not a member of process_group")
        backend_of(group)  # raises now, not in the middle of the first step
    return None if group is dist.group.WORLD else group

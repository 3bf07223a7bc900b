"""Lets a sparse gradient be reduced as a dense block of the rows that any rank has touched."""

import torch
import torch.distributed as dist

from torch_adasum._collectives import reduce_now
from torch_adasum._native import C


class TouchedRows:
    """The other rows are zero on every rank, so leaving them out changes no dot product.

    Making one is a collective, and waits for the device, because the block's size depends on data.
    """

    def __init__(self, backend: C.Backend, gradient: torch.Tensor) -> None:
        gradient = gradient.coalesce()
        self._shape = gradient.shape
        own = tuple(gradient.indices())
        touched = torch.zeros(self._shape[: len(own)], dtype=torch.uint8, device=gradient.device)
        touched[own] = 1
        reduce_now(backend, touched, dist.ReduceOp.MAX)
        self._indices = touched.nonzero().T

        values = gradient.values()
        self.block = values.new_zeros(self._indices.shape[1], *values.shape[1:])
        # Both lists of indices are sorted, so this rank's rows keep their order in the block.
        touched[own] = 2
        self.block[touched[tuple(self._indices)] == 2] = values

    def to_sparse(self) -> torch.Tensor:
        return torch.sparse_coo_tensor(
            self._indices, self.block, self._shape, is_coalesced=True, check_invariants=False
        )

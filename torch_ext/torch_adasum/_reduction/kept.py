"""Replicas must keep the same earlier results out of a reduction, or they would drift apart."""

import zlib
from collections.abc import Iterable

import torch
import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum._collectives import ADASUM, reduce_now
from torch_adasum._native import C


def mark(replicas: C.Backend, count: int, device: torch.device) -> None:
    """A call that ordinary runs never make. It fails unless all ranks make it with one count."""
    replicas.grouped_all_reduce([torch.zeros(count, device=device)], ADASUM).wait()


class InOnePass:
    """For where ranks may rightly differ: some have left through Join, or hold other shards."""

    def __init__(self) -> None:
        self._checksum = 0

    def note(self, are_kept: Iterable[bool]) -> None:
        self._checksum = zlib.crc32(bytes(are_kept), self._checksum)

    def compare(self, backend: C.Backend, replicas: dist.ProcessGroup) -> None:
        """All ranks of the backend call this after each pass. It waits for no GPU."""
        own, self._checksum = self._checksum, 0
        bounds = torch.full(
            (dist.get_world_size(), 2), -torch.inf, dtype=torch.float64, device="cpu"
        )
        if _compat.in_backward():
            bounds[min(_compat.c10d.ranks_of(replicas))] = bounds.new_tensor([own, -own])
        reduce_now(backend, bounds, dist.ReduceOp.MAX)
        if (bounds.sum(1) > 0).any():
            raise RuntimeError(
                "adasum: only some ranks have discarded or edited a gradient since the last "
                "backward pass, so the replicas would drift apart. Do it on all ranks, or "
                "accumulate with no_sync()."
            )

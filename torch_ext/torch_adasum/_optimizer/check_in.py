"""The small call that opens each reduction: who takes part, and whether their replicas agree."""

from typing import NamedTuple

import torch
import torch.distributed as dist

from torch_adasum._collectives import reduce_now
from torch_adasum._reduction import agreement
from torch_adasum._reduction.checksum import checksums
from torch_adasum._reduction.reducer import Reducer, Tensors


class CheckIn(NamedTuple):
    contributors: list[int]
    totals: list[int]
    all_compared: bool


def add_up(reducer: Reducer, numbers: list[int]) -> list[int]:
    """Each number over the ranks. On the CPU, so that no GPU is waited for."""
    totals = torch.tensor(numbers, dtype=torch.int32, device="cpu")
    reduce_now(reducer.backend, totals, dist.ReduceOp.SUM)
    return totals.tolist()


def check_in(
    reducer: Reducer,
    contributes: bool,
    numbers: list[int],
    replica: Tensors,
    known: dict[torch.Tensor, int] | None,
) -> CheckIn:
    """Adds up `numbers`, and raises on all ranks if their replicas differ.

    `known` has the checksums that were taken already. It is None on a rank that is known to lag,
    whose replica is not compared.
    """
    rank, size = dist.get_rank(reducer.group), dist.get_world_size(reducer.group)
    slots = [0] * (2 * size)
    slots[rank] = contributes
    if known is not None:
        slots[size + rank] = agreement.fold(checksums(replica, known)) if size > 1 else 1
    with torch.profiler.record_function("adasum:census"):  # where a step waits for late ranks
        totals = add_up(reducer, slots + numbers)
    by_rank = totals[size : 2 * size]
    if len(sums := dict.fromkeys(filter(None, by_rank))) > 1:
        alike = [[each for each in range(size) if by_rank[each] == value] for value in sums]
        differing = agreement.differing(reducer, replica, takes_part=known is not None)
        raise RuntimeError(
            f"adasum: the replicas have drifted apart: ranks {' and '.join(map(str, alike))} have "
            f"different values in the optimizer's parameters {differing[:8]}"
            f"{' and more' if differing[8:] else ''}. Load the same checkpoint on all ranks, "
            "change parameters outside step() on all ranks alike, and give an optimizer that steps "
            "after the reduction the same settings and seed on all ranks."
        )
    contributors = [each for each in range(size) if totals[each]]
    return CheckIn(contributors, totals[2 * size :], all(by_rank))

"""Times several ways of doing one thing, in turns, so that drift hits them all alike."""

import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist


def median_seconds(
    calls: Mapping[str, Callable[[], object]],
    rounds: int,
    warmup: int,
    repeats: int = 1,
    prepare: Callable[[], object] = lambda: None,
    barrier: Callable[[], object] = dist.barrier,
) -> dict[str, float]:
    """A sample is `repeats` calls back to back, on the slowest rank; the result is for one call."""
    samples = torch.zeros(len(calls), warmup + rounds, dtype=torch.float64)
    order = list(enumerate(calls.values()))
    for turn in range(warmup + rounds):
        order.append(order.pop(0))
        for row, call in order:
            prepare()
            _settle()
            if dist.is_initialized():
                barrier()
            begin = time.perf_counter()
            for _ in range(repeats):
                call()
            _settle()
            samples[row, turn] = (time.perf_counter() - begin) / repeats
    if dist.is_initialized():
        dist.all_reduce(samples, dist.ReduceOp.MAX)
    return dict(zip(calls, samples[:, warmup:].quantile(0.5, dim=1).tolist(), strict=True))


def _settle() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()

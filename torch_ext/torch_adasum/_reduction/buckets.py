"""From what DDP hands a communication hook to layers, and back."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum._native import C
from torch_adasum._reduction.channel import Reduction, Tensors
from torch_adasum._reduction.sparse import TouchedRows

# Given parameters, and a layer for each.
Start = Callable[[Tensors, Tensors], Reduction]


def layers_of(bucket: dist.GradBucket) -> Tensors:
    buffer, parameters = bucket.buffer(), bucket.parameters()
    if parameters[0].is_complex() and not buffer.is_complex():
        # DDP keeps them as pairs of reals, of which gradients() would cover only the first half.
        return list(buffer.split([2 * each.numel() for each in parameters]))
    return bucket.gradients()


def completed(result: torch.Tensor) -> torch.futures.Future[torch.Tensor]:
    future: torch.futures.Future[torch.Tensor]
    future = torch.futures.Future(devices=None if result.is_cpu else [result.device])
    future.set_result(result)
    return future


@_compat.disable_compiler
def reduce_gradient(
    gradient: torch.Tensor, parameter: torch.Tensor, start: Start
) -> torch.futures.Future[torch.Tensor]:
    """With optimize_ddp="python_reducer", DDP has no buckets and waits for no future."""
    start([parameter], [gradient]).wait()
    return completed(gradient)


def reduce_bucket(
    bucket: dist.GradBucket, backend: C.Backend, start: Start
) -> torch.futures.Future[torch.Tensor]:
    buffer = bucket.buffer()
    if buffer.is_sparse:
        rows = TouchedRows(backend, buffer)
        reduction = start(bucket.parameters(), [rows.block])
        reduction.wait()
        result = rows.to_sparse()
        return reduction.work.get_future().then(lambda _: result)

    reduction = start(bucket.parameters(), layers_of(bucket))
    if bucket.is_last():
        C.wait_ahead_of_ddp(reduction.work)

    def whole_bucket(done: torch.futures.Future[list[torch.Tensor]]) -> torch.Tensor:
        done.value()  # raises if the reduction failed
        reduction.finish()
        return buffer

    return reduction.work.get_future().then(whole_bucket)

"""The ADASUM op and the grouped allreduce."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum._compat import coalescing
from torch_adasum._group.registry import backend_of, is_adasum
from torch_adasum._native import C

coalescing.keep_each_calls_op(is_adasum)

ReduceOp = dist.ReduceOp | dist.ReduceOp.RedOpType

# C++ knows this value as ReduceOp::UNUSED. No stock backend accepts it.
_UNUSED = dist.ReduceOp.RedOpType(9)


class _Adasum(dist.ReduceOp):
    """Torch's own ReduceOp trips an assertion when it is compared with this value."""

    def __init__(self) -> None:
        super().__init__(_UNUSED)

    def __eq__(self, other: object) -> bool:
        return bool(getattr(other, "op", None) == _UNUSED)

    def __hash__(self) -> int:
        return hash(_UNUSED)

    def __repr__(self) -> str:
        return "torch_adasum.ADASUM"

    def __reduce__(self) -> str:
        return "ADASUM"

    def __copy__(self) -> "_Adasum":
        return self

    def __deepcopy__(self, memo: Any) -> "_Adasum":
        return self


ADASUM: dist.ReduceOp = _Adasum()


def grouped_all_reduce(
    tensors: Iterable[torch.Tensor],
    op: ReduceOp = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> dist.Work | None:
    """Reduces a list of tensors in place, as one request. For ADASUM, each tensor is one layer.

    Shapes, strides and dtypes may be mixed, but all tensors must be on one device and must not
    overlap. Every rank must pass the same shapes, dtypes, op and factors.

    Args:
        op: ADASUM, or ReduceOp's SUM, AVG, MIN, MAX or PRODUCT.
        group: a group whose backend is "adasum"; the default group if None.
        prescale_factor: multiplies each input.
        postscale_factor: multiplies the result.

    Returns:
        One Work for the whole list if `async_op`, and otherwise None.
    """
    if torch.compiler.is_compiling():
        eager: Any = torch.compiler.disable(grouped_all_reduce)
        return eager(tensors, op, group, async_op, prescale_factor, postscale_factor)  # type: ignore[no-any-return]
    if _compat.c10d.is_not_member(group):
        _compat.c10d.warn_not_member("grouped_all_reduce")
        return None
    work = backend_of(group).grouped_all_reduce(
        tensors, op, prescale_factor, postscale_factor, None, not async_op
    )
    if async_op:
        return work
    work.wait()
    return None


def reduce_now(
    backend: C.Backend, tensor: torch.Tensor, op: ReduceOp, postscale: float = 1.0
) -> None:
    backend.grouped_all_reduce([tensor], op, postscale=postscale, awaited=True).wait()

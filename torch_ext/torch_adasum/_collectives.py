"""The ADASUM op and the grouped allreduce."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum._group.registry import backend_of
from torch_adasum._native import C

ReduceOp = dist.ReduceOp | dist.ReduceOp.RedOpType

# C++ knows this value as ReduceOp::UNUSED. No stock backend accepts it.
_UNUSED = dist.ReduceOp.RedOpType(9)


class _Adasum(dist.ReduceOp):
    """The op for Adasum, in `dist.all_reduce` and `grouped_all_reduce`.

    Each tensor is one layer. The result is the mean where the ranks' tensors are equal, the sum
    where they are orthogonal, and in between otherwise. It has the same bits on all ranks.

    Raises:
        TypeError: from the call, for a tensor that is sparse, or neither floating nor complex.

    Example:
        >>> tensor = torch.eye(dist.get_world_size())[dist.get_rank()]
        >>> dist.all_reduce(tensor, op=adasum.ADASUM)
        >>> assert tensor.eq(1).all()
    """

    def __init__(self) -> None:
        super().__init__(_UNUSED)

    # Torch's own trips an assertion when it is compared with this value.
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

    The result is `postscale_factor * op(prescale_factor * input, ...)`. Shapes, strides and dtypes
    may be mixed. Every rank must pass the same shapes, dtypes, op and factors.

    Args:
        tensors: dense tensors on one device, which do not overlap in memory.
        op: ADASUM, or any ReduceOp that `dist.all_reduce` takes for these dtypes.
        group: a group whose backend is "adasum". If None, the default group.
        async_op: returns at once, with a Work.
        prescale_factor: multiplies each input. For integers, both factors must be whole.
        postscale_factor: multiplies the result.

    Returns:
        One Work for the whole list if `async_op`, and otherwise None.

    Raises:
        TypeError: for a tensor that the op does not take. No tensor has changed then.
        ValueError: if tensors overlap or lie on several devices, or for a bad factor.
        torch.distributed.DistBackendError: if the ranks' calls differ, or a rank is lost.

    Example:
        >>> tensors = [torch.ones(2), torch.ones(3, 3, dtype=torch.float64)]
        >>> work = adasum.grouped_all_reduce(tensors, op=adasum.ADASUM, async_op=True)
        >>> work.wait()
    """
    if torch.compiler.is_compiling():
        eager: Any = torch.compiler.disable(grouped_all_reduce)
        return eager(tensors, op, group, async_op, prescale_factor, postscale_factor)  # type: ignore[no-any-return]
    if _compat.c10d.is_not_member(group):
        _compat.c10d.warn_not_member("grouped_all_reduce")
        return None
    work = backend_of(group).grouped_all_reduce(
        tensors, op, prescale_factor, postscale_factor, not async_op
    )
    if async_op:
        return work
    work.wait()
    return None


def reduce_now(
    backend: C.Backend, tensor: torch.Tensor, op: ReduceOp, postscale: float = 1.0
) -> None:
    backend.grouped_all_reduce([tensor], op, postscale=postscale, awaited=True).wait()

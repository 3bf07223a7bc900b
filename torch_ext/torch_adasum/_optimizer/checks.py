"""What DistributedOptimizer refuses, rather than train wrongly."""

import gc
from itertools import pairwise

import torch
import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum._collectives import ADASUM, ReduceOp
from torch_adasum._compat import ddps
from torch_adasum._group.rendezvous import Settings
from torch_adasum._reduction.reducer import Tensors


def checked_op(op: ReduceOp) -> ReduceOp:
    if issubclass(type(op), ReduceOp):  # torch has redefined isinstance for this class
        # ADASUM comes first and on the left, because only it can be compared with itself.
        for choice in (ADASUM, dist.ReduceOp.AVG, dist.ReduceOp.SUM):
            if choice == (op if choice is ADASUM else getattr(op, "op", op)):
                return choice
    raise ValueError(
        f"adasum: op is {op!r}, but must be torch_adasum.ADASUM, ReduceOp.AVG or ReduceOp.SUM"
    )


def check_parameters(parameters: Tensors) -> None:
    for index, each in enumerate(parameters):
        is_subclass = type(each).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_subclass or each.layout != torch.strided:
            raise TypeError(
                f"adasum: parameter {index} is a {type(each).__name__} with layout {each.layout}, "
                "but DistributedOptimizer needs a whole, dense copy of each on every rank"
            )
    devices = {each.device for each in parameters}
    others = [device for device in devices if device.type != "cpu"]
    if len(others) > 1 or any(device.type != "cuda" for device in others):
        raise ValueError(
            f"adasum: the parameters are on {' and '.join(sorted(map(str, devices)))}, but a rank "
            "can reduce only on the CPU and on one GPU"
        )
    for device in devices:
        _check_disjoint(parameters, device)


def _check_disjoint(parameters: Tensors, device: torch.device) -> None:
    # One's result would be taken for the other's own change. Strided views may interleave and
    # not overlap, so only their first byte is certain.
    spans = sorted(
        (each.data_ptr(), each.nbytes if each.is_contiguous() else 1, index)
        for index, each in enumerate(parameters)
        if each.device == device and each.numel()
    )
    for (start, length, first), (next_start, _, second) in pairwise(spans):
        if next_start < start + length:
            raise ValueError(
                f"adasum: parameters {first} and {second} share memory; to tie weights, use one "
                "Parameter in both places"
            )


def check_not_under_ddp(parameters: Tensors, group: dist.ProcessGroup | None) -> None:
    if _shares_ranks_with_ddp(parameters, group):
        gc.collect()  # the DDP may be garbage
        if _shares_ranks_with_ddp(parameters, group):
            raise ValueError(
                "adasum: these parameters are also in DistributedDataParallel, which gives all "
                "ranks the same gradient, so DistributedOptimizer would only take its mean. Use "
                "torch_adasum.attach(model, optimizer) with the plain optimizer, or "
                "attach(trainer), or else train without DDP."
            )


def _shares_ranks_with_ddp(parameters: Tensors, group: dist.ProcessGroup | None) -> bool:
    """DDP inside each node, with this optimizer across them, shares only this rank."""
    ranks_of, group = _compat.c10d.ranks_of, group or _compat.c10d.default_group()
    return any(
        len({*ranks_of(group)} & {*ranks_of(ddp.process_group)}) > 1
        for ddp in ddps.holding(parameters)
    )


def describe(tensors: Tensors, kind: str) -> Settings:
    settings: Settings = {f"number of {kind}s": len(tensors)}
    for index, each in enumerate(tensors):
        settings[f"shape of {kind} {index}"] = str(list(each.shape))
        settings[f"dtype of {kind} {index}"] = str(each.dtype)
        settings[f"device type of {kind} {index}"] = each.device.type
    return settings

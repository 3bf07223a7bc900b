"""Sums or averages gradients before a step."""

from numbers import Real
from typing import Any

import torch

from torch_adasum._collectives import reduce_now
from torch_adasum._optimizer.census import Census, take_census
from torch_adasum._optimizer.grouping import Grouping
from torch_adasum._reduction.channel import Channel, Tensors
from torch_adasum._reduction.sparse import TouchedRows


@torch.no_grad()
def reduce_gradients(
    channel: Channel,
    grouping: Grouping,
    parameters: Tensors,
    contributes: bool,
    loss: Any = None,
    *,
    lags: bool = False,
) -> tuple[Census, Any]:
    """Also returns the reduced loss. A rank `lags` if it has stopped stepping under Join.

    A missing gradient counts as zero, but stays missing if it is so on all ranks, since optimizers
    treat the two differently. The loss is reduced so that line searches agree on their way.
    """
    if not contributes:
        for parameter in parameters:
            parameter.grad = None
    has_loss = isinstance(loss, Real) or (isinstance(loss, torch.Tensor) and loss.numel() == 1)
    numbers = [has_loss, *(number for each in parameters for number in _kind(each.grad))]
    census = take_census(channel, contributes, numbers, None if lags else parameters, {})
    if not census.contributors:
        return census, loss
    losses, *kinds = census.totals
    postscale = channel.postscale(len(census.contributors))

    dense = []
    for parameter, dense_ranks, sparse_ranks, sparse_dims in zip(
        parameters, kinds[0::3], kinds[1::3], kinds[2::3], strict=True
    ):
        if dense_ranks:
            dense.append(parameter)
        elif sparse_ranks:
            _reduce_sparse(channel, parameter, sparse_dims // sparse_ranks, postscale)
    channel.pipeline(grouping.split(dense), _dense_gradients, postscale)

    if losses:
        total = torch.zeros((), dtype=torch.float64, device=parameters[0].device)
        if has_loss:
            total.fill_(loss.reshape(()) if isinstance(loss, torch.Tensor) else loss)
        reduce_now(channel.backend, total, channel.op, channel.postscale(losses))
        if has_loss:
            loss = total.to(loss).view_as(loss) if isinstance(loss, torch.Tensor) else total.item()
    return census, loss


def _kind(gradient: torch.Tensor | None) -> tuple[int, int, int]:
    """Whether it is dense, whether it is sparse, and in how many dimensions."""
    if gradient is None:
        return 0, 0, 0
    return (0, 1, gradient.sparse_dim()) if gradient.is_sparse else (1, 0, 0)


def _dense_gradients(group: Tensors) -> Tensors:
    gradients = []
    for each in group:
        each.grad = torch.zeros_like(each) if each.grad is None else each.grad.to_dense()
        gradients.append(each.grad)
    return gradients


def _reduce_sparse(channel: Channel, parameter: torch.Tensor, dims: int, postscale: float) -> None:
    if parameter.grad is None:
        parameter.grad = torch.sparse_coo_tensor(
            parameter.new_empty(dims, 0, dtype=torch.int64),
            parameter.new_empty(0, *parameter.shape[dims:]),
            parameter.shape,
            check_invariants=False,
        )
    rows = TouchedRows(channel.backend, parameter.grad)
    channel.start([parameter], [rows.block], postscale).wait()
    parameter.grad = rows.to_sparse()

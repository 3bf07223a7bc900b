"""The strategy for AVG and SUM: reduce the gradients, and then take the same step on all ranks."""

from numbers import Real
from typing import Any

import torch
from torch.distributed.algorithms.join import Join

from torch_adasum._any_optimizer import Closure
from torch_adasum._collectives import reduce_now
from torch_adasum._optimizer import loss_scale
from torch_adasum._optimizer.check_in import CheckIn, check_in
from torch_adasum._optimizer.strategy import Strategy
from torch_adasum._reduction.reducer import Tensors


class ReduceGradients(Strategy):
    steps_alone = False

    def step(self, owner: Any, closure: Closure | None) -> tuple[bool, Any]:
        parameters, optimizer = self.replicas.share_new_parameters(), self.replicas.optimizer
        check_ins: list[CheckIn] = []
        loss: Any

        def reduce(contributes: bool, loss: Any = None) -> Any:
            Join.notify_join_context(owner)
            found, loss = self._reduce(parameters, contributes, loss)
            check_ins.append(found)
            return loss

        if closure:
            loss = optimizer.step(lambda: reduce(True, closure()))
        else:
            reduce(loss_scale.unscale(owner, parameters))
            loss = optimizer.step() if check_ins[0].contributors else None
        return bool(check_ins) and check_ins[-1].all_compared, loss

    def shadow_step(self) -> bool:
        self._reduce(self.replicas.parameters(), contributes=False, lags=True)
        self.replicas.optimizer.zero_grad()
        return False

    def end_join(self, is_last: list[int]) -> bool:
        if not all(is_last):
            self.replicas.broadcast_parameters(self.replicas.parameters(), is_last.index(1))
            self.replicas.broadcast_state(self.replicas.optimizer, is_last.index(1))
        return not all(is_last)

    @torch.no_grad()
    def _reduce(
        self, parameters: Tensors, contributes: bool, loss: Any = None, lags: bool = False
    ) -> tuple[CheckIn, Any]:
        """Also reduces the loss, so that line searches agree on their way."""
        if not contributes:
            for parameter in parameters:
                parameter.grad = None
        has_loss = isinstance(loss, Real) or (isinstance(loss, torch.Tensor) and loss.numel() == 1)
        numbers = [has_loss, *(number for each in parameters for number in _kind(each.grad))]
        reducer = self.replicas.reducer
        found = check_in(reducer, contributes, numbers, parameters, None if lags else {})
        losses, *kinds = found.totals
        if found.contributors:
            self._reduce_gradients(parameters, kinds, len(found.contributors))
        if losses:
            total = torch.zeros((), dtype=torch.float64, device=parameters[0].device)
            if has_loss:
                total.fill_(loss.reshape(()) if isinstance(loss, torch.Tensor) else loss)
            scale = self.replicas.reducer_for([], losses).scale()
            reduce_now(reducer.backend, total, reducer.op, scale)
            if has_loss:
                loss = total.to(loss).view_as(loss) if torch.is_tensor(loss) else total.item()
        self.replicas.conclude(found.contributors)
        return found, loss

    def _reduce_gradients(self, parameters: Tensors, kinds: list[int], contributors: int) -> None:
        """A missing one counts as zero. If all ranks lack it, it stays so, and gets no step."""
        dense = []
        for each, dense_ranks, sparse_ranks, sparse_dims in zip(
            parameters, kinds[0::3], kinds[1::3], kinds[2::3], strict=True
        ):
            if dense_ranks:
                dense.append(each)
            elif sparse_ranks:
                own = _empty(each, sparse_dims // sparse_ranks) if each.grad is None else each.grad
                each.grad = self.replicas.reducer_for([each], contributors).reduce_sparse(0, own)
        self.replicas.reduce(dense, contributors, _dense_gradients)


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


def _empty(parameter: torch.Tensor, sparse_dims: int) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        parameter.new_empty(sparse_dims, 0, dtype=torch.int64),
        parameter.new_empty(0, *parameter.shape[sparse_dims:]),
        parameter.shape,
        check_invariants=False,
    )

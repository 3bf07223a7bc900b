"""DistributedOptimizer: data-parallel training without DistributedDataParallel."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.optim import Optimizer

from torch_adasum import _compat
from torch_adasum._collectives import ADASUM, ReduceOp
from torch_adasum._group.registry import backend_of
from torch_adasum._optimizer import checkpoint, loss_scale, replicas
from torch_adasum._optimizer.gradients import reduce_gradients
from torch_adasum._optimizer.grouping import Grouping
from torch_adasum._optimizer.local_steps import LocalSteps
from torch_adasum._reduction.channel import Channel, Tensors

Closure = Callable[[], Any]


def _wrapped(name: str) -> Any:
    """An attribute of the wrapped optimizer, which replaces its own whenever it loads a state."""
    return property(
        lambda self: getattr(self._optimizer, name),
        lambda self, value: setattr(self._optimizer, name, value),
    )


def _checked_op(op: ReduceOp) -> ReduceOp:
    if issubclass(type(op), ReduceOp):  # torch has redefined isinstance for this class
        # ADASUM comes first and on the left, because only it can be compared with itself.
        for choice in (ADASUM, dist.ReduceOp.AVG, dist.ReduceOp.SUM):
            if choice == (op if choice is ADASUM else getattr(op, "op", op)):
                return choice
    raise ValueError(
        f"adasum: op is {op!r}, but must be torch_adasum.ADASUM, ReduceOp.AVG or ReduceOp.SUM"
    )


class DistributedOptimizer(Optimizer, Joinable):
    """Wraps an optimizer so that all ranks train one model. Do not wrap that model in DDP too.

    Every rank must make it, with the same arguments. All then start from rank 0's parameters.

    Args:
        op: with ADASUM, each rank takes its own step and the changes to the parameters are
            combined, each parameter as one layer. With ReduceOp.AVG or SUM, gradients are reduced
            before the step, or changes if `sync_every` is above 1.
        process_group: a group whose backend is "adasum"; the default group if None.
        groups: how many grouped allreduces to use, or lists of parameters that travel together.
            Parameters that are not listed are grouped by size.
        compression: torch.float16 or torch.bfloat16, to send 16 bits for each element.
        sync_every: the number of steps between reductions.
        insight: makes `insight()` available. It needs ADASUM.
    """

    param_groups = _wrapped("param_groups")
    state = _wrapped("state")
    defaults = _wrapped("defaults")

    def __init__(
        self,
        optimizer: Optimizer,
        op: ReduceOp = ADASUM,
        process_group: dist.ProcessGroup | None = None,
        groups: int | Iterable[Iterable[torch.Tensor]] | None = None,
        compression: torch.dtype | None = None,
        sync_every: int = 1,
        *,
        insight: bool = False,
    ) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, DistributedOptimizer):
            raise TypeError(
                f"adasum: optimizer must be a plain torch optimizer, not {type(optimizer).__name__}"
            )
        if type(sync_every) is not int or sync_every < 1:
            raise ValueError(
                f"adasum: sync_every is {sync_every!r}, but must be a whole number from 1 up"
            )
        op = _checked_op(op)
        if insight and op is not ADASUM:
            raise ValueError(f"adasum: insight=True needs op=torch_adasum.ADASUM, not {op}")

        self._optimizer = optimizer
        self._channel = Channel(process_group, op, compression, insight)
        backend_of(process_group)
        self._grouping = Grouping(groups, self._parameters())
        self._sync_every = sync_every
        self._takes_local_steps = op is ADASUM or sync_every > 1
        self._steps = LocalSteps(self._channel, self._grouping)
        self._shared: set[torch.Tensor] = set()
        self.__setstate__({})
        Joinable.__init__(self)

        self._share_new_parameters()
        if not self._takes_local_steps and self._channel.count([len(self.state)]) != [0]:
            # Equal gradients keep the ranks together only if their states are equal too.
            replicas.broadcast_state(optimizer, 0, process_group)

    def __getstate__(self) -> dict[str, Any]:
        # Like any optimizer, it leaves behind its hooks and a scheduler's patch of step().
        return {
            name: value
            for name, value in vars(self).items()
            if name != "step" and not name.endswith("_hooks")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Optimizer.__init__ would start from no parameter groups. This sets up only the hooks.
        vars(self).update(state)
        super().__setstate__({})

    def __repr__(self) -> str:
        return f"DistributedOptimizer({self._optimizer!r}, op={self._channel.op})"

    @_compat.disable_compiler
    def step(self, closure: Closure | None = None) -> Any:
        """Takes a step, and reduces if it is time to. Every rank must call it equally often."""
        try:
            parameters = self._share_new_parameters()
            if self._takes_local_steps:
                return self._step_then_reduce(parameters, closure)
            return self._reduce_then_step(parameters, closure)
        except BaseException:
            # A GradScaler would leave its scale behind, and multiply the next one by it.
            loss_scale.discard(self)
            raise

    def synchronize(self) -> None:
        """Reduces the steps that `sync_every` has left pending. All ranks must call it."""
        if self._steps.count:
            self._steps.combine(self._parameters())

    def insight(self) -> dict[torch.Tensor, float]:
        """For each parameter, where its latest result fell: 0 is the mean and 1 is the sum."""
        return self._channel.read_insight()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """All ranks must call it. The new parameters start from rank 0's values."""
        self._optimizer.add_param_group(param_group)
        self._share_new_parameters()

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. It does not communicate, so any rank may call it alone."""
        own = checkpoint.save(self._steps, self._parameters())
        return {**self._optimizer.state_dict(), checkpoint.KEY: own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state of any rank, or of a plain optimizer. It does not communicate."""
        plain = dict(state_dict)
        own = plain.pop(checkpoint.KEY, None)
        if own is not None:
            checkpoint.check(own, self._parameters(), self._takes_local_steps)
        self._optimizer.load_state_dict(plain)
        self._steps.forget()
        if own is not None:
            checkpoint.load(own, self._steps, self._parameters())

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return _Joined(self)

    @property
    def join_device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def join_process_group(self) -> Any:
        return self._channel.group or dist.group.WORLD

    def _parameters(self) -> Tensors:
        return list(dict.fromkeys(each for group in self.param_groups for each in group["params"]))

    def _share_new_parameters(self) -> Tensors:
        """Returns all parameters. Some may have been added through the wrapped optimizer."""
        parameters = self._parameters()
        if new := [each for each in parameters if each not in self._shared]:
            replicas.check_parameters(parameters)
            replicas.check_ranks_agree(self._settings(parameters), self._channel.group)
            replicas.broadcast_parameters(new, 0, self._channel.group)
            self._shared = set(parameters)
        return parameters

    def _settings(self, parameters: Tensors) -> dict[str, Any]:
        settings = {
            "op": str(self._channel.op),
            "compression": str(self._channel.compression),
            "sync_every": self._sync_every,
            "insight": self._channel.insight is not None,
            "number of groups": self._grouping.count,
            "number of parameters": len(parameters),
        }
        for index, each in enumerate(parameters):
            settings[f"shape of parameter {index}"] = str(list(each.shape))
            settings[f"dtype of parameter {index}"] = str(each.dtype)
            settings[f"device type of parameter {index}"] = each.device.type
            settings[f"place in groups for parameter {index}"] = self._grouping.list_of.get(each)
        return settings

    def _step_then_reduce(self, parameters: Tensors, closure: Closure | None) -> Any:
        def remember() -> None:
            self._steps.remember([p for p in parameters if p.requires_grad or p.grad is not None])

        def evaluate() -> Any:
            loss = closure and closure()
            remember()  # the closure may have unfrozen something
            return loss

        Join.notify_join_context(self)
        arguments = [evaluate] if closure else []
        loss = None
        if loss_scale.unscales_in_step(self._optimizer) and self._channel.op is ADASUM:
            remember()
            with loss_scale.passed_on(self, self._optimizer):
                loss = self._optimizer.step(*arguments)
        elif loss_scale.unscale(self, parameters):
            remember()
            loss = self._optimizer.step(*arguments)
        self._count_step()
        return loss

    def _count_step(self) -> None:
        self._steps.count += 1
        if self._steps.count >= self._sync_every:
            self.synchronize()

    def _reduce_then_step(self, parameters: Tensors, closure: Closure | None) -> Any:
        def reduce(contributes: bool, loss: Any = None) -> tuple[bool, Any]:
            Join.notify_join_context(self)
            return reduce_gradients(self._channel, self._grouping, parameters, contributes, loss)

        if closure:
            return self._optimizer.step(lambda: reduce(True, closure())[1])
        has_gradients, _ = reduce(loss_scale.unscale(self, parameters))
        return self._optimizer.step() if has_gradients else None


setattr(DistributedOptimizer, _compat.HANDLES_LOSS_SCALE, True)
for _name in _compat.STATE_DICT_HOOKS:
    setattr(DistributedOptimizer, _name, _wrapped(_name))


class _Joined(JoinHook):
    """What a rank does under Join once it has run out of batches."""

    def __init__(self, owner: DistributedOptimizer) -> None:
        self._owner = owner

    def main_hook(self) -> None:
        owner = self._owner
        if owner._takes_local_steps:
            owner._count_step()
        else:
            reduce_gradients(owner._channel, owner._grouping, owner._parameters(), False)
            owner.zero_grad()

    def post_hook(self, is_last_joiner: bool) -> None:
        owner, group = self._owner, self._owner._channel.group
        if owner._takes_local_steps:
            owner.synchronize()
            return
        ranks = range(dist.get_world_size(group))
        last = owner._channel.count([is_last_joiner and r == dist.get_rank(group) for r in ranks])
        if not all(last):
            replicas.broadcast_parameters(owner._parameters(), last.index(1), group)
            replicas.broadcast_state(owner._optimizer, last.index(1), group)

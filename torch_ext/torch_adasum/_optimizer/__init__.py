"""DistributedOptimizer: data-parallel training without DistributedDataParallel."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from torch_adasum import _compat
from torch_adasum._closures import Closure
from torch_adasum._collectives import ADASUM, ReduceOp
from torch_adasum._group.registry import backend_of
from torch_adasum._optimizer import buffers as buffer_copies
from torch_adasum._optimizer import dcp, loss_scale, outer, replicas
from torch_adasum._optimizer.census import Census
from torch_adasum._optimizer.checkpoint import Checkpoint
from torch_adasum._optimizer.dcp import one_model
from torch_adasum._optimizer.dcp.by_rank import unpacked
from torch_adasum._optimizer.gradients import reduce_gradients
from torch_adasum._optimizer.grouping import Grouping
from torch_adasum._optimizer.join import Joined, Rates
from torch_adasum._optimizer.local_steps import LocalSteps
from torch_adasum._optimizer.stored_fields import KEY, own_part, without_own
from torch_adasum._options import whole_number
from torch_adasum._reduction.channel import Channel, Tensors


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


def _check_plain(optimizer: object, name: str) -> None:
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, DistributedOptimizer):
        raise TypeError(
            f"adasum: {name} must be a plain torch optimizer, not {type(optimizer).__name__}"
        )


def _checkpoint_of(optimizer: Optimizer) -> Checkpoint | None:
    # Accelerate and Lightning wrap an optimizer once more.
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer._checkpoint() if isinstance(optimizer, DistributedOptimizer) else None


class DistributedOptimizer(Optimizer, Joinable):
    """Wraps an optimizer so that all ranks train one model. The model must not be in DDP too.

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
        normalize: shortens each combined change to the length of one rank's. It needs ADASUM.
        outer_optimizer: a second optimizer of the same parameters. It steps after each reduction,
            with the combined change, negated, for its gradient.
        buffers: a module, or a list of tensors. Each reduction copies one rank's to the others.

    Raises:
        ValueError: if the ranks' arguments or parameters differ, or if the parameters are in a
            DistributedDataParallel across the same ranks. `step()` raises for a DDP made later.
    """

    param_groups = _wrapped("param_groups")
    state = _wrapped("state")
    defaults = _wrapped("defaults")
    train = _wrapped("train")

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
        normalize: bool = False,
        outer_optimizer: Optimizer | None = None,
        buffers: nn.Module | Iterable[torch.Tensor] | None = None,
    ) -> None:
        _check_plain(optimizer, "optimizer")
        if outer_optimizer is not None:
            _check_plain(outer_optimizer, "outer_optimizer")
            outer.check(outer_optimizer, optimizer)
        sync_every = whole_number("sync_every", sync_every)
        op = _checked_op(op)

        self._optimizer = optimizer
        self._outer = outer_optimizer
        self._buffers = buffer_copies.checked(buffers)
        self._channel = Channel(process_group, op, compression, insight, normalize)
        backend_of(process_group)
        self._grouping = Grouping(groups, self._parameters())
        self._sync_every = sync_every
        self._takes_local_steps = op is ADASUM or sync_every > 1 or outer_optimizer is not None
        self._steps = LocalSteps(self._channel, self._grouping)
        self._shared: set[torch.Tensor] = set()
        self.__setstate__({})
        Joinable.__init__(self)

        self._share_new_parameters()
        buffer_copies.copy_from(0, self._buffers, self._channel)
        # Equal gradients keep the ranks together only if their states are equal too.
        alike = outer_optimizer if self._takes_local_steps else optimizer
        if alike is not None and self._channel.count([len(alike.state)]) != [0]:
            replicas.broadcast_state(alike, 0, process_group)

    def __getstate__(self) -> dict[str, Any]:
        # Like any optimizer, it leaves behind its hooks and a scheduler's patch of step().
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("step", "_rates", *loss_scale.ATTRIBUTES)
            and not name.endswith("_hooks")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Optimizer.__init__ would start from no parameter groups. This sets up only the hooks.
        vars(self).update({"_outer": None, "_buffers": []} | vars(self) | state)
        super().__setstate__({})
        self._reduction_hooks: OrderedDict[int, Callable[[Any], object]] = OrderedDict()
        self._vote_hooks: list[Callable[[], None]] = []  # Elastic's, which may fail a reduction
        self._rates = Rates()
        if self._takes_local_steps:
            one_model.stepping_alone.add(self)
        if self._outer is not None:
            self._outer.register_load_state_dict_pre_hook(outer.keep_loaded_state)
        dcp.install(_checkpoint_of)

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
            self._steps.combine(self._parameters(), self._outer, self._conclude)
            self._run_reduction_hooks()

    def register_reduction_hook(self, hook: Callable[[Any], object]) -> RemovableHandle:
        """Calls `hook(optimizer)` after each reduction, when the replicas are equal."""
        if not callable(hook):
            raise TypeError(f"adasum: the hook must be a function, not {type(hook).__name__}")
        handle = RemovableHandle(self._reduction_hooks)
        self._reduction_hooks[handle.id] = hook
        return handle

    @property
    def eval(self) -> Callable[[], Any]:
        """The wrapped optimizer's, if it has one."""
        wrapped = self._optimizer.eval  # type: ignore[attr-defined]

        def evaluate() -> Any:
            # It moves parameters by the rank's own state, and train() undoes that only up to
            # rounding. So the rest counts as a local change.
            if self._takes_local_steps:
                self._steps.remember([each for each in self._parameters() if each.requires_grad])
            return wrapped()

        return evaluate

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
        return {**self._optimizer.state_dict(), KEY: self._checkpoint().save()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state of any rank, or of a plain optimizer. It does not communicate."""
        whole = unpacked(state_dict, self._takes_local_steps)
        with self._checkpoint().loading(own_part(whole)):
            self._optimizer.load_state_dict(without_own(whole))

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return Joined(self)

    @property
    def join_device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def join_process_group(self) -> Any:
        return self._channel.group or dist.group.WORLD

    def _parameters(self) -> Tensors:
        return outer.parameters_of(self._optimizer)

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._optimizer, self._outer, self._steps, self._takes_local_steps)

    def _share_new_parameters(self) -> Tensors:
        """Returns all parameters. Some may have been added through the wrapped optimizer."""
        parameters = self._parameters()
        # Each time, since a trainer wraps the model after the optimizer is made.
        replicas.check_not_under_ddp(parameters, self._channel.group)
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
            "normalize": self._channel.normalize,
            "outer_optimizer": type(self._outer).__name__ if self._outer else None,
            "number of groups": self._grouping.count,
            **replicas.describe(parameters, "parameter"),
            **replicas.describe(buffer_copies.tensors_of(self._buffers), "buffer"),
        }
        for index, each in enumerate(parameters):
            settings[f"place in groups for parameter {index}"] = self._grouping.list_of.get(each)
        return settings

    def _step_then_reduce(self, parameters: Tensors, closure: Closure | None) -> Any:
        def remember() -> None:
            self._steps.remember([p for p in parameters if p.requires_grad or p.grad is not None])
            self._steps.stepped = bool(self._steps.agreed)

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
        self._steps.watch_for_edits()
        return loss

    def _count_step(self) -> None:
        self._steps.count += 1
        if self._steps.count >= self._sync_every:
            self.synchronize()

    def _reduce_then_step(self, parameters: Tensors, closure: Closure | None) -> Any:
        censuses: list[Census] = []
        loss: Any

        def reduce(contributes: bool, loss: Any = None) -> Any:
            Join.notify_join_context(self)
            census, loss = reduce_gradients(
                self._channel, self._grouping, parameters, contributes, loss
            )
            self._conclude(census)
            censuses.append(census)
            return loss

        if closure:
            loss = self._optimizer.step(lambda: reduce(True, closure()))
        else:
            reduce(loss_scale.unscale(self, parameters))
            loss = self._optimizer.step() if censuses[0].contributors else None
        if censuses and censuses[-1].all_compared:
            self._run_reduction_hooks()
        return loss

    def _conclude(self, census: Census) -> None:
        source = min(census.contributors, default=0)
        buffer_copies.copy_from(source, self._buffers, self._channel, self._vote)

    def _vote(self) -> None:
        """Raises unless the reduction has succeeded. A GPU's stream runs on after a failure."""
        if any(each.is_cuda for each in self._shared):
            self._channel.backend.confirm_calls()
        for vote in self._vote_hooks:
            vote()

    def _run_reduction_hooks(self) -> None:
        for hook in list(self._reduction_hooks.values()):
            hook(self)


setattr(
    DistributedOptimizer, _compat.optim.HANDLES_LOSS_SCALE, _compat.optim.TrueExceptToLightning()
)
for _name in _compat.optim.STATE_DICT_HOOKS:
    setattr(DistributedOptimizer, _name, _wrapped(_name))

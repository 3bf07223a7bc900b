"""The public class, which checks its arguments and leaves the steps to a Strategy."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from torch_adasum import _compat
from torch_adasum._any_optimizer import Closure, parameters_of
from torch_adasum._collectives import ADASUM, ReduceOp
from torch_adasum._group.registry import backend_of
from torch_adasum._optimizer import buffers as buffer_copies
from torch_adasum._optimizer import checks, loss_scale, outer, pickling
from torch_adasum._optimizer.check_in import add_up
from torch_adasum._optimizer.checkpoint import Checkpoint
from torch_adasum._optimizer.dcp import one_model
from torch_adasum._optimizer.dcp.by_rank import unpacked
from torch_adasum._optimizer.dcp.install import install
from torch_adasum._optimizer.join import Joined
from torch_adasum._optimizer.replicas import Replicas
from torch_adasum._optimizer.stored_fields import KEY, own_part, without_own
from torch_adasum._options import true_or_false, whole_number
from torch_adasum._reduction import grouping
from torch_adasum._reduction import insight as insights
from torch_adasum._reduction.reducer import check_compression, checked_group


def _wrapped(name: str) -> Any:
    """An attribute of the wrapped optimizer, which replaces its own whenever it loads a state."""
    return property(
        lambda self: getattr(self._replicas.optimizer, name),
        lambda self, value: setattr(self._replicas.optimizer, name, value),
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
    return Checkpoint(optimizer._strategy) if isinstance(optimizer, DistributedOptimizer) else None


class DistributedOptimizer(Optimizer, Joinable):
    """Wraps an optimizer so that all ranks train one model, without DistributedDataParallel.

    Every rank makes it, with the same arguments, and all then start from rank 0's parameters. Its
    `step()` works in one of three ways:

    - With ADASUM, each rank takes its own step, and the changes of the parameters are combined.
    - With ReduceOp.AVG or SUM, the gradients are reduced, and all ranks take the same step.
    - With `sync_every` above 1, each rank takes that many steps, and the changes are reduced.

    The wrapped optimizer's `param_groups` and `state` are this one's, so schedulers and GradScaler
    work as usual.

    Args:
        optimizer: any optimizer of dense parameters, which lie on the CPU or on one GPU.
        op: ADASUM, ReduceOp.AVG or ReduceOp.SUM.
        process_group: a group whose backend is "adasum". If None, the default group.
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
        TypeError: if an optimizer is not a plain one, or a parameter is sharded or sparse.
        ValueError: for a bad setting, if the ranks' arguments or parameters differ, or if the
            parameters are in a DistributedDataParallel across the same ranks.

    Example:
        >>> plain = torch.optim.AdamW(model.parameters(), lr=1e-3)
        >>> optimizer = adasum.DistributedOptimizer(plain, buffers=model)
        >>> for batch in loader:
        ...     optimizer.zero_grad()
        ...     model(batch).backward()
        ...     optimizer.step()
    """

    __module__ = "torch_adasum._optimizer"  # as pickles name it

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
        op = checks.checked_op(op)
        check_compression(compression)
        for name, value in ("insight", insight), ("normalize", normalize):
            if true_or_false(name, value) and op is not ADASUM:
                raise ValueError(f"adasum: {name}=True needs op=torch_adasum.ADASUM, not {op}")
        fields: dict[str, Any] = {
            "optimizer": optimizer,
            "outer": outer_optimizer,
            "op": op,
            "compression": compression,
            "normalize": normalize,
            "insight": {} if insight else None,
            "sync_every": whole_number("sync_every", sync_every),
            "buffers": buffer_copies.checked(buffers),
            "group": checked_group(process_group),
            "groups": grouping.parse(groups, parameters_of(optimizer)),
        }
        backend_of(process_group)
        self._set_up(fields)
        Joinable.__init__(self)

        self._replicas.share_new_parameters()
        self._replicas.conclude(contributors=[0])
        # Equal gradients keep the ranks together only if their states are equal too.
        alike = outer_optimizer if self._strategy.steps_alone else optimizer
        if alike is not None and add_up(self._replicas.reducer, [len(alike.state)]) != [0]:
            self._replicas.broadcast_state(alike, 0)

    def _set_up(self, fields: dict[str, Any]) -> None:
        self._strategy = pickling.strategy_from(fields)
        # Optimizer.__init__ would start from no parameter groups. This sets up only the hooks.
        super().__setstate__({})
        self._reduction_hooks: OrderedDict[int, Callable[[Any], object]] = OrderedDict()
        self._rates_have_parted = False
        if self._strategy.steps_alone:
            one_model.stepping_alone.add(self)
        if self._replicas.outer is not None:
            self._replicas.outer.register_load_state_dict_pre_hook(outer.keep_loaded_state)
        _compat.patches.check("loss_scale")
        install(_checkpoint_of)

    @property
    def _replicas(self) -> Replicas:
        return self._strategy.replicas

    def __getstate__(self) -> dict[str, Any]:
        # Like any optimizer, it leaves behind its hooks and a scheduler's patch of step().
        left = "step", "_strategy", *loss_scale.ATTRIBUTES
        others = {k: v for k, v in vars(self).items() if k not in left and not k.endswith("_hooks")}
        return others | {KEY: pickling.fields_of(self._strategy)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = pickling.take_fields(state := dict(state))
        vars(self).update(state)
        self._set_up(fields)

    def __repr__(self) -> str:
        return f"DistributedOptimizer({self._replicas.optimizer!r}, op={self._replicas.reducer.op})"

    @_compat.disable_compiler
    def step(self, closure: Closure | None = None) -> Any:
        """Takes a step, and reduces if it is time to. Every rank must call it equally often.

        Returns:
            What the wrapped optimizer's does. Where gradients are reduced, so is a closure's loss.

        Raises:
            RuntimeError: if the replicas have drifted apart, or a rank is lost. The parameters
                then keep the values that the ranks last agreed on.
        """
        try:
            has_reduced, loss = self._strategy.step(self, closure)
            self._run_hooks_if(has_reduced)
        except BaseException:
            # A GradScaler would leave its scale behind, and multiply the next one by it.
            loss_scale.discard(self)
            raise
        return loss

    def synchronize(self) -> None:
        """Reduces the steps that `sync_every` has left pending. All ranks must call it."""
        self._run_hooks_if(self._strategy.synchronize())

    def register_reduction_hook(self, hook: Callable[[Any], object]) -> RemovableHandle:
        """Calls `hook(optimizer)` after each reduction, when the replicas are equal.

        Returns:
            A handle whose `remove()` ends that.
        """
        if not callable(hook):
            raise TypeError(f"adasum: the hook must be a function, not {type(hook).__name__}")
        handle = RemovableHandle(self._reduction_hooks)
        self._reduction_hooks[handle.id] = hook
        return handle

    def _run_hooks_if(self, has_reduced: bool) -> None:
        for hook in list(self._reduction_hooks.values()) if has_reduced else []:
            hook(self)

    @property
    def eval(self) -> Callable[[], Any]:
        """The wrapped optimizer's, if it has one."""
        wrapped = self._replicas.optimizer.eval  # type: ignore[attr-defined]

        def evaluate() -> Any:
            # It moves parameters by the rank's own state, and train() undoes that only up to
            # rounding. So the rest counts as a local change.
            if self._strategy.steps_alone:
                trained = [each for each in self._replicas.parameters() if each.requires_grad]
                self._strategy.pending.remember(trained)
            return wrapped()

        return evaluate

    def insight(self) -> dict[torch.Tensor, float]:
        """For each parameter, where its latest result fell: 0 is the mean and 1 is the sum.

        Raises:
            RuntimeError: unless the optimizer was made with insight=True.
        """
        return insights.read(self._replicas.latest, self._replicas.reducer)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The wrapped optimizer's."""
        self._replicas.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """All ranks must call it. The new parameters start from rank 0's values."""
        self._replicas.optimizer.add_param_group(param_group)
        self._replicas.share_new_parameters()

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. It does not communicate, so any rank may call it alone."""
        return {**self._replicas.optimizer.state_dict(), KEY: Checkpoint(self._strategy).save()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state of any rank, or of a plain optimizer. It does not communicate.

        A state with pending local steps also writes its rank's weights into the parameters.

        Raises:
            ValueError: if the state does not fit this optimizer. Nothing has changed then.
        """
        whole = unpacked(state_dict, self._strategy.steps_alone)
        with Checkpoint(self._strategy).loading(own_part(whole)):
            self._replicas.optimizer.load_state_dict(without_own(whole))

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """For torch's `Join`, under which the ranks may have unequal numbers of batches."""
        return Joined(self)

    @property
    def join_device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def join_process_group(self) -> Any:
        return self._replicas.reducer.group or dist.group.WORLD


setattr(
    DistributedOptimizer, _compat.optim.HANDLES_LOSS_SCALE, _compat.optim.TrueExceptToLightning()
)
for _name in _compat.optim.STATE_DICT_HOOKS:
    setattr(DistributedOptimizer, _name, _wrapped(_name))

"""Has FSDP2 add a rank's gradients up before it reduces them, where it would reduce each alone.

A mean is the same either way, but Adasum is not.
"""

import weakref
from typing import Any

import torch

from torch_adasum._compat import fsdp, patches


def defer_reductions(group: Any, modules: list[Any]) -> None:
    """`modules` are the parameter group's own and the root, one of which ends a backward pass."""
    patches.check("fsdp_deferral")
    deferral = _Deferral(group)
    vars(group).update(
        post_backward=deferral.post_backward, _record_post_forward=deferral.post_forward
    )
    for state in (each._get_fsdp_state() for each in modules if hasattr(each, "_get_fsdp_state")):
        vars(state)["_root_post_backward_final_callback"] = _EndOfBackward(state)


class _Deferral:
    """Holds one parameter group's reduction back, as set_requires_gradient_sync(False) does."""

    def __init__(self, group: Any) -> None:
        self._group = weakref.ref(group)
        self._uses = 0  # forward passes whose backward pass may still come
        self._ran_in_checkpoint = False
        self._has_held_back = False
        self._is_waiting = False  # for a further use in this backward pass

    def post_forward(self) -> None:
        # A reentrant checkpoint runs inside an autograd Function, which turns both modes off.
        in_checkpoint = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        self._ran_in_checkpoint |= in_checkpoint
        self._uses += in_checkpoint or torch.is_grad_enabled()
        group: Any = self._group()
        type(group)._record_post_forward(group)

    @torch._disable_dynamo
    def post_backward(self, *unused: Any) -> None:
        group: Any = self._group()
        self._uses = max(self._uses - 1, 0)
        # Otherwise autograd itself gives a gradient only after the last use.
        self._is_waiting = self._uses > 0 and (
            self._has_held_back or self._ran_in_checkpoint or _has_checkpoint(group)
        )
        wanted = group.reduce_grads
        if not group.all_reduce_grads and fsdp.process_groups(group)[2] is not None:
            group.reduce_grads = False
        group.reduce_grads &= not self._is_waiting
        self._has_held_back = not group.reduce_grads
        try:
            type(group).post_backward(group, *unused)
        finally:
            group.reduce_grads = wanted

    def end_backward(self) -> None:
        if self._is_waiting:  # for a use that never came; in this state, FSDP2 reduces it now
            group: Any = self._group()
            group._training_state = type(group._training_state).IDLE
        self._uses, self._ran_in_checkpoint, self._is_waiting = 0, False, False


def _has_checkpoint(group: Any) -> bool:
    """Whether a nested backward pass has made a gradient. The outer one would wait for all uses."""
    whole = (getattr(each, "_unsharded_param", None) for each in group.fsdp_params)
    return any(
        not torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(each).node)
        for each in whole
        if each is not None and each.grad is not None
    )


class _EndOfBackward:
    def __init__(self, state: Any) -> None:
        self._state = weakref.ref(state)

    @torch._disable_dynamo
    def __call__(self) -> None:
        state: Any = self._state()
        modules = [each._modules[0] for each in state._state_ctx.all_states]
        hooks = [g.post_backward for m in modules for g in fsdp.parameter_groups(m)]
        for hook in hooks:
            if isinstance(hook.__self__, _Deferral):
                hook.__self__.end_backward()
        type(state)._root_post_backward_final_callback(state)

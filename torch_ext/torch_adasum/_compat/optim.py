"""Optimizers and GradScaler."""

import sys
from typing import Any

from torch.optim import Optimizer

from torch_adasum._compat import patches

# An optimizer with this attribute takes over unscaling and skipping from a GradScaler.
HANDLES_LOSS_SCALE = "_step_supports_amp_scaling"
STATE_DICT_HOOKS = [
    f"_optimizer_{method}_{when}_hooks"
    for method in ("state_dict", "load_state_dict")
    for when in ("pre", "post")
]


def handles_loss_scale(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, HANDLES_LOSS_SCALE, False))


class TrueExceptToLightning:
    """For HANDLES_LOSS_SCALE. Lightning takes it to mean that gradients cannot be unscaled early,
    and refuses to clip them."""

    def __get__(self, *_: object) -> bool:
        return sys._getframe(1).f_code.co_name != "_optimizer_handles_unscaling"


def runs_step_hooks(optimizer: Optimizer) -> bool:
    """Optimizer.__init__ sees to that."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks") and hasattr(
        type(optimizer).step, "hooked"
    )


def make_step_hooks_innermost(optimizer: Any, pre: Any, post: Any) -> None:
    patches.check("optimizer_step")
    optimizer._optimizer_step_pre_hooks.move_to_end(pre.id)
    optimizer._optimizer_step_post_hooks.move_to_end(post.id, last=False)


def first_in_chain(scheduler: Any) -> Any:
    """A ChainedScheduler keeps no count of its own."""
    return scheduler._schedulers[0]

"""Every private name of torch that the package uses, as compat.h has them for C++."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

__all__ = ["tree_map_only"]

foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_div_ = torch._foreach_div_
# Unlike torch.compiler.disable, it does not import the compiler.
disable_compiler = torch._disable_dynamo

BackendOptions = torch._C._distributed_c10d.Backend.Options
default_group = distributed_c10d._get_default_group
is_not_member = distributed_c10d._rank_not_in_group
warn_not_member = distributed_c10d._warn_not_in_group

# An optimizer with this attribute takes over unscaling and skipping from a GradScaler.
HANDLES_LOSS_SCALE = "_step_supports_amp_scaling"
STATE_DICT_HOOKS = [
    f"_optimizer_{method}_{when}_hooks"
    for method in ("state_dict", "load_state_dict")
    for when in ("pre", "post")
]


def backends_of(group: dist.ProcessGroup) -> list[Any]:
    backends = [group._get_backend(device) for device in group._device_types]
    # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around each.
    return [getattr(backend, "wrapped_pg", backend) for backend in backends]


def set_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


def handles_loss_scale(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, HANDLES_LOSS_SCALE, False))

"""DistributedDataParallel and `replicate`."""

from typing import Any

import torch
import torch.distributed as dist

from torch_adasum._compat import patches


def parameters(ddp: Any) -> list[torch.Tensor]:
    return list(ddp._module_parameters)


def count_reduced(ddp: Any) -> int:
    """How many parameters were not frozen when it was made."""
    return int(ddp._get_ddp_logging_data()["num_parameter_tensors"])


def hook_name(ddp: Any) -> str | None:
    return ddp._get_ddp_logging_data().get("comm_hook")  # type: ignore[no-any-return]


def hook_states(ddp: Any) -> list[object]:
    return [state for _, state in ddp._comm_hooks]


def delayed_parameters(ddp: Any) -> list[torch.Tensor]:
    """It reduces them outside its buckets."""
    return list(ddp._delay_all_reduce_params)


def arguments(ddp: Any) -> list[object]:
    """Those that decide which calls it makes."""
    logged = ddp._get_ddp_logging_data()
    names = ["comm_hook", "bucket_cap_bytes", "find_unused_parameters", "broadcast_buffers"]
    return [*map(logged.get, names), ddp.bucket_bytes_cap_list, ddp.skip_all_reduce_unused_params]


def can_replace_reducer(ddp: Any) -> bool:
    return not (ddp.static_graph or ddp._use_python_reducer)


def replace_reducer(ddp: Any) -> None:
    """One that was only reset would tell hooks the parameters of its earlier buckets."""
    patches.check("ddp_reducer")
    name, hooks, ddp._comm_hooks = hook_name(ddp), ddp._comm_hooks, []
    ddp.reducer._remove_autograd_hooks()
    bucketed, sparse = ddp._build_params_for_reducer()
    ddp._ddp_init_helper(bucketed, sparse, ddp._build_debug_param_to_name_mapping(bucketed), False)
    ddp._has_rebuilt_buckets, ddp.require_forward_param_sync = False, True
    if ddp.mixed_precision is not None:
        ddp.reducer._set_mixed_precision_param_dtype(ddp.mixed_precision.param_dtype)
    if name and hooks:  # a copy of DDP lists its original's hook, but runs none
        hook, state = hooks[0]
        ddp.register_comm_hook(state, hook)
    elif name:
        ddp._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, name.split(".")[-1]))


def is_in_join(ddp: Any) -> bool:
    return ddp is not None and bool(ddp._join_config.enable)


def inside_replicate(module: torch.nn.Module) -> Any:
    """None for a module that `replicate` was not applied to."""
    from torch.distributed._composable.replicate import DDP, replicate

    if not isinstance(module, DDP):
        return None
    state = replicate.state(module)
    if state._init_args:
        state.lazy_init()
    return state._ddp

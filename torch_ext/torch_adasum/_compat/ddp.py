"""DistributedDataParallel and `replicate`."""

from typing import Any

import torch


def parameters(ddp: Any) -> list[torch.Tensor]:
    return list(ddp._module_parameters)


def count_reduced(ddp: Any) -> int:
    """How many parameters were not frozen when it was made."""
    return int(ddp._get_ddp_logging_data()["num_parameter_tensors"])


def hook_name(ddp: Any) -> str | None:
    return ddp._get_ddp_logging_data().get("comm_hook")  # type: ignore[no-any-return]


def settings(ddp: Any) -> list[object]:
    """All that decides which calls it makes, and what is in them."""
    logged = ddp._get_ddp_logging_data()
    names = [
        "comm_hook",
        "bucket_sizes",
        "bucket_cap_bytes",
        "find_unused_parameters",
        "broadcast_buffers",
    ]
    return [*map(logged.get, names), [each.requires_grad for each in parameters(ddp)]]


def restart(ddp: Any) -> None:
    """Ends a backward pass that failed, and gives old and new ranks the same buckets."""
    ddp._update_process_group(ddp.process_group)
    ddp.reducer._push_all_rebuilt_params()
    ddp.reducer._rebuild_buckets()
    ddp.reducer._reset_state()  # so that the next pass finds the best order again
    ddp.require_forward_param_sync = True


def inside_replicate(module: torch.nn.Module) -> Any:
    """None for a module that `replicate` was not applied to."""
    from torch.distributed._composable.replicate import DDP, replicate

    if not isinstance(module, DDP):
        return None
    state = replicate.state(module)
    if state._init_args:
        state.lazy_init()
    return state._ddp

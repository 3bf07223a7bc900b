"""FSDP2."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from torch_adasum._compat import patches


def parameter_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # before torch 2.12


def process_groups(parameter_group: Any) -> tuple[Any, Any, Any]:
    """The data-parallel mesh, and the process groups across shards and replicas, or None."""
    info = parameter_group.mesh_info
    across_shards = getattr(info, "shard_process_group", None)
    return info.mesh, across_shards, getattr(info, "replicate_process_group", None)


@functools.cache
def redirect_reductions(
    is_ours: Callable[[Any], bool],
    reduce: Callable[[list[Any], torch.Tensor, int, float | None], None],
    allocate: Callable[..., torch.Tensor],
) -> None:
    """For parameters that are ours, has FSDP2 call `reduce` for its collectives and divisions.

    On the CPU, its buffers come from `allocate`. Both get the parameters first.
    """
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group

    patches.check("fsdp_reduction")
    plain = _fsdp_param_group.foreach_reduce
    signature = inspect.signature(plain)

    def foreach_reduce(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords).arguments
        if is_ours((parameters := call["fsdp_params"])[0]):
            _redirect(call, *(functools.partial(each, parameters) for each in (reduce, allocate)))
        return plain(**call)

    _fsdp_param_group.foreach_reduce = foreach_reduce


def _redirect(
    call: dict[str, Any], reduce: Callable[..., Any], allocate: Callable[..., Any]
) -> None:
    group, factor = call["reduce_scatter_group"], call["gradient_divide_factor"]
    users_hook = call["all_reduce_hook"]
    if users_hook is not None and call["all_reduce_group"] is None:
        raise RuntimeError(
            "adasum: attach cannot see the replicas that a set_all_reduce_hook() reduces over, so "
            "they would drift apart. Give fully_shard a mesh of replicas and shards instead."
        )

    def reduce_scatter(output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        rows = input_tensor.view(group.size(), -1)
        reduce(rows, group.rank(), factor)
        output_tensor.copy_(rows[group.rank()])

    def all_reduce(tensor: torch.Tensor) -> None:
        reduce(tensor.view(1, -1), 0, factor)
        if users_hook is not None:
            users_hook(tensor)

    # With no group of replicas, FSDP2 frees the buffer after a hook at once. So the hook runs on
    # the stream that allocated it.
    stream = call["reduce_scatter_stream"]
    call.update(all_reduce_group=None, all_reduce_stream=stream, force_sum_reduction_for_comms=True)
    on_cpu = call["device"].type == "cpu"
    vars(reduce_scatter)["allocate"] = allocate if on_cpu else call["reduce_scatter_comm"].allocate
    call.update(reduce_scatter_comm=reduce_scatter)
    if group is not None and group.size() > 1:
        call.update(gradient_divide_factor=1.0)
    else:
        call.update(all_reduce_hook=all_reduce, gradient_divide_factor=None)

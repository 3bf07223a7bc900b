"""Every private name of torch that the package uses, as compat.h has them for C++."""

import functools
import gc
import hashlib
import inspect
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.optim import Optimizer
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only, tree_map_with_path

__all__ = ["tree_map_only"]

foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_div_ = torch._foreach_div_
# Unlike torch.compiler.disable, it does not import the compiler.
disable_compiler = torch._disable_dynamo

# Torch 2.14 renamed these, and warns of the old names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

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


def communicator_of(nccl: Any) -> Callable[[], int]:
    function: Callable[[], int] = nccl._comm_ptr
    return function


def set_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


def handles_loss_scale(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, HANDLES_LOSS_SCALE, False))


class TrueExceptToLightning:
    """For HANDLES_LOSS_SCALE. Lightning takes it to mean that gradients cannot be unscaled early,
    and refuses to clip them."""

    def __get__(self, *_: object) -> bool:
        return sys._getframe(1).f_code.co_name != "_optimizer_handles_unscaling"


def named_leaves(tree: Any) -> dict[str, Any]:
    return {keystr(path): leaf for path, leaf in tree_leaves_with_path(tree)}


def map_named_leaves(function: Callable[[str, Any], Any], tree: Any) -> Any:
    return tree_map_with_path(lambda path, leaf: function(keystr(path), leaf), tree)


def wrap_distributed_checkpoint(
    get_state: Callable[..., Any],
    set_state: Callable[..., None],
    before_save: Callable[[Any], Any],
    load: Callable[..., None],
) -> None:
    """All but `before_save` get torch's own function before its arguments."""
    from torch.distributed.checkpoint import state_dict, state_dict_loader, state_dict_saver

    named: Any = state_dict
    named._get_optim_state_dict = functools.partial(get_state, named._get_optim_state_dict)
    named._load_optim_state_dict = functools.partial(set_state, named._load_optim_state_dict)

    # async_save() calls the first before it stages, and may run the second in another process. The
    # deprecated save_state_dict() calls only the second.
    saver: Any = state_dict_saver
    gather, save = saver._stateful_to_state_dict, saver._save_state_dict
    saver._stateful_to_state_dict = lambda state_dict: before_save(gather(state_dict))
    saver._save_state_dict = lambda state_dict, *rest, **keywords: save(
        before_save(state_dict), *rest, **keywords
    )

    loader: Any = state_dict_loader
    plain = loader._load_state_dict

    def load_state_dict(*arguments: Any, **keywords: Any) -> None:
        call = inspect.signature(plain).bind(*arguments, **keywords).arguments
        given = [call.pop(name, None) for name in ("state_dict", "storage_reader", "planner")]
        load(functools.partial(plain, **call), *given)

    loader._load_state_dict = load_state_dict


def make_step_hooks_innermost(optimizer: Any, pre: Any, post: Any) -> None:
    optimizer._optimizer_step_pre_hooks.move_to_end(pre.id)
    optimizer._optimizer_step_post_hooks.move_to_end(post.id, last=False)


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def ranks_of(group: dist.ProcessGroup) -> list[int]:
    """Empty once it has been destroyed."""
    return list(distributed_c10d._world.pg_group_ranks.get(group, []))


def set_world_size(size: int) -> None:
    """Torch's reconfigure leaves its table of ranks as it was."""
    if (world := dist.group.WORLD) is not None:
        distributed_c10d._world.pg_group_ranks[world] = {rank: rank for rank in range(size)}


def timeout_of_backend(backend: Any) -> timedelta:
    timeout: timedelta = backend.options._timeout
    return timeout


def calls_made(backend: Any) -> int:
    return int(backend._get_sequence_number_for_group())


def wrap_flight_recorder(as_pickle: Callable[..., bytes], as_json: Callable[..., bytes]) -> None:
    """Each gets torch's own function before its arguments."""
    module = torch._C._distributed_c10d
    for name, wrapper in ("_dump_fr_trace", as_pickle), ("_dump_fr_trace_json", as_json):
        plain = getattr(module, name)
        setattr(module, name, functools.wraps(plain)(functools.partial(wrapper, plain)))


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    options = getattr(backends_of(group)[0], "options", None)  # torch's MPI backend has none
    return options._timeout if options else dist.constants.default_pg_timeout


def group_among(backend: str, ranks: list[int], timeout: timedelta) -> dist.ProcessGroup:
    """One group for these ranks, which only they call for, and which ends with the world.

    new_group() would name it by how many groups a rank has, which may differ between them.
    """
    name: Any = f"{backend}-{hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]}"
    world = distributed_c10d._world
    for group, its_name in world.pg_names.items():
        if its_name == name:
            return group
    store, rank = distributed_c10d._get_default_store(), ranks.index(dist.get_rank())
    made: Any = distributed_c10d._new_process_group_helper(
        len(ranks), rank, ranks, backend, store, name, timeout=timeout
    )[0]
    world.pg_group_ranks[made] = {member: number for number, member in enumerate(ranks)}
    return made  # type: ignore[no-any-return]


# The names under which wrappers keep a module.
WRAPPED_MODULES = {"_orig_mod", "_checkpoint_wrapped_module"}


def _sharding_of(parameter: torch.Tensor) -> Any:
    # DDP turns a DTensor into its local shard, and notes on that what it was.
    return getattr(parameter, "_spec", None) or getattr(parameter, "_st_info", None)


def whole_numel(parameter: torch.Tensor) -> int:
    return int((_sharding_of(parameter) or parameter).shape.numel())


def ranks_holding(parameter: torch.Tensor) -> list[int]:
    """Empty for a plain tensor."""
    sharding = _sharding_of(parameter)
    return sharding.mesh.mesh.flatten().tolist() if sharding else []


def ddp_parameters(ddp: Any) -> list[torch.Tensor]:
    return list(ddp._module_parameters)


def ddp_reduced(ddp: Any) -> int:
    """How many parameters were not frozen when it was made."""
    return int(ddp._get_ddp_logging_data()["num_parameter_tensors"])


def ddp_hook_name(ddp: Any) -> str | None:
    return ddp._get_ddp_logging_data().get("comm_hook")  # type: ignore[no-any-return]


def restart_ddp(ddp: Any) -> None:
    """Ends a backward pass that failed, and gives old and new ranks the same buckets."""
    ddp._update_process_group(ddp.process_group)
    ddp.reducer._push_all_rebuilt_params()
    ddp.reducer._rebuild_buckets()
    ddp.reducer._reset_state()  # so that the next pass finds the best order again
    ddp.require_forward_param_sync = True


def restart_scaler(scaler: torch.amp.GradScaler) -> None:
    """Forgets a step that did not get as far as update()."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()


def ddp_inside_replicate(module: torch.nn.Module) -> Any:
    """None for a module that `replicate` was not applied to."""
    from torch.distributed._composable.replicate import DDP, replicate

    if not isinstance(module, DDP):
        return None
    state = replicate.state(module)
    if state._init_args:
        state.lazy_init()
    return state._ddp


def _instances_of(base: type) -> list[Any]:
    kinds = [base]
    for kind in kinds:
        kinds.extend(type.__subclasses__(kind))
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds]


def live_ddps() -> list[Any]:
    """Also those inside `replicate`. A parameter has no link to its DDP."""
    found = _instances_of(torch.nn.parallel.DistributedDataParallel)
    return [each for each in found if hasattr(each, "_module_parameters")]


def pipelined_modules() -> list[torch.nn.Module]:
    """Those of all live pipeline stages, since a module has no link to its stage."""
    stages = sys.modules.get("torch.distributed.pipelining.stage")
    found = _instances_of(stages._PipelineStageBase) if stages else []
    return [each.submod for each in found if hasattr(each, "submod")]


def fsdp_parameter_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # before torch 2.12


def fsdp_groups(parameter_group: Any) -> tuple[Any, Any, Any]:
    """The data-parallel mesh, and the process groups across shards and replicas, or None."""
    info = parameter_group.mesh_info
    across_shards = getattr(info, "shard_process_group", None)
    return info.mesh, across_shards, getattr(info, "replicate_process_group", None)


def allocate_fsdp_buffers(parameter_group: Any, allocate: Callable[..., torch.Tensor]) -> None:
    """Unless the user has chosen where they come from."""
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllocMixin

    for collective in (parameter_group._all_gather_comm, parameter_group._reduce_scatter_comm):
        if isinstance(collective, DefaultAllocMixin):
            vars(collective)["allocate"] = allocate


@functools.cache
def redirect_fsdp_reductions(
    is_ours: Callable[[Any], bool],
    reduce: Callable[[list[Any], torch.Tensor, int, float | None], None],
) -> None:
    """For parameters that are ours, has FSDP2 call `reduce` for its collectives and divisions.

    set_custom_reduce_scatter() would not do. It does not tell which parameters have a gradient, is
    skipped with one shard, and is followed by a mean over the replicas.
    """
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group

    plain = _fsdp_param_group.foreach_reduce
    signature = inspect.signature(plain)

    def foreach_reduce(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords).arguments
        if is_ours(call["fsdp_params"][0]):
            _redirect(call, functools.partial(reduce, call["fsdp_params"]))
        return plain(**call)

    _fsdp_param_group.foreach_reduce = foreach_reduce


def _redirect(call: dict[str, Any], reduce: Callable[..., None]) -> None:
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
    if group is not None and group.size() > 1:
        vars(reduce_scatter)["allocate"] = call["reduce_scatter_comm"].allocate
        call.update(reduce_scatter_comm=reduce_scatter, gradient_divide_factor=1.0)
    else:
        call.update(all_reduce_hook=all_reduce, gradient_divide_factor=None)

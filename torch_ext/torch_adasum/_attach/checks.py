"""What `attach` refuses, rather than train wrongly."""

from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from torch_adasum import _compat
from torch_adasum._any_optimizer import parameters_of
from torch_adasum._attach.wrappers.wrapper import Wrapper

# By the name of a class, so that nothing has to be imported.
_REFUSED = {
    "FullyShardedDataParallel": "FSDP1. Use FSDP2's fully_shard.",
    "DeepSpeedEngine": "DeepSpeed. Use DDP or FSDP2.",
    "DeepSpeedOptimizerWrapper": "DeepSpeed. Use DDP or FSDP2.",
    "_PipelineStageBase": "pipeline stages. Use DDP or FSDP2, with or without tensor parallelism.",
    "ZeroRedundancyOptimizer": "ZeroRedundancyOptimizer. Use FSDP2 to shard the optimizer's state.",
    "LBFGS": "LBFGS, which reads its rate before the gradient is known. Use adasum_hook.",
    "PostLocalSGDOptimizer": "PostLocalSGDOptimizer. Give attach a plain optimizer.",
    "DistributedOptimizer": "a DistributedOptimizer. Give attach the optimizer inside it instead.",
}


def _refuse_by_name(given: object) -> None:
    for kind in type(given).mro():
        if kind.__name__ in _REFUSED:
            raise TypeError(f"adasum: attach does not support {_REFUSED[kind.__name__]}")


def check_model(model: object) -> nn.Module:
    for each in model.modules() if isinstance(model, nn.Module) else [model]:
        _refuse_by_name(each)
    if not isinstance(model, nn.Module):
        raise TypeError(f"adasum: attach takes a torch.nn.Module, not {type(model).__name__}")
    return model


def check_data_parallel(wrappers: list[Wrapper]) -> None:
    if not wrappers:
        raise ValueError(
            "adasum: this model is not data-parallel, so the ranks would train apart. Wrap it in "
            "DistributedDataParallel or apply fully_shard first, and give attach the result. With "
            "Accelerate, call attach after prepare()."
        )


def check_members_can_change(wrappers: list[Wrapper]) -> None:
    """For a group that was made with enable_reconfigure=True."""
    for wrapper in wrappers:
        if any(map(_compat.model.ranks_holding, wrapper.parameters)):
            raise ValueError(
                "adasum: a group whose members can change cannot serve FSDP2 or tensor "
                "parallelism, since a lost rank takes its shard with it. Use DDP."
            )
        if wrapper.group is not dist.group.WORLD:
            raise ValueError(
                "adasum: a group whose members can change has no subgroups. Run DDP on the world."
            )


def check_whole_model(ranks: int, whole_model: bool) -> None:
    if ranks < dist.get_world_size() and not whole_model:
        raise ValueError(
            f"adasum: this model is on {ranks} of the job's {dist.get_world_size()} ranks. If the "
            "others hold other stages or shards of it, attach cannot keep the parts in step: split "
            "it with DTensor, or use adasum_hook. If these ranks hold all of it, pass "
            "whole_model=True."
        )


def inner_optimizers(given: object) -> list[Optimizer]:
    """Those that take the steps: itself, or what it wraps, as Lookahead, SAM and trainers do."""
    return _unwrapped(given, [])


def _unwrapped(given: object, outer: list[object]) -> list[Optimizer]:
    _refuse_by_name(given)
    held: list[object] = []
    for value in getattr(given, "__dict__", {}).values():
        many = value.values() if isinstance(value, dict) else value
        held += many if isinstance(value, dict | list | tuple) else [value]
    owned = _ids_in(given)
    inner = {
        id(each): each
        for each in held
        if isinstance(each, Optimizer)
        and each not in outer
        and (not owned or owned & _ids_in(each))
    }
    if not inner and isinstance(given, Optimizer):
        return [given]
    if not inner:
        raise TypeError(f"adasum: attach takes torch's optimizers, not {type(given).__name__}")
    if owned.difference(*map(_ids_in, inner.values())):
        raise TypeError(
            f"adasum: attach cannot stretch {type(given).__name__}, which steps some parameters "
            "itself and others through an optimizer inside it. Give attach a list of plain ones."
        )
    return [found for each in inner.values() for found in _unwrapped(each, [*outer, given])]


def _ids_in(optimizer: object) -> set[int]:
    return {
        id(each) for group in getattr(optimizer, "param_groups", []) for each in group["params"]
    }


def check_ownership(
    optimizers: Iterable[Optimizer], wrappers: list[Wrapper], names: Mapping[torch.Tensor, str]
) -> None:
    reduced = {parameter for wrapper in wrappers for parameter in wrapper.parameters}
    for optimizer in optimizers:
        kind = type(optimizer).__name__
        owned = parameters_of(optimizer)
        if not any(each in reduced or each in names for each in owned):
            raise ValueError(
                f"adasum: this {kind} owns none of the model's parameters. Make it from "
                "model.parameters(), after fully_shard if you use that."
            )
        strays = [each for each in owned if each.requires_grad and each not in reduced]
        if ignored := [names[each] for each in strays if each in names]:
            raise ValueError(
                f"adasum: DDP or FSDP2 ignores {', '.join(ignored[:3])}, so attach cannot reduce "
                "its gradient. Stop ignoring it, or give it to an optimizer that is not attached."
            )
        if strays:
            raise ValueError(
                f"adasum: {len(strays)} of this {kind}'s parameters are not in the model. Give "
                "attach all the models in an nn.ModuleList, or train those with another optimizer."
            )

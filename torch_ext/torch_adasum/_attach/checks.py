"""What `attach` refuses, rather than train wrongly."""

import warnings
from collections.abc import Container, Iterable, Mapping

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from torch_adasum import _compat
from torch_adasum._attach.part import Part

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


def _refuse(name: str) -> None:
    raise TypeError(f"adasum: attach does not support {_REFUSED[name]}")


def _refuse_by_name(given: object) -> None:
    for kind in type(given).mro():
        if kind.__name__ in _REFUSED:
            _refuse(kind.__name__)


def check_not_pipelined(modules: Container[nn.Module]) -> None:
    if any(
        each in modules for stage in _compat.model.pipelined_modules() for each in stage.modules()
    ):
        _refuse("_PipelineStageBase")


def check_model(model: object) -> nn.Module:
    for each in model.modules() if isinstance(model, nn.Module) else [model]:
        _refuse_by_name(each)
    if not isinstance(model, nn.Module):
        raise TypeError(f"adasum: attach takes a torch.nn.Module, not {type(model).__name__}")
    return model


def check_data_parallel(parts: list[Part]) -> None:
    if not parts:
        raise ValueError(
            "adasum: this model is not data-parallel, so the ranks would train apart. Wrap it in "
            "DistributedDataParallel or apply fully_shard first, and give attach the result. With "
            "Accelerate, call attach after prepare()."
        )


def check_parts_can_change(parts: list[Part]) -> None:
    """For a group that was made with enable_reconfigure=True."""
    for part in parts:
        if any(map(_compat.model.ranks_holding, part.parameters)):
            raise ValueError(
                "adasum: a group whose members can change cannot serve FSDP2 or tensor "
                "parallelism, since a lost rank takes its shard with it. Use DDP."
            )
        if part.group is not dist.group.WORLD:
            raise ValueError(
                "adasum: a group whose members can change has no subgroups. Run DDP on the world."
            )


def plain_optimizer(given: object) -> Optimizer:
    """The one that takes the step, inside a trainer's wrappers."""
    _refuse_by_name(given)
    if not isinstance(given, Optimizer):
        raise TypeError(f"adasum: attach takes torch's optimizers, not {type(given).__name__}")
    inner = getattr(given, "optimizer", None)
    return plain_optimizer(inner) if isinstance(inner, Optimizer) else given


def check_ownership(
    optimizers: Iterable[Optimizer], parts: list[Part], names: Mapping[torch.Tensor, str]
) -> None:
    reduced = {parameter for part in parts for parameter in part.parameters}
    for optimizer in optimizers:
        kind = type(optimizer).__name__
        owned = [parameter for group in optimizer.param_groups for parameter in group["params"]]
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


def warn_of_unowned(
    optimizers: Iterable[Optimizer], parts: list[Part], names: Mapping[torch.Tensor, str]
) -> None:
    owned = {p for each in optimizers for group in each.param_groups for p in group["params"]}
    trained = [each for part in parts for each in part.parameters if each.requires_grad]
    if unowned := [names.get(each, "a parameter") for each in trained if each not in owned]:
        warnings.warn(
            f"adasum: no optimizer given to attach owns {', '.join(unowned[:3])}. Another one's "
            "steps would not be stretched, so give attach a list of all, or freeze what is not "
            "trained.",
            stacklevel=4,
        )

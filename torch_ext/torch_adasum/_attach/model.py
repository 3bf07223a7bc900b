"""Finds the data-parallel parts of a model, and its parameters' names."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torch_adasum import _compat
from torch_adasum._attach.ddp import DdpPart
from torch_adasum._attach.fsdp import FsdpPart
from torch_adasum._attach.part import Part


def find_parts(model: nn.Module) -> list[Part]:
    from torch.distributed.fsdp import FSDPModule  # slow to import

    parts: dict[object, Part] = {}
    outermost: dict[nn.Module, nn.Module] = {}
    for module in model.modules():
        root, count = outermost.get(module, module), len(parts)
        if isinstance(module, FSDPModule):
            module.reshard()  # an evaluation may have left whole parameters in the model
            groups = _compat.fsdp.parameter_groups(module)
            parts.update((each, FsdpPart(each, module, root)) for each in groups)
        elif isinstance(module, DistributedDataParallel):
            parts[module] = DdpPart(module, module, root)
        elif (ddp := _compat.ddp.inside_replicate(module)) is not None:
            parts[ddp] = DdpPart(ddp, module, root)
        if module not in outermost and (len(parts) > count or isinstance(module, FSDPModule)):
            outermost.update(dict.fromkeys(module.modules(), module))
    return list(parts.values())


def names_of(model: nn.Module) -> dict[torch.Tensor, str]:
    """As they are without DDP, torch.compile and other wrappers."""
    return {parameter: name for name, parameter in reversed(list(_named_parameters(model, "")))}


def _named_parameters(module: nn.Module, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    for name, parameter in module.named_parameters(recurse=False):
        yield prefix + name, parameter
    for name, child in module.named_children():
        wraps = isinstance(module, DistributedDataParallel) or name in _compat.model.WRAPPED_MODULES
        yield from _named_parameters(child, prefix if wraps else f"{prefix}{name}.")

"""Finds the data-parallel wrappers of a model, and its parameters' names."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torch_adasum import _compat
from torch_adasum._attach.wrappers.ddp import DdpWrapper
from torch_adasum._attach.wrappers.fsdp import FsdpWrapper
from torch_adasum._attach.wrappers.wrapper import Wrapper


def find_wrappers(model: nn.Module) -> list[Wrapper]:
    from torch.distributed.fsdp import FSDPModule  # slow to import

    wrappers: dict[object, Wrapper] = {}
    outermost: dict[nn.Module, nn.Module] = {}
    for module in model.modules():
        root, count = outermost.get(module, module), len(wrappers)
        if isinstance(module, FSDPModule):
            module.reshard()  # an evaluation may have left whole parameters in the model
            groups = _compat.fsdp.parameter_groups(module)
            wrappers.update((each, FsdpWrapper(each, module, root)) for each in groups)
        elif isinstance(module, DistributedDataParallel):
            wrappers[module] = DdpWrapper(module, module, root)
        elif (ddp := _compat.ddp.inside_replicate(module)) is not None:
            wrappers[ddp] = DdpWrapper(ddp, module, root)
        if module not in outermost and (len(wrappers) > count or isinstance(module, FSDPModule)):
            outermost.update(dict.fromkeys(module.modules(), module))
    return list(wrappers.values())


def names_of(model: nn.Module) -> dict[torch.Tensor, str]:
    """As they are without DDP, torch.compile and other wrappers."""
    return {parameter: name for name, parameter in reversed(list(_named_parameters(model, "")))}


def _named_parameters(module: nn.Module, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    for name, parameter in module.named_parameters(recurse=False):
        yield prefix + name, parameter
    for name, child in module.named_children():
        wraps = isinstance(module, DistributedDataParallel) or name in _compat.model.WRAPPED_MODULES
        yield from _named_parameters(child, prefix if wraps else f"{prefix}{name}.")

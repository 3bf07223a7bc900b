"""What DistributedOptimizer adds to the wrapped optimizer's stored state."""

from typing import Any

import torch

from torch_adasum._optimizer.local_steps import LocalSteps
from torch_adasum._reduction.channel import Tensors
from torch_adasum._stored import VERSION, check_version

KEY = "adasum"


def save(steps: LocalSteps, parameters: Tensors) -> dict[str, Any]:
    moving = {index: each for index, each in enumerate(parameters) if each in steps.agreed}
    return {
        "version": VERSION,
        "local_steps": steps.count,
        # A copy, since this memory is used again after the next reduction.
        "agreed": {
            index: steps.agreed[each].to("cpu", copy=True) for index, each in moving.items()
        },
        "local": {index: each.detach().to("cpu", copy=True) for index, each in moving.items()},
    }


def check(stored: dict[str, Any], parameters: Tensors, takes_local_steps: bool) -> None:
    check_version(stored)
    if stored["local_steps"] and not takes_local_steps:
        raise ValueError(
            "adasum: this state holds local steps that were never reduced, but this optimizer "
            "reduces gradients; call synchronize() before saving it"
        )
    for index, value in stored["agreed"].items():
        if index >= len(parameters) or value.shape != parameters[index].shape:
            raise ValueError(
                f"adasum: in this state, parameter {index} has shape {list(value.shape)}, but the "
                "optimizer has no such parameter"
            )


@torch.no_grad()
def load(stored: dict[str, Any], steps: LocalSteps, parameters: Tensors) -> None:
    for index, agreed in stored["agreed"].items():
        parameter = parameters[index]
        steps.remember([parameter.copy_(agreed)])
        parameter.copy_(stored["local"][index])
    steps.count = stored["local_steps"]

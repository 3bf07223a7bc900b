"""Two parts of an optimizer that a rank can hand to another."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from torch_adasum._any_optimizer import parameters_of
from torch_adasum._optimizer import DistributedOptimizer
from torch_adasum._optimizer.stored_fields import KEY


def _plain_ones(optimizer: Optimizer) -> list[Optimizer]:
    if isinstance(optimizer, DistributedOptimizer):
        return [*filter(None, (optimizer._replicas.optimizer, optimizer._replicas.outer))]
    return [optimizer]


@dataclass
class GroupSettings:
    """What a scheduler changes."""

    optimizer: Optimizer

    def state_dict(self) -> list[dict[str, Any]]:
        return [{k: v for k, v in group.items() if k != "params"} for group in self._groups()]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for group, settings in zip(self._groups(), state, strict=True):
            for name, value in settings.items():
                if isinstance(group.get(name), torch.Tensor):  # it may be on a GPU
                    group[name].copy_(value)
                else:
                    group[name] = value

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in _plain_ones(self.optimizer) for group in each.param_groups]


@dataclass
class WholeState:
    """Torch's own loading casts a state to its parameter's type, and so would change its bits."""

    optimizer: Optimizer

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, whole: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(whole)
        states = [whole, whole.get(KEY, {}).get("outer")]
        for plain, state in zip(_plain_ones(self.optimizer), states, strict=False):
            numbers = [number for group in state["param_groups"] for number in group["params"]]
            for number, parameter in zip(numbers, parameters_of(plain), strict=True):
                for name, sent in state["state"].get(number, {}).items():
                    loaded = plain.state[parameter].get(name)
                    if isinstance(loaded, torch.Tensor) and isinstance(sent, torch.Tensor):
                        plain.state[parameter][name] = _as_sent(loaded, sent, parameter)


def _as_sent(loaded: torch.Tensor, sent: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    if sent.shape != parameter.shape or sent.layout != torch.strided:
        return loaded if loaded.dtype == sent.dtype else sent.to(loaded.device)
    if loaded.dtype == sent.dtype and loaded.stride() == parameter.stride():
        return loaded
    # A fused step takes it for granted that the state is laid out as its parameter is.
    return torch.empty_like(parameter, dtype=sent.dtype, device=loaded.device).copy_(sent)

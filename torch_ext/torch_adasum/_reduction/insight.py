"""Where each layer's latest result fell between the mean and the sum."""

import math

import torch

from torch_adasum._group.registry import spec_of
from torch_adasum._native import C
from torch_adasum._stored import pickled_in


@pickled_in("torch_adasum._insight")
class Insight:
    """Keeps the squared norms that the backend reports, on their device, until they are read."""

    def __init__(self) -> None:
        self._latest: dict[torch.Tensor, tuple[torch.Tensor, int]] = {}

    def record(self, parameters: list[torch.Tensor], norms: torch.Tensor) -> None:
        self._latest.update((parameter, (norms, row)) for row, parameter in enumerate(parameters))

    def read(self, backend: C.Backend, in_tree_order: bool) -> dict[torch.Tensor, float]:
        spec = spec_of(backend)
        by_node = spec.options.algorithm == "hierarchical" and not in_tree_order
        inputs = len(set(spec.nodes) if by_node else spec.nodes)
        tables = {norms: norms.tolist() for norms in {norms for norms, _ in self._latest.values()}}
        return {
            parameter: _position(inputs, *tables[norms][row][:2])
            for parameter, (norms, row) in self._latest.items()
        }


def _position(inputs: int, of_inputs: float, of_result: float) -> float:
    if inputs == 1 or of_inputs == 0:
        return math.nan
    # The ratio is 1 / inputs for the mean of equal vectors, and 1 for the sum of orthogonal ones.
    return (inputs * of_result / of_inputs - 1) / (inputs - 1)

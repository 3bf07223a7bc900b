"""The stretch of a step, from the norms that its reductions found. C.Holdings adds them up."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torch_adasum import _compat


@dataclass(frozen=True, eq=False)
class Layer:
    number: int
    name: str
    model: int  # the number of the outermost DDP or FSDP2 module around it
    elements: int  # of the whole parameter
    is_double: bool

    @classmethod
    def of(cls, parameter: torch.Tensor, number: int, name: str, model: int) -> "Layer":
        elements = _compat.model.whole_numel(parameter)
        return cls(number, name, model, elements, parameter.dtype == torch.float64)


@dataclass(frozen=True)
class Measurement:
    """As Measured has it in C++."""

    stretch: float = 1.0
    correlation: float | None = None
    passes: int = 1
    is_finite: bool = True
    agreements: Sequence[tuple[str, float]] = ()
    cut_rank: int = -1
    cut_share: float = 0.0


SKIPPED = Measurement(stretch=0.0)

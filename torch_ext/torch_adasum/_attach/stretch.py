"""The stretch of a step, from the norms that its reductions found.

A layer's *length* is its Adasum's norm over the root mean square of its inputs' norms. The
*stretch* is the mean of the lengths. All this is Python's arithmetic on numbers that are equal on
all ranks, so that unlike processors get the same bits.
"""

import math
import statistics
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from torch_adasum import _compat

# A gradient is rounding noise if its elements are within this many roundings of a typical layer's.
_ROUNDINGS = 1000
# A bias's is noise too under this share of its weight's, which is two roundings of bfloat16.
_SHARE_OF_WEIGHT = 2**-6


@dataclass(frozen=True, eq=False)
class Layer:
    number: int
    name: str
    model: int  # the number of the outermost DDP or FSDP2 module around it
    elements: int  # of the whole parameter
    noise: float  # relative to a typical layer's elements
    weight: str | None  # for a bias that 16-bit arithmetic may reach, its weight's name

    @classmethod
    def of(cls, parameter: torch.Tensor, number: int, name: str, model: int) -> "Layer":
        # A float32 parameter's gradient may come from autocast, so only float64 is safe from that.
        is_double = parameter.dtype == torch.float64
        noise = _ROUNDINGS * torch.finfo(torch.float64 if is_double else torch.float32).eps
        is_bias = name.endswith("bias") and not is_double
        weight = name.removesuffix("bias") + "weight" if is_bias else None
        return cls(number, name, model, _compat.model.whole_numel(parameter), noise, weight)


class Held(NamedTuple):
    """Sums over the reductions that a gradient holds, less those of zeros."""

    reductions: int = 0
    lengths: float = 0.0
    mean_squares: float = 0.0  # not finite if any input was not
    overlaps: float = 0.0  # two inputs' mean dot product, over the sum of all squared norms
    agreement: float | None = None  # of the latest
    cuts: tuple[int, ...] = ()  # where the guard cut: a position, or -1 for several

    def plus(self, row: list[float], elements: int) -> "Held":
        """A row of norms is as NormColumn has it in C++."""
        of_inputs, of_result, of_sums, inputs, pairs, cuts, position = row
        if not math.isfinite(of_inputs + of_result):
            return Held(self.reductions + 1, self.lengths, math.nan)
        if of_inputs == 0:
            return self
        squared_length = max(1.0, of_result / of_inputs * inputs)
        return Held(
            self.reductions + 1,
            self.lengths + math.sqrt(squared_length),
            self.mean_squares + of_inputs / inputs / elements,
            self.overlaps + (min(of_sums / of_inputs, inputs) - 1) / pairs,
            max(0.0, (inputs - squared_length) / (inputs - 1)) if inputs > 1 else None,
            (*self.cuts, int(position) if cuts == 1 else -1) if cuts else self.cuts,
        )


@dataclass(frozen=True)
class Measurement:
    stretch: float = 1.0
    held: Mapping[Layer, Held] = field(default_factory=dict)
    correlation: float | None = None  # of two inputs of one reduction
    passes: int = 1
    is_finite: bool = True

    def agreements(self) -> dict[str, float]:
        return {
            layer.name: held.agreement
            for layer, held in sorted(self.held.items(), key=lambda item: item[0].number)
            if held.agreement is not None
        }

    def worst_cut(self) -> tuple[int, float]:
        """The position that was cut in the most layers, and the share of those."""
        counts = Counter(position for each in self.held.values() for position in {*each.cuts})
        position, layers = (counts.most_common(1) or [(-1, 0)])[0]
        return position, layers / max(len(self.held), 1)


SKIPPED = Measurement(stretch=0.0)


def measure(held: Mapping[Layer, Held], inputs: int) -> Measurement:
    is_finite = all(math.isfinite(each.mean_squares) for each in held.values())
    mean_squares = {
        layer.name: each.mean_squares / each.reductions
        for layer, each in held.items()
        if each.mean_squares > 0
    }
    if not mean_squares:
        return Measurement(1.0, held, is_finite=is_finite)
    typical = statistics.median_high(mean_squares.values())

    def noise_in(layer: Layer) -> float:
        if layer.weight is None:
            return typical * layer.noise**2
        beside = mean_squares.get(layer.weight, typical)
        return max(typical * layer.noise**2, beside * _SHARE_OF_WEIGHT**2)

    counted = [
        each for layer, each in held.items() if mean_squares.get(layer.name, -1) >= noise_in(layer)
    ]
    if not counted:
        return Measurement(1.0, held, is_finite=is_finite)
    return Measurement(
        statistics.fmean([each.lengths / each.reductions for each in counted]),
        held,
        inputs * statistics.fmean([each.overlaps / each.reductions for each in counted]),
        statistics.median_high([each.reductions for each in counted]),
        is_finite,
    )

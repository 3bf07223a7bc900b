"""The stretch of a step, from the norms that its reductions found.

A layer's *length* is its Adasum's norm over the root mean square of its inputs' norms. The
*stretch* is the mean of the lengths. All this is Python's arithmetic on numbers that are equal on
all ranks, so that unlike processors get the same bits.
"""

import math
import statistics
from collections import ChainMap, Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from torch_adasum import _compat
from torch_adasum._native import C

# A gradient is rounding noise if its elements are within this many roundings of a typical layer's.
_ROUNDINGS = 1000


@dataclass(frozen=True, eq=False)
class Layer:
    number: int
    name: str
    elements: int  # of the whole parameter
    noise: float  # relative to a typical layer's elements

    @classmethod
    def of(cls, parameter: torch.Tensor, number: int, names: Mapping[torch.Tensor, str]) -> "Layer":
        # In 16 bits, noise is as large as many true gradients, so it cannot be told from them.
        precision = torch.float64 if parameter.dtype == torch.float64 else torch.float32
        name = names.get(parameter, f"parameter {number}")
        noise = _ROUNDINGS * torch.finfo(precision).eps
        return cls(number, name, _compat.model.whole_numel(parameter), noise)


class Row(NamedTuple):
    """As NormColumn has it in C++."""

    of_inputs: float
    of_result: float
    inputs: float

    def is_finite(self) -> bool:
        return math.isfinite(self.of_inputs + self.of_result)

    def squared_length(self) -> float:
        return max(1.0, self.of_result / self.of_inputs * self.inputs)

    def may_be_idle(self) -> bool:
        """For a parameter that no rank has used, DDP gives zeros, or the last reduced gradient."""
        return math.isclose(self.of_result * self.inputs, self.of_inputs, rel_tol=1e-12)


@dataclass
class Norms:
    """Of one call. The table stays on its device until a step needs the rows."""

    layers: Sequence[Layer]
    table: torch.Tensor
    backend: C.Backend
    first: int = 0  # of its rows in the table
    rows: list[Row] | None = None

    def used(self) -> Sequence[Layer]:
        """All of them, until the rows are read."""
        if self.rows is None:
            return self.layers
        rows = zip(self.layers, self.rows, strict=True)
        return [layer for layer, row in rows if not row.may_be_idle()]


Pass = dict[Layer, Row]


@dataclass
class Measurement:
    stretch: float = 1.0
    passes: int = 0
    last: Pass = field(default_factory=dict)

    def agreements(self) -> dict[str, float]:
        return {
            layer.name: max(0.0, (row.inputs - row.squared_length()) / (row.inputs - 1))
            for layer, row in sorted(self.last.items(), key=lambda item: item[0].number)
            if row.is_finite() and row.inputs > 1
        }


def measure(reductions: list[Norms], others: Container[Layer]) -> Measurement:
    """`others` are the layers of the other optimizers, which may be waiting for their turn."""
    passes = _backward_passes(reductions)
    # A GradScaler skips the step after an overflow, so what came up to it belongs to no step.
    overflows = [
        i for i, each in enumerate(passes[:-1]) if not all(map(Row.is_finite, each.values()))
    ]
    passes = passes[max(overflows, default=-1) + 1 :]
    lengths: dict[Layer, list[float]] = {}
    for each in passes:
        for layer, length in _lengths_of(each).items():
            if layer not in others or not each[layer].may_be_idle():
                lengths.setdefault(layer, []).append(length)
    stretch = statistics.fmean(map(statistics.fmean, lengths.values())) if lengths else 1.0
    return Measurement(stretch, len(passes), dict(ChainMap(*reversed(passes))))


def _backward_passes(reductions: list[Norms]) -> list[Pass]:
    if unread := [each for each in reductions if each.rows is None]:
        tables = [each.table[each.first : each.first + len(each.layers)] for each in unread]
        rows = iter(torch.cat(tables).tolist())  # the one wait for a GPU
        for backend in {each.backend for each in unread}:
            backend.throw_if_unusable()  # a stream runs on after a failure, over undefined data
        for each in unread:
            each.rows = [Row(*next(rows)) for _ in each.layers]

    passes: list[Pass] = []
    seen: Counter[Layer] = Counter()
    for each in reductions:
        for layer, row in zip(each.layers, each.rows or [], strict=True):
            if seen[layer] == len(passes):
                passes.append({})
            passes[seen[layer]][layer] = row
            seen[layer] += 1
    return passes


def _lengths_of(rows: Pass) -> dict[Layer, float]:
    """Of the layers that count."""
    mean_squares = {
        layer: row.of_inputs / row.inputs / layer.elements
        for layer, row in rows.items()
        if row.is_finite() and row.of_inputs > 0
    }
    if not mean_squares:
        return {}
    typical = statistics.median_high(mean_squares.values())
    return {
        layer: math.sqrt(rows[layer].squared_length())
        for layer, mean_square in mean_squares.items()
        if mean_square >= typical * layer.noise**2
    }

"""Where each layer's latest result fell between the mean and the sum."""

import torch

from torch_adasum._group.registry import spec_of
from torch_adasum._native import C
from torch_adasum._reduction.reducer import Norms, Reducer, Tensors

# For each parameter, the table of norms of its latest reduction, and its row in that.
Latest = dict[torch.Tensor, tuple[torch.Tensor, int]]


def record(latest: Latest, parameters: Tensors, norms: Norms) -> None:
    """`parameters` has one for each layer's number."""
    latest.update((parameters[each], (norms.table, row)) for row, each in enumerate(norms.layers))


def read(latest: Latest | None, reducer: Reducer) -> dict[torch.Tensor, float]:
    if latest is None:
        raise RuntimeError("adasum: insight() needs insight=True in the constructor")
    spec = spec_of(reducer.backend)
    by_node = spec.options.algorithm == "hierarchical" and reducer.mesh is None
    inputs = len(set(spec.nodes) if by_node else spec.nodes)
    tables = {table: table.tolist() for table in {table for table, _ in latest.values()}}
    return {p: C.insight(inputs, *tables[table][row][:2]) for p, (table, row) in latest.items()}

"""The ends of the formats' ranges, and values that are not finite, under every algorithm."""

import pytest
import torch
import torch.distributed as dist

from support import reference
from support.reference import FLOATING, assert_adasum, gradients
from torch_adasum import ADASUM, Options, grouped_all_reduce

pytestmark = pytest.mark.filterwarnings("ignore:.*plain mean")

LAYOUTS = [("tree", 1), ("ring", 1), ("hierarchical", 2), ("hierarchical", 16)]


def group_of(algorithm, per_node):
    return dist.new_group(pg_options=Options(algorithm=algorithm, ranks_per_node=per_node))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("algorithm", "per_node"), LAYOUTS)
def test_equal_inputs_at_the_top_of_the_range_come_back(algorithm, per_node):
    group = group_of(algorithm, per_node)
    for op in (ADASUM, dist.ReduceOp.AVG):
        for length in (3, 100_000):
            inputs = [torch.full((length,), 0.8 * torch.finfo(t).max, dtype=t) for t in FLOATING]
            tensors = [each.clone() for each in inputs]
            grouped_all_reduce(tensors, op, group)
            torch.testing.assert_close(tensors, inputs, rtol=1e-15, atol=0)


@pytest.mark.ranks(2)
def test_huge_inputs_that_cancel_give_zero(rank):
    tensor = torch.full((3,), (-1) ** rank * 1.5e308, dtype=torch.float64)
    dist.all_reduce(tensor, ADASUM)
    assert tensor.tolist() == [0, 0, 0]


@pytest.mark.ranks(3, 9)
@pytest.mark.parametrize(("algorithm", "per_node"), LAYOUTS)
def test_a_non_finite_value_makes_its_whole_layer_nan_and_no_other(rank, size, algorithm, per_node):
    group = group_of(algorithm, per_node)
    for length, bad in [(10, "inf"), (10, "nan"), (100_000, "-inf")]:
        inputs = [gradients(size, length, seed=i) for i in range(3)]
        inputs[1][size - 1][3] = float(bad)
        layers = [each[rank].clone() for each in inputs]
        grouped_all_reduce(layers, ADASUM, group)
        assert layers[1].isnan().all()
        for i in (0, 2):
            expected = reference.combined(inputs[i], algorithm, per_node)
            assert_adasum(layers[i], inputs[i], expected)

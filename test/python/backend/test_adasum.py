import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from support import reference
from support.reference import (
    FLOATING,
    assert_adasum,
    assert_same_on_all_ranks,
    bits,
    gradients,
    in_turn,
)
from torch_adasum import ADASUM, grouped_all_reduce
from torch_adasum._group.registry import backend_of

HOROVOD = json.loads((Path(__file__).parents[1] / "support/horovod-0.28.1.json").read_bytes())


def reduced(tensor, **arguments):
    tensor = tensor.clone()
    dist.all_reduce(tensor, op=ADASUM, **arguments)
    return tensor


@pytest.mark.ranks(2)
def test_two_ranks_give_the_exact_formula(rank):
    for dtype in FLOATING:
        assert reduced(torch.tensor([1, rank], dtype=dtype)).tolist() == [1.25, 0.75]


@pytest.mark.ranks(3, 5, 6, 7)
def test_orthogonal_inputs_add(rank, size):
    assert reduced(torch.eye(size)[rank]).tolist() == [1] * size


@pytest.mark.ranks(1, 2, 3, 8)
def test_equal_inputs_come_back_unchanged():
    for length in (100, 200_000):
        (same,) = gradients(1, length)
        assert torch.equal(reduced(same), same)


@pytest.mark.ranks(2)
def test_each_tensor_is_its_own_layer(rank):
    layers = torch.tensor([[[1.0, 0], [1, 0]], [[0, 1], [1, 0]]])[rank]
    grouped_all_reduce(list(layers), op=ADASUM)
    assert layers.tolist() == [[1, 1], [1, 0]]


@pytest.mark.ranks(4)
def test_layers_with_fewer_elements_than_ranks(rank, size):
    inputs = [gradients(size, shape, seed=i) for i, shape in enumerate([0, 1, 3, (), (2, 0)])]
    layers = [each[rank].clone() for each in inputs]
    grouped_all_reduce(layers, op=ADASUM)
    for layer, each in zip(layers, inputs, strict=True):
        assert_adasum(layer, each)
        assert_adasum(reduced(each[rank]), each)


@pytest.mark.ranks(2, 3)
def test_extreme_magnitudes_stay_accurate(rank, size):
    for dtype, scale in [
        (torch.float16, 2.0**14),
        (torch.float32, 1e25),
        (torch.float32, 1e-25),
        (torch.float64, 2.0**900),
        (torch.float64, 2.0**-900),
    ]:
        for length in (50, 150_000):
            inputs = gradients(size, length, dtype, scale=scale)
            result = reduced(inputs[rank])
            unscaled = [each.double() / scale for each in inputs]
            assert_adasum((result.double() / scale).to(dtype), unscaled)


VIEWS = {
    "channels_last": lambda base: base.permute(0, 3, 1, 2),
    "transposed": lambda base: base[0, 0].t(),
    "sliced": lambda base: base[1:, ::2, :, 1:3],
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("view", VIEWS)
def test_views_keep_their_strides_and_their_surroundings(rank, size, view):
    bases = gradients(size, (3, 4, 5, 6))
    expected = bases[rank].clone()
    VIEWS[view](expected).copy_(reduced(VIEWS[view](bases[rank]).contiguous()))

    tensor = VIEWS[view](bases[rank])
    strides = tensor.stride()
    dist.all_reduce(tensor, op=ADASUM)
    assert tensor.stride() == strides
    assert torch.equal(bases[rank], expected)


@pytest.mark.ranks(2)
def test_ranks_may_lay_one_tensor_out_differently(rank, size):
    inputs = gradients(size, (300, 400))
    tensor = inputs[rank].t().contiguous().t() if rank else inputs[rank].clone()
    dist.all_reduce(tensor, op=ADASUM)
    assert_adasum(tensor, inputs)


@pytest.mark.ranks(4)
def test_two_subgroups_at_once(rank, size):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    inputs = gradients(size, 100_000)
    assert_adasum(reduced(inputs[rank], group=groups[rank % 2]), inputs[rank % 2 :: 2])
    with pytest.warns(UserWarning, match="does not belong"):
        assert grouped_all_reduce([inputs[rank]], group=groups[1 - rank % 2]) is None


@pytest.mark.ranks(2, 4, 8)
def test_matches_horovod(rank, size):
    cases = [case for case in HOROVOD["allreduce"] if case["world_size"] == size]
    assert cases
    for case in cases:
        for dtype in (torch.float32, torch.float64):
            inputs = [torch.tensor(layer["inputs"]).to(dtype) for layer in case["layers"]]
            layers = [each[rank].clone() for each in inputs]
            grouped_all_reduce(layers, op=ADASUM)
            for layer, each, stored in zip(layers, inputs, case["layers"], strict=True):
                assert_adasum(layer, each, torch.tensor(stored["expected"], dtype=torch.float64))


def check_layers(rank, size, layers, algorithm):
    inputs = [gradients(size, *layer, seed=i) for i, layer in enumerate(layers)]
    tensors = [each[rank].clone() for each in inputs]
    grouped_all_reduce(tensors, op=ADASUM)
    for tensor, each in zip(tensors, inputs, strict=True):
        expected = reference.combined(each, algorithm, 2)
        # Half types are rounded at every hop of the ring, and in every stage.
        once = tensor.element_size() > 2 or (algorithm == "tree" and size <= 8)
        assert_adasum(tensor, each, expected, slack=1 if once else 3)
    assert_same_on_all_ranks(*tensors)


@pytest.mark.parametrize("algorithm", ["tree", "ring", "hierarchical"])
@settings(max_examples=15)
@given(
    ranks=st.integers(1, 9),
    layers=st.lists(
        st.tuples(st.integers(0, 70) | st.integers(0, 150_000), st.sampled_from(FLOATING)),
        min_size=1,
        max_size=5,
    ),
)
def test_any_layers_on_any_number_of_ranks(workers, algorithm, ranks, layers):
    arguments = {"rank": None, "size": ranks, "layers": layers, "algorithm": algorithm}
    workers.run(ranks, check_layers, arguments, algorithm=algorithm, ranks_per_node=2)


@pytest.mark.ranks(2, 3)
def test_bits_depend_on_neither_the_run_nor_the_threads(rank, size):
    for dtype in FLOATING:
        own = gradients(size, 1_000_003, dtype)[rank]
        results = set()
        for threads in (1, 2, 3, 1):
            torch.set_num_threads(threads)
            results.add(bits(reduced(own)))
        assert len(results) == 1


@pytest.mark.ranks(4)
def test_nearly_cancelling_inputs_stay_bounded(rank, size):
    for remainder in (1e-3, 1e-7, 1e-12, 0):
        inputs = gradients(size, 1000, torch.float64)
        inputs[1] = remainder * inputs[1] - inputs[0]
        assert reduced(inputs[rank]).norm() <= 2 * max(each.norm() for each in inputs)


@pytest.mark.ranks(2)
def test_complex_tensors_count_as_pairs_of_reals(rank):
    tensor = torch.tensor([1 + rank * 1j])
    assert reduced(tensor).item() == 1.25 + 0.75j
    grouped_all_reduce([tensor], op=ADASUM)
    assert tensor.item() == 1.25 + 0.75j


@pytest.mark.ranks(2)
def test_unsupported_tensors_are_refused_before_anything_is_sent(rank):
    with in_turn(rank):
        for tensor, kind in [
            (torch.ones(2, dtype=torch.int64), "int64"),
            (torch.ones(2, dtype=torch.bool), "bool"),
            (torch.ones(2).to(torch.float8_e5m2), "float8_e5m2"),
            (torch.ones(2).to_sparse(), "sparse"),
        ]:
            message = f"takes dense float16, bfloat16, float32, float64 and complex .* is {kind}"
            with pytest.raises(TypeError, match=message):
                dist.all_reduce(tensor, op=ADASUM)
            with pytest.raises(TypeError, match=message):
                grouped_all_reduce([torch.ones(2), tensor], op=ADASUM)
        with pytest.raises(ValueError, match="reduce cannot take op=ADASUM"):
            dist.reduce(torch.ones(2), 0, op=ADASUM)
    assert reduced(torch.tensor([1.0, rank])).tolist() == [1.25, 0.75]


@pytest.mark.ranks(2)
def test_parameters_and_inference_tensors(rank):
    parameter = torch.nn.Parameter(torch.tensor([[1.0, 0], [rank, 0]]).t())
    with torch.inference_mode():
        frozen = parameter.clone()
    for tensor in (parameter, frozen):
        grouped_all_reduce([tensor], op=ADASUM)
        assert tensor.tolist() == [[1.25, 0.75], [0, 0]]


@pytest.mark.ranks(2, 5)
@pytest.mark.parametrize(("kind", "limit"), [("bucket", 1.1), ("list", 2.1), ("strided", 2.1)])
def test_scratch_memory_is_bounded_and_reused(kind, limit):
    bucket = torch.randn(16, 256, 512)
    layers = {
        "bucket": list(bucket),
        "list": [layer.clone() for layer in bucket],
        "strided": [layer.t() for layer in bucket],
    }[kind]
    grouped_all_reduce(layers, op=ADASUM)
    first = backend_of(None).scratch_bytes()
    grouped_all_reduce(layers, op=ADASUM)
    assert 0 < first <= limit * bucket.nbytes
    assert backend_of(None).scratch_bytes() == first


@pytest.mark.transports("shared")
@pytest.mark.ranks(2, backend="gloo")
def test_stock_gloo_refuses_the_op_and_never_sums():
    tensor = torch.ones(2)
    with pytest.raises((RuntimeError, ValueError, TypeError)):
        dist.all_reduce(tensor, op=ADASUM)
    assert tensor.tolist() == [1, 1]


def test_the_op_compares_copies_and_pickles():
    assert pickle.loads(pickle.dumps(ADASUM)) is ADASUM
    assert copy.deepcopy({"op": ADASUM}) == {"op": ADASUM}
    assert ADASUM in [dist.ReduceOp.SUM, dist.ReduceOp(dist.ReduceOp.AVG), ADASUM]
    assert ADASUM not in [dist.ReduceOp.SUM, dist.ReduceOp(dist.ReduceOp.AVG), None]

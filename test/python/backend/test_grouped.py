import contextlib
import functools
import re
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from support.reference import FLOATING, assert_adasum, bits, gradients, in_turn
from torch_adasum import ADASUM, grouped_all_reduce

OPS = {
    "SUM": lambda stack: stack.sum(0),
    "AVG": lambda stack: stack.mean(0),
    "MIN": lambda stack: stack.amin(0),
    "MAX": lambda stack: stack.amax(0),
    "PRODUCT": lambda stack: stack.prod(0),
}
INTEGRAL = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("op", OPS)
def test_mixed_shapes_strides_and_dtypes(rank, size, op):
    shapes = [(), (0,), (7, 3), (300, 301)]
    inputs = [gradients(size, shape, dtype) for dtype in FLOATING for shape in shapes]
    tensors = [each[rank].clone() for each in inputs]
    tensors[2] = tensors[2].t().contiguous().t()
    grouped_all_reduce(tensors, getattr(ReduceOp, op), prescale_factor=-0.5, postscale_factor=3)
    for tensor, each in zip(tensors, inputs, strict=True):
        expected = 3 * OPS[op](-0.5 * torch.stack(each).double())
        torch.testing.assert_close(tensor, expected.to(tensor.dtype))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("op", ["SUM", "MIN", "MAX", "PRODUCT"])
def test_integers_and_booleans(rank, size, op):
    stack = torch.randint(0, 3, (size, 500), generator=torch.Generator().manual_seed(0))
    tensors = [stack[rank].to(dtype, copy=True) for dtype in INTEGRAL]
    grouped_all_reduce(tensors, getattr(ReduceOp, op), postscale_factor=2)
    for tensor in tensors:
        assert torch.equal(tensor.long(), 2 * OPS[op](stack))
    flags = stack[rank].bool()
    grouped_all_reduce([flags], getattr(ReduceOp, op))
    assert bits(flags) == bits(OPS[op](stack).bool())


@pytest.mark.ranks(3)
@pytest.mark.transports("shared", "gloo")
def test_grouped_and_standard_calls_agree_on_every_op_and_dtype(rank):
    def outcome(reduce, tensor):
        try:
            reduce(tensor)
        except (TypeError, ValueError):  # torch raises the second, for complex tensors
            return "refused"
        return tensor.view(torch.uint8).tolist()

    ops = [getattr(ReduceOp, name) for name in [*OPS, "BAND", "BOR", "BXOR"]]
    others = [torch.bool, torch.uint16, torch.uint32, torch.uint64, torch.complex64]
    values = torch.randint(0, 5, (40,), generator=torch.Generator().manual_seed(rank))
    refused = 0
    for op in [*ops, ADASUM, dist._make_nccl_premul_sum(0.5)]:
        for dtype in [*FLOATING, *INTEGRAL, *others, torch.float8_e4m3fn, torch.float8_e5m2]:
            standard, grouped = (values.to(dtype, copy=True) for _ in range(2))
            expected = outcome(functools.partial(dist.all_reduce, op=op), standard)
            assert outcome(lambda x, op=op: grouped_all_reduce([x], op), grouped) == expected
            refused += expected == "refused"
    assert refused == 1 + 3 + 3 * 7 + 11 + 9  # AVG; MIN, MAX, PRODUCT; bits; ADASUM; PREMUL_SUM


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.uint64])
def test_the_mean_of_integers_is_rounded_toward_zero(rank, dtype):
    large = 127 if dtype == torch.int8 else torch.iinfo(dtype).max // 3
    inputs = [[large, large, large - 1], [1, 1, 0], [-7, 0, 0] if dtype.is_signed else [7, 0, 0]]
    tensor = torch.tensor([each[rank] for each in inputs], dtype=dtype)
    grouped_all_reduce([tensor], ReduceOp.AVG)
    assert tensor.tolist() == [large - 1, 0, -2 if dtype.is_signed else 2]


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", [torch.complex32, torch.complex64, torch.complex128])
def test_real_and_complex_tensors_are_copied_side_by_side(dtype):
    for op, factor in (ReduceOp.SUM, 2), (dist._make_nccl_premul_sum(2.0), 4):
        tensors = [torch.ones(6, dtype=dtype.to_real())[::2], torch.full((9,), 1 + 2j).to(dtype)]
        grouped_all_reduce(tensors, op)
        assert tensors[0].tolist() == [factor] * 3
        assert tensors[1].to(torch.complex128).tolist() == [factor * (1 + 2j)] * 9


@pytest.mark.ranks(3)
def test_scales_pass_through_adasum(rank, size):
    inputs = gradients(size, 1000)
    tensor = inputs[rank].clone()
    grouped_all_reduce([tensor], ADASUM, prescale_factor=0.25, postscale_factor=8)
    assert_adasum(tensor, [2 * each for each in inputs])


@pytest.mark.ranks(3)
def test_results_do_not_depend_on_timing(rank, size):
    def run(pause):
        groups = [[gradients(size, 5000, seed=g + i)[rank] for i in range(3)] for g in range(6)]
        works = []
        for index, group in enumerate(groups):
            time.sleep(pause * ((rank + index) % 3))
            works.append(
                grouped_all_reduce(group, [ADASUM, ReduceOp.SUM][index % 2], async_op=True)
            )
        for work in reversed(works):
            work.wait()
        return [bits(tensor) for group in groups for tensor in group]

    assert run(0) == run(0.01)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_coalesced_calls_are_the_same_request(rank):
    def layers():
        return [torch.tensor([1.0, rank]), torch.tensor([2.0, 0], dtype=torch.float64)]

    first, second = layers(), layers()
    dist.all_reduce_coalesced(first[:1], op=ADASUM)
    dist.all_reduce_coalesced(first[1:], op=ADASUM, async_op=True).wait()
    with dist._coalescing_manager():
        for tensor in second:
            dist.all_reduce(tensor, op=ADASUM)
    for tensors in (first, second):
        assert [tensor.tolist() for tensor in tensors] == [[1.25, 0.75], [2, 0]]

    masks = [torch.tensor([3 + 3 * rank])]
    dist.all_reduce_coalesced(masks, op=ReduceOp.BXOR)
    assert masks[0].item() == 5


@pytest.mark.ranks(2)
def test_an_empty_list_does_nothing(rank):
    with in_turn(rank):
        assert grouped_all_reduce([]) is None
        work = grouped_all_reduce([], ADASUM, async_op=True)
        assert work.is_completed()
        assert work.get_future().wait() == []
    tensor = torch.ones(1)
    grouped_all_reduce(iter([tensor]))
    assert tensor.item() == 2


@pytest.mark.ranks(2)
def test_bad_lists_are_refused_before_anything_is_sent_or_changed(rank):
    base, whole = torch.ones(4, 4), torch.ones(3, dtype=torch.int32)
    cases = [
        ([base, torch.ones(1, device="meta")], {}, ValueError, "one device.*cpu.*meta"),
        ([base, base], {}, ValueError, "overlaps another"),
        ([base[:3], base[2:]], {}, ValueError, "overlaps another"),
        ([base[:, 0], base[0]], {}, ValueError, "overlaps another"),
        ([base[0].expand(3, 4)], {}, ValueError, "elements of tensor 0 overlap"),
        ([base.view(-1).unfold(0, 4, 2)], {}, ValueError, "elements of tensor 0 overlap"),
        ([base, whole], {"prescale_factor": 0.5}, ValueError, "tensor 1 by 0.5.*int32"),
        ([whole.bool()], {"op": ReduceOp.AVG}, TypeError, "AVG takes dense floating.*is bool"),
        ([base], {"op": ReduceOp.BOR}, TypeError, "integer and bool.*float32"),
        ([base], {"postscale_factor": float("nan")}, ValueError, "finite"),
        ([base], {"op": "sum"}, TypeError, "op must be"),
        ([base, None], {}, TypeError, "item 1 is NoneType"),
        (base, {}, TypeError, "list of tensors"),
    ]
    with in_turn(rank):
        for tensors, arguments, error, message in cases:
            with pytest.raises(error, match=message):
                grouped_all_reduce(tensors, **arguments)
    assert base.eq(1).all()

    grouped_all_reduce([base[:, 0], base[:, 2]])
    assert base.tolist() == [[2, 1, 2, 1]] * 4


USUAL = {"shapes": [(2, 3), (4,)], "dtype": torch.float32, "op": "ADASUM", "scale": 1.0}
DISAGREEMENTS = [
    ({"op": "SUM"}, "the op", "ADASUM", "SUM"),
    ({"dtype": torch.float64}, "the dtype of tensor 0", "float32", "float64"),
    ({"shapes": [(2, 3), (5_000_000,)]}, "the shape of tensor 1", "[4]", "[5000000]"),
    ({"shapes": [(3, 2), (4,)]}, "the shape of tensor 0", "[2, 3]", "[3, 2]"),
    ({"shapes": [(10,)]}, "the number of tensors", "2", "1"),
    ({"scale": 0.5}, "prescale_factor", "1", "0.5"),
]


def disagree(rank, size):
    for change, what, usual, odd in DISAGREEMENTS:
        call = {**USUAL, **change} if rank == size - 1 else USUAL
        tensors = [torch.full(shape, rank + 1.0, dtype=call["dtype"]) for shape in call["shapes"]]
        op = ADASUM if call["op"] == "ADASUM" else ReduceOp.SUM
        with pytest.raises(dist.DistBackendError, match=f"ranks disagree on {what}") as raised:
            grouped_all_reduce(tensors, op, prescale_factor=call["scale"])
        assert re.search(re.escape(usual) + " on ranks? 0", str(raised.value))
        assert f"{odd} on rank {size - 1}" in str(raised.value)
        assert all(tensor.eq(rank + 1).all() for tensor in tensors)

    tensor = torch.eye(size)[rank]
    dist.all_reduce(tensor, op=ADASUM)
    assert tensor.eq(1).all()


@pytest.mark.parametrize(("ranks", "algorithm"), [(2, "tree"), (9, "tree"), (3, "ring")])
def test_ranks_that_disagree_get_an_error_and_can_go_on(workers, ranks, algorithm):
    workers.run(ranks, disagree, {"rank": None, "size": ranks}, algorithm=algorithm)


@pytest.mark.ranks(2)
def test_calls_made_in_different_orders_are_not_paired(rank):
    works = {}
    for name in ["adasum", "sum"] if rank else ["sum", "adasum"]:
        op = ADASUM if name == "adasum" else ReduceOp.SUM
        works[name] = dist.all_reduce(torch.ones(2), op=op, async_op=True)
    for work in works.values():
        with pytest.raises(dist.DistBackendError, match="disagree on the op"):
            work.wait()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("skipped", ["empty", "dtype", "item", "no list", "op", "factor"])
def test_a_call_that_one_rank_skipped_is_not_paired_with_its_next(rank, skipped):
    tensor = torch.ones(2)
    arguments = {
        "empty": ([], ADASUM),
        "dtype": ([tensor.long()], ADASUM),
        "item": ([None], ADASUM),
        "no list": (tensor, ADASUM),
        "op": ([tensor], None),
        "factor": ([tensor], ADASUM, None, False, "2"),
    }
    if rank == 0:
        with (
            pytest.raises(TypeError, match="adasum: ")
            if skipped != "empty"
            else contextlib.nullcontext()
        ):
            grouped_all_reduce(*arguments[skipped])
    with pytest.raises(dist.DistBackendError, match="refused or empty: 0 on rank 1; 1 on rank 0"):
        grouped_all_reduce([torch.ones(2)], ADASUM)


@pytest.mark.ranks(2, timeout=1)
def test_adasum_against_a_receive_names_both_calls_at_the_timeout(rank):
    tensor = torch.ones(2)
    with pytest.raises(
        dist.DistBackendError, match=r"\(ADASUM\) #1 on rank 0; recv from rank 0 on rank 1"
    ):
        dist.recv(tensor, 0) if rank else dist.all_reduce(tensor, op=ADASUM)

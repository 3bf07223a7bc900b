"""all_reduce, reduce and reduce_scatter: every op and dtype, their accuracy, and their bits."""

import functools
import operator

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed.fsdp import fully_shard

from support.reference import FLOATING, assert_same_on_all_ranks, bits, gradients
from torch_adasum import ADASUM, Options

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
ARITHMETIC = {"SUM": operator.add, "PRODUCT": operator.mul, "MIN": min, "MAX": max}
BITWISE = {"BAND": operator.and_, "BOR": operator.or_, "BXOR": operator.xor}


def reduced_in_each_way(own, op, group=None):
    """What all_reduce and reduce give, and this rank's rows from reduce_scatter, put together."""
    rank, size = dist.get_rank(), dist.get_world_size()
    everywhere, at_root, part = own.clone(), own.clone(), own.new_empty(len(own) // size)
    dist.all_reduce(everywhere, op, group)
    dist.reduce(at_root, size - 1, op, group)
    assert rank == size - 1 or bits(at_root) == bits(own)
    dist.broadcast(at_root, size - 1, group)
    dist.reduce_scatter_tensor(part, own, op, group)
    dist.all_gather_into_tensor(scattered := torch.empty_like(own), part, group)
    return everywhere, at_root, scattered


def wrapped(value, dtype):
    lowest, span = torch.iinfo(dtype).min, 1 << torch.iinfo(dtype).bits
    return (value - lowest) % span + lowest


@pytest.mark.ranks(3)
def test_integers_take_every_op(rank, size):
    for dtype in SIGNED + UNSIGNED:
        rows = [(1, 2, 4), (-1, 3, 5), (-7, -9, torch.iinfo(dtype).min)]
        columns = [[wrapped(x, dtype) for x in each] for each in rows]
        own = torch.tensor([each[rank] for each in columns], dtype=dtype)
        for name, fold in (ARITHMETIC | BITWISE | {"AVG": operator.add}).items():
            wanted = [wrapped(functools.reduce(fold, each), dtype) for each in columns]
            if name == "AVG":
                sums = wanted if dtype.itemsize == 8 else map(sum, columns)
                wanted = [abs(each) // size * (1 if each >= 0 else -1) for each in sums]
            for result in reduced_in_each_way(own, getattr(ReduceOp, name)):
                assert result.tolist() == wanted, (dtype, name)


@pytest.mark.ranks(3)
def test_floating_types_take_every_op(rank, size):
    columns = [(1, 2, 3), (-2, 0.5, 3), (0.25, 1, -2)]
    for dtype in [*FLOATING, torch.float8_e4m3fn, torch.float8_e5m2]:
        own = torch.tensor([each[rank] for each in columns]).to(dtype)
        for name, fold in (ARITHMETIC | {"AVG": operator.add}).items():
            wanted = [
                functools.reduce(fold, each) / (size if name == "AVG" else 1) for each in columns
            ]
            for result in reduced_in_each_way(own, getattr(ReduceOp, name)):
                assert result.float().tolist() == wanted, (dtype, name)
    for result in reduced_in_each_way(torch.tensor([1 + 2j * rank] * size), ReduceOp.AVG):
        assert result.tolist() == [1 + 2j] * size


@pytest.mark.ranks(2)
def test_booleans_stay_true(rank):
    flags = torch.tensor([True, rank == 0, False])
    for _ in range(8):
        dist.all_reduce(flags)
    assert flags.view(torch.uint8).tolist() == [1, 1, 0]
    for op, wanted in [(ReduceOp.MIN, [True, False]), (ReduceOp.BXOR, [False, True])]:
        for result in reduced_in_each_way(torch.tensor([True, rank == 0]), op):
            assert result.tolist() == wanted


@pytest.mark.ranks(3, 9)
def test_16_bit_sums_are_rounded_once(rank, size):
    for dtype, large in [(torch.bfloat16, 256), (torch.float16, 2048)]:
        # Added one at a time, or rounded after eight ranks, the ones would not all count.
        own = torch.full((size * 5000,), large if rank == 1 else 1, dtype=dtype)
        for result in reduced_in_each_way(own, ReduceOp.SUM):
            assert result.eq(large + size - 1).all()


@pytest.mark.ranks(5)
@pytest.mark.transports("shared")
@pytest.mark.parametrize("per_node", [None, 2])
def test_bits_depend_on_neither_the_rank_nor_the_transport(rank, size, per_node):
    groups = [
        dist.new_group(pg_options=Options(shared_memory=each, ranks_per_node=per_node))
        for each in (True, False)
    ]
    for length in (size * 3, size * 100_001):
        inputs = gradients(size, length)
        shared, sockets = (reduced_in_each_way(inputs[rank], ReduceOp.AVG, each) for each in groups)
        assert list(map(bits, shared)) == list(map(bits, sockets))
        assert_same_on_all_ranks(*shared)
        for result in shared:
            torch.testing.assert_close(
                result.double(), torch.stack(inputs).double().mean(0), rtol=0, atol=3e-7
            )


@pytest.mark.ranks(2)
def test_each_rank_has_its_own_factor_in_a_premultiplied_sum(rank):
    for factor in (0.5 + rank, torch.tensor([0.5 + rank])):
        for dtype in (torch.float32, torch.bfloat16):
            own = torch.tensor([2, 4 * rank], dtype=dtype)
            for result in reduced_in_each_way(own, dist._make_nccl_premul_sum(factor)):
                assert result.tolist() == [4, 6]
            assert own.tolist() == [2, 4 * rank]


@pytest.mark.ranks(2)
def test_fsdp_may_set_its_divide_factor(rank):
    model = fully_shard(torch.nn.Linear(2, 2, bias=False))
    model.set_gradient_divide_factor(4.0)
    model(torch.tensor([[1.0, 2 * rank]])).sum().backward()
    assert model.weight.grad.full_tensor().tolist() == [[0.5, 0.5]] * 2


@pytest.mark.ranks(2)
def test_lazily_negated_and_conjugated_views_get_their_results(rank):
    def fresh():
        return torch.tensor([1 + 1j, 2 + 3j * rank])

    dist.all_reduce((z := fresh()).conj().imag)
    assert z.tolist() == [1 + 2j, 2 + 3j]
    dist.all_reduce((z := fresh()).conj().imag, ReduceOp.MAX)
    assert z.tolist() == [1 + 1j, 2]
    dist.all_reduce((z := fresh()).conj().imag, ADASUM)
    assert z.imag.tolist() == pytest.approx([1.45, 2.85])
    z = fresh()
    dist.broadcast(z.conj().imag if rank else torch.ones(2), 0)
    assert z.imag.tolist() == ([-1, -1] if rank else [1, 0])
    z = fresh()
    dist.group.WORLD.broadcast(z.conj() if rank else z, 0).wait()
    assert z.tolist() == ([1 - 1j, 2] if rank else [1 + 1j, 2])

    stock = dist.new_group(backend="gloo")  # which still gets resolved inputs
    dist.all_gather_into_tensor(both := torch.zeros(4), fresh().conj().imag, stock)
    assert both.tolist() == [-1, 0, -1, -3]


@pytest.mark.ranks(3)
def test_sparse_tensors_may_have_any_entries(rank, size):
    dense = [torch.zeros(4, 2), torch.eye(4)[:, :2], torch.arange(8.0).view(4, 2)]
    for op, divisor in [(ReduceOp.SUM, 1), (ReduceOp.AVG, size)]:
        tensor = dense[rank].to_sparse(1)
        dist.all_reduce(tensor, op)
        assert tensor.is_coalesced()
        assert torch.equal(tensor.to_dense(), sum(dense) / divisor)
    with pytest.raises(dist.DistBackendError, match="size of dimension 0: 2 on rank 0; 3 on"):
        dist.all_reduce(torch.ones(2 + (rank > 0)).to_sparse())


@pytest.mark.ranks(2)
def test_several_tensors_for_one_rank_are_refused():
    group, own = dist.group.WORLD, [torch.ones(1), torch.ones(1)]
    outputs = [[torch.zeros(1) for _ in range(4)] for _ in own]
    for call in group.allreduce, group.broadcast, lambda inputs: group.allgather(outputs, inputs):
        with pytest.raises(ValueError, match="takes one tensor, but got 2"):
            call(own)

"""Collectives on CUDA tensors run in their order, and none pairs with one that was refused."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from backend import test_order
from support import chains
from support.gpus import ON_GPU, hold_stream, slow_side_streams, use_gpu
from support.signals import late, release
from torch_adasum import ADASUM, grouped_all_reduce

pytestmark = [*ON_GPU, pytest.mark.filterwarnings("ignore::FutureWarning")]


@pytest.mark.ranks(2, transport="gloo")
def test_chains_through_the_host(rank, size):
    use_gpu()
    test_order.run_chains(rank, size, range(15), "cuda")
    test_order.multiply_by_a_sum(rank, "cuda")


@pytest.mark.ranks(2)
def test_chains_over_nccl(rank, size):
    use_gpu()
    for seed in range(16):
        chain = chains.draw(seed, torch.float64, nccl=True)
        tensors = [each.cuda() for each in chains.first_values(rank, size, torch.float64)]
        with slow_side_streams(2):
            for work in chains.start(chain, tensors):
                work.wait()
            chains.check(chain, tensors)


@pytest.mark.ranks(2)
def test_calls_on_other_parts_of_a_buffer_leave_the_stream_free(rank):
    use_gpu()
    for signal in "connected", "go":
        buffer = torch.ones(3, 2, device="cuda")
        if signal == "go":
            late(rank)
        works = [
            dist.all_reduce(row, op, async_op=True)
            for row, op in zip(buffer, [dist.ReduceOp.SUM, ADASUM, dist.ReduceOp.SUM], strict=True)
        ]
        torch.cuda.current_stream().synchronize()
        release(signal)
        for work in works:
            work.wait()
        assert buffer[:, 0].tolist() == [2, 1, 2]


@pytest.mark.ranks(2)
def test_each_call_in_the_coalescing_manager_keeps_its_op(rank):
    use_gpu()
    test_order.mix_ops_in_the_coalescing_manager(rank, "cuda")


def in_a_batch(*tensors):
    group = dist.group.WORLD
    group._start_coalescing(tensors[0].device)
    for each in tensors:
        group.broadcast([each])
    return group._end_coalescing(tensors[0].device)


@pytest.mark.ranks(2)
def test_a_batch_does_not_hide_a_call_on_the_memory_between_its_tensors():
    use_gpu()
    for _ in range(2):  # the first time, the calls wait while they connect
        before, between, after = torch.ones(3, 2, 2, device="cuda")
        with slow_side_streams(50):
            works = [
                grouped_all_reduce([between.t()], async_op=True),
                in_a_batch(before, after),
                dist.all_reduce(between, async_op=True),
            ]
            for work in works:
                work.wait()
            assert between.unique().tolist() == [4]


def all_reduce(tensor):
    return dist.all_reduce(tensor, async_op=True)


# A call, and what makes a tensor that it refuses.
REFUSALS = {
    "coalesced": (
        lambda tensor: dist.all_reduce_coalesced([tensor], async_op=True),
        lambda tensor: tensor[:1].expand(2),
    ),
    "by torch's NCCL backend": (all_reduce, lambda tensor: tensor.repeat(2)[::2]),
    "lazy view": (all_reduce, torch._neg_view),
    "in a batch": (in_a_batch, lambda tensor: tensor.repeat(2)[::2]),
}


@pytest.mark.ranks(2, timeout=3000)
@pytest.mark.parametrize("name", REFUSALS)
def test_a_call_that_one_rank_refuses_is_reported_on_all(rank, name):
    use_gpu()
    call, spoil = REFUSALS[name]
    call(torch.ones(2, device="cuda")).wait()
    torch.cuda.synchronize()
    tensor = torch.ones(2, device="cuda")
    if rank == 0:
        with pytest.raises((ValueError, TypeError)):
            call(spoil(tensor))
        with pytest.raises(dist.DistBackendError, match="after a refused call"):
            call(tensor)
        assert tensor.tolist() == [1, 1]
    else:
        call(tensor).wait()
        torch.cuda.synchronize()
        with pytest.raises(dist.DistBackendError, match="rank 0 refused a call"):
            dist.barrier()


@pytest.mark.ranks(2)
def test_calls_that_all_ranks_refuse_do_no_harm(rank):
    use_gpu()
    for call, spoil in REFUSALS.values():
        with pytest.raises((ValueError, TypeError)):
            call(spoil(torch.ones(2, device="cuda")))
        all_reduce(tensor := torch.ones(2, device="cuda")).wait()
        assert tensor.tolist() == [2, 2]
    hold_stream(2.5 * rank)  # long enough for the watchdog to look for a refusal
    all_reduce(tensor).wait(timedelta(seconds=30))
    assert tensor.tolist() == [4, 4]

"""Work objects and the barrier."""

import gc
import random
import re
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from support.reference import everyones
from support.signals import late, release, store
from torch_adasum import ADASUM, grouped_all_reduce


def exchange(tensor, rank):
    return dist.isend(tensor, 0) if rank else dist.irecv(tensor, 1)


CALLS = {
    "all_reduce(ADASUM)": (
        lambda t, rank: dist.all_reduce(t, op=ADASUM, async_op=True),
        [1.25, 0.75],
    ),
    "grouped_all_reduce": (lambda t, rank: grouped_all_reduce([t], async_op=True), [2, 1]),
    "all_reduce": (lambda t, rank: dist.all_reduce(t, async_op=True), [2, 1]),
    "reduce_scatter": (lambda t, rank: dist.reduce_scatter(t, [+t, +t], async_op=True), [2, 1]),
    "recv": (exchange, [1, 1]),
    "barrier": (lambda t, rank: dist.barrier(async_op=True), [1, 0]),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", CALLS)
def test_a_timeout_in_wait_leaves_the_call_running(rank, name):
    call, expected = CALLS[name]
    tensor = torch.tensor([1.0, rank])
    late(rank)
    work = call(tensor, rank)
    if rank == 0:
        work.synchronize()
        begin = time.monotonic()
        with pytest.raises(
            dist.DistBackendError, match=f"{re.escape(name)} .*did not finish within the 200 ms"
        ):
            work.wait(timedelta(milliseconds=200))
        assert time.monotonic() - begin >= 0.2
        assert not work.is_completed()
        assert not work.get_future().done()
        assert work.exception() is None
        with pytest.raises(RuntimeError, match="no result yet"):
            work.result()
        release()
        # It must get there without wait() to push it.
        while not work.is_completed():
            time.sleep(0.001)
        assert tensor.tolist() == expected
        assert work.get_future().done()
        assert [each.tolist() for each in work.result()] == [expected] * (name != "barrier")
    assert work.wait()
    dist.barrier()


@pytest.mark.ranks(2)
def test_a_failed_work_says_so_everywhere(rank):
    work = dist.all_reduce(torch.ones(1 + rank), op=ADASUM, async_op=True)
    for attempt in (work.wait, work.wait, work.result, work.get_future().wait):
        with pytest.raises(RuntimeError, match="disagree"):
            attempt()
    assert work.is_completed()
    assert isinstance(work.exception(), dist.DistBackendError)


@pytest.mark.ranks(2)
def test_a_callback_may_reduce_again_and_wait(rank):
    def again(future):
        (tensor,) = future.value()
        grouped_all_reduce([tensor])
        return tensor

    late(rank)
    work = dist.all_reduce(torch.tensor([1.0, rank]), op=ADASUM, async_op=True)
    future = work.get_future().then(again)
    release()
    assert future.wait().tolist() == [2.5, 1.5]


@pytest.mark.ranks(2)
def test_callbacks_may_wait_for_queued_work_and_for_futures(rank):
    def twice(future):
        return grouped_all_reduce(future.value(), async_op=True).get_future().wait()

    # Rank 0 has its callbacks in place before anything completes. Rank 1 makes the same calls.
    late(rank)
    tensors = [torch.ones(1), torch.ones(2)]
    first, second = (grouped_all_reduce([tensor], async_op=True) for tensor in tensors)
    if rank == 0:
        futures = [work.get_future().then(twice) for work in (first, second)]
        futures.append(first.get_future().then(lambda _: second.wait()))
        release()
        torch.futures.wait_all(futures)
    else:
        for tensor in tensors:
            grouped_all_reduce([tensor])
    assert [tensor.tolist() for tensor in tensors] == [[4], [4, 4]]


@pytest.mark.ranks(3, timeout=1)
@pytest.mark.parametrize("name", ["barrier", "all_reduce(ADASUM)"])
def test_a_group_timeout_names_the_missing_rank_and_a_new_group_works(rank, size, name):
    shared = store()
    if rank == 1:
        shared.wait(["failed 0", "failed 2"], timedelta(seconds=60))
    else:
        with pytest.raises(
            dist.DistBackendError, match=f"{re.escape(name)} #1 failed. Missing: rank 1 "
        ):
            CALLS[name][0](torch.ones(2), rank).wait()
        with pytest.raises(dist.DistBackendError, match="can no longer be used"):
            dist.barrier()
        shared.set(f"failed {rank}", "")
    dist.destroy_process_group()

    dist.init_process_group("adasum", store=shared.underlying_store, rank=rank, world_size=size)
    tensor = torch.eye(size)[rank]
    dist.all_reduce(tensor, op=ADASUM)
    assert tensor.eq(1).all()


@pytest.mark.ranks(2, timeout=1)
def test_a_receive_may_be_posted_long_before_it_is_waited_for(rank):
    tensor = torch.full((1,), float(rank))
    work = dist.irecv(tensor, 1) if rank == 0 else None
    dist.barrier()
    time.sleep(1.3)
    (work or dist.isend(tensor, 0)).wait()
    assert tensor.item() == 1
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"recv from rank 1 failed.*timed out"):
            dist.recv(tensor, 1)
        release()
    while not store().check(["go"]):
        time.sleep(0.05)


@pytest.mark.ranks(4)
def test_nobody_leaves_a_first_barrier_early(rank):
    for name, group in [("world", None), ("odd", dist.new_group([1, 3]))]:
        if group is None or rank % 2:
            time.sleep(0.2 * (rank == 1))
            store().add(name, 1)
            dist.barrier(group)
            assert store().add(name, 0) == dist.get_world_size(group)
    assert not torch.cuda.is_initialized()


@pytest.mark.ranks(2)
def test_a_barrier_completes_after_earlier_collectives():
    works = [dist.all_reduce(torch.ones(4_000_000), op=ADASUM, async_op=True) for _ in range(3)]
    barrier = dist.barrier(async_op=True)
    barrier.wait()
    assert all(work.is_completed() for work in works)


def barrier_within(seconds):
    options = dist.BarrierOptions()
    options.timeout = timedelta(seconds=seconds)
    dist.group.WORLD.barrier(options).wait()


@pytest.mark.ranks(2, timeout=3000, limit=15)
@pytest.mark.parametrize("earlier", ["all_reduce(ADASUM)", "all_reduce"])
def test_a_barrier_keeps_its_own_timeout_behind_a_call_that_lacks_a_rank(rank, earlier):
    late(rank)
    if rank == 0:
        CALLS[earlier][0](torch.ones(2), rank)
        with pytest.raises(dist.DistBackendError, match=r"barrier #2 failed.*Missing: rank 1"):
            barrier_within(0.2)
        release()


@pytest.mark.ranks(2)
def test_a_barrier_against_another_call_is_an_error_on_both(rank):
    with pytest.raises(dist.DistBackendError, match="ALLREDUCE on rank 0; BARRIER on rank 1"):
        dist.barrier() if rank else dist.all_reduce(torch.ones(1), ADASUM)
    dist.barrier()


@pytest.mark.ranks(3)
def test_monitored_barrier_names_the_missing_rank(rank):
    if torch.__version__ < "2.13":
        pytest.skip("torch offers plugins no monitored barrier before 2.13")
    dist.group.WORLD.monitored_barrier(timedelta(seconds=30))
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"Rank 1 failed to pass|Missing: rank"):
            dist.group.WORLD.monitored_barrier(timedelta(seconds=0.3))
        release()
    store().wait(["go"])


@pytest.mark.ranks(3)
def test_interleaved_async_calls_on_skewed_ranks(rank, size):
    skew = random.Random(rank)
    works, outputs = [], []
    for step in range(100):
        time.sleep(skew.random() / 500)
        gathered, summed = torch.zeros(size), torch.tensor([float(step)])
        unit = step * torch.eye(size)[rank]
        works += [
            dist.all_gather_into_tensor(gathered, torch.tensor([step + rank + 0.0]), async_op=True),
            dist.barrier(async_op=True),
            dist.all_reduce(unit, op=ADASUM, async_op=True),
            dist.all_reduce(summed, async_op=True),
        ]
        outputs.append((gathered, unit, summed))
    for work in works:
        work.wait()
    for step, (gathered, unit, summed) in enumerate(outputs):
        assert gathered.tolist() == [step + peer for peer in range(size)]
        assert unit.tolist() == [step] * size
        assert summed.item() == step * size


@pytest.mark.ranks(2)
@pytest.mark.parametrize("device", [None, torch.device("cpu")], ids=str)
def test_a_coalesced_pair_is_final_after_wait(rank, device):
    tensors = [torch.tensor([1.0, rank]), torch.full((100_000,), rank + 1.0)]
    late(rank)
    with dist._coalescing_manager(device=device, async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    release()
    manager.wait()
    assert tensors[0].tolist() == [2, 1]
    assert tensors[1].eq(3).all()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["all_reduce(ADASUM)", "all_reduce"])
def test_the_caller_may_drop_the_work_and_its_tensors(rank, name):
    call, expected = CALLS[name]
    late(rank)
    tensor = torch.tensor([1.0, rank]).repeat(200_000)
    work = call(tensor, rank)
    if rank == 0:
        del work, tensor
        gc.collect()
        torch.full((400_000,), 9.0)
        release()
    else:
        work.wait()
        assert torch.equal(tensor, torch.tensor(expected).float().repeat(200_000))
    assert everyones(rank) == [0, 1]


@pytest.mark.ranks(2)
def test_a_barriers_timeout_is_recognised_as_on_gloo(rank):
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=r" (Timed out|timeout) "):
            barrier_within(0.2)
        release()
    store().wait(["go"])

"""A failed call's undefined result does not reach the ranks of other groups."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gpu.test_failures import NEVER, die
from support.gpus import ON_GPU, use_gpu
from support.signals import store
from support.training import sgd
from torch_adasum import ADASUM, Options

pytestmark = ON_GPU


def chain(rank, size, options=None):
    """This rank's groups, with the rank before it and the one after. All are connected."""
    use_gpu()
    timeout = timedelta(seconds=NEVER)
    pairs = [
        dist.new_group([low, low + 1], timeout, pg_options=options if low else None)
        for low in range(size - 1)
    ]
    own = pairs[max(rank - 1, 0) : rank + 1]
    for group in own:
        for op in ADASUM, dist.ReduceOp.SUM:
            dist.all_reduce(torch.ones(8, device="cuda"), op, group)
    torch.cuda.synchronize()
    dist.barrier()
    return own


def stay_until_all_have_failed(rank, size):
    """Or a rank's exit would tell the next one."""
    store().set(f"failed {rank}", "")
    store().wait([f"failed {each}" for each in range(1, size)])


def pass_a_gradient_down_a_chain(rank, size, op, transport, host_is_late):
    groups = chain(rank, size, Options(transport=transport))
    weight = nn.Parameter(torch.zeros(8, device="cuda"))
    optimizer, weight.grad = sgd([weight]), torch.ones_like(weight)
    if rank == 0:
        die()

    def step():
        for group in groups:
            dist.all_reduce(weight.grad, op, group)
            if host_is_late:
                torch.cuda.synchronize()
        optimizer.step()

    cause = "Missing: rank 0" if rank == 1 else "A call of another group has failed on rank 0"
    with pytest.raises(dist.DistBackendError, match=cause):
        step()
    assert not weight.any()
    stay_until_all_have_failed(rank, size)


@pytest.mark.parametrize(
    ("size", "op", "transport", "host_is_late"),
    [
        (4, dist.ReduceOp.SUM, "nccl", False),
        (3, ADASUM, "nccl", False),
        (3, dist.ReduceOp.SUM, "nccl", True),
        (3, dist.ReduceOp.SUM, "gloo", False),
    ],
    ids=["two groups away", "ADASUM", "called after the failure", "through the host"],
)
def test_no_rank_steps_on_what_a_failed_call_left(workers, size, op, transport, host_is_late):
    arguments = {"size": size, "op": op, "transport": transport, "host_is_late": host_is_late}
    workers.run(
        size, pass_a_gradient_down_a_chain, {"rank": None, **arguments}, victim=0, timeout=NEVER
    )


def cut_the_first_call_short(rank, way):
    groups, shared = chain(rank, 3), store()
    weight = nn.Parameter(torch.zeros(8, device="cuda"))
    weight.grad = torch.ones_like(weight)
    if rank == 0:  # only late
        shared.wait(["done"])
        return
    if rank == 2:
        time.sleep(3 * (way == "both time out"))  # so that its watchdog has yet to look
        with pytest.raises(dist.DistBackendError):  # noqa: PT012
            dist.all_reduce(weight.grad, group=groups[0])
            sgd([weight]).step()
        assert not weight.any()
        shared.set("done", "")
        return
    if way == "both time out":
        for group in groups:
            group.set_timeout(timedelta(seconds=1))
    dist.all_reduce(weight.grad, group=groups[0])
    time.sleep(1.7 * (way == "both time out"))  # it is still naming ranks when the first has done
    dist.all_reduce(weight.grad, group=groups[1])
    if way == "abort":
        groups[0].abort()
    elif way == "destroy":
        groups[0].set_timeout(timedelta(milliseconds=100))
        dist.destroy_process_group(groups[0])
    shared.wait(["done"])


@pytest.mark.parametrize("way", ["abort", "destroy", "both time out"])
def test_nor_on_what_a_call_left_that_was_cut_short(workers, way):
    workers.run(3, cut_the_first_call_short, {"rank": None, "way": way}, timeout=NEVER)


def see_an_error_of_a_third_group(rank):
    groups, third = chain(rank, 3), dist.new_group([1])
    if rank == 0:
        die()
    if rank == 1:
        third.abort()
        dist.all_reduce(tensor := torch.ones(8, device="cuda"), group=groups[0])
        torch.cuda.synchronize()
        with pytest.raises(dist.DistBackendError, match="aborted"):
            dist.barrier(third)
        with pytest.raises(dist.DistBackendError, match="undefined result"):
            dist.all_reduce(tensor, group=groups[1])


def test_an_unrelated_error_does_not_count_as_having_seen_this_one(workers):
    workers.run(3, see_an_error_of_a_third_group, {"rank": None}, victim=0, timeout=NEVER)


def go_on_after_the_error(rank, told_by, across_hosts):
    if across_hosts:  # where NCCL notices the loss itself
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
    groups = chain(rank, 3)
    if rank == 0:
        die()
    if rank == 1:
        work = dist.all_reduce(torch.ones(8, device="cuda"), group=groups[0], async_op=True)
        work.wait()
        if told_by == "is_success":  # which knows before the stream runs on
            while not work.is_completed():
                time.sleep(0.01)
            assert not work.is_success()
        else:
            torch.cuda.synchronize()
            with pytest.raises(dist.DistBackendError, match="rank 0"):
                work.wait() if told_by == "wait" else dist.barrier(groups[0])
    dist.all_reduce(tensor := torch.ones(8, device="cuda"), group=groups[-1])
    assert tensor.tolist() == [2] * 8


@pytest.mark.parametrize(
    ("told_by", "across_hosts"),
    [("wait", False), ("the next call", False), ("is_success", False), ("is_success", True)],
)
def test_a_program_that_has_seen_the_error_may_use_its_other_groups(workers, told_by, across_hosts):
    arguments = {"rank": None, "told_by": told_by, "across_hosts": across_hosts}
    workers.run(3, go_on_after_the_error, arguments, victim=0, timeout=NEVER)

"""A failed call's undefined result does not reach the ranks of other groups."""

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

    with pytest.raises(dist.DistBackendError, match="rank 0" if rank == 1 else None):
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


def go_on_after_the_error(rank, told_by):
    groups = chain(rank, 3)
    if rank == 0:
        die()
    if rank == 1:
        work = dist.all_reduce(torch.ones(8, device="cuda"), group=groups[0], async_op=True)
        work.wait()
        torch.cuda.synchronize()
        if told_by == "is_success":
            assert not work.is_success()
        else:
            with pytest.raises(dist.DistBackendError, match="rank 0"):
                work.wait() if told_by == "wait" else dist.barrier(groups[0])
    dist.all_reduce(tensor := torch.ones(8, device="cuda"), group=groups[-1])
    assert tensor.tolist() == [2] * 8


@pytest.mark.parametrize("told_by", ["wait", "the next call", "is_success"])
def test_a_program_that_has_seen_the_error_may_use_its_other_groups(workers, told_by):
    arguments = {"rank": None, "told_by": told_by}
    workers.run(3, go_on_after_the_error, arguments, victim=0, timeout=NEVER)

"""Our own NCCL communicators: which there are, their options, and their aborts."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from gpu.test_failures import NEVER, die
from support.gpus import ON_GPU, needs_simulator, simulator, use_gpu
from support.reference import assert_adasum, gradients
from support.signals import store
from torch_adasum import ADASUM, Options

pytestmark = ON_GPU


def ones():
    return torch.ones(100_000, device="cuda")


@needs_simulator
@pytest.mark.ranks(4)
@pytest.mark.parametrize(("per_node", "sizes"), [(4, [4]), (2, [2, 4]), (1, [4]), (3, None)])
def test_messages_inside_a_node_have_its_own_communicator(rank, size, per_node, sizes):
    use_gpu()
    sizes = sizes or ([3, 4] if rank < 3 else [4])
    group = dist.new_group(pg_options=Options(ranks_per_node=per_node))
    inputs = gradients(size, (100_000,))
    simulator.counts()
    dist.all_reduce(tensor := inputs[rank].cuda(), ADASUM, group)
    assert_adasum(tensor, inputs)
    counts = simulator.counts()
    assert counts["nonblocking communicators"] == 1 + counts["communicators with maxCTAs 16"]
    # Pairs take a stage of their own, and then share the next one's dot products too.
    launches = [4, 3] if per_node == 2 else [3] * len(sizes)
    assert [counts[f"NCCL launches on {each} ranks"] for each in sizes] == launches
    assert counts["communicators with maxCTAs 16"] == (sizes != [4] or per_node == 4)
    assert counts["NCCL calls by torch"] == 0


def nccl_options(**config):
    options = dist.ProcessGroupNCCL.Options()
    for name, value in config.items():
        setattr(options.config, name, value)
    return options


@needs_simulator
@pytest.mark.ranks(2)
def test_nccls_options_reach_every_communicator_but_cannot_make_one_block(rank):
    use_gpu()
    group = dist.new_group(pg_options=nccl_options(max_ctas=32, blocking=1))
    simulator.counts()
    dist.all_reduce(ones(), group=group)
    dist.all_reduce(ones(), ADASUM, group)
    (dist.recv if rank else dist.send)(ones(), 1 - rank, group)
    counts = simulator.counts()
    assert counts["communicators with maxCTAs 32"] == counts["nonblocking communicators"] == 3


@needs_simulator
@pytest.mark.ranks(2)
@pytest.mark.parametrize(("given", "expected"), [(None, 3), (5, 5)], ids=["inherited", "given"])
def test_a_split_keeps_nccls_options(given, expected):
    use_gpu()
    parent = dist.new_group(pg_options=nccl_options(max_ctas=3))
    options = given and nccl_options(max_ctas=given)
    child = parent.split_group([0, 1], opts=options, group_name="child")
    simulator.counts()
    child.allreduce([ones()]).wait()
    assert simulator.counts()[f"communicators with maxCTAs {expected}"] == 1
    child.shutdown()


@pytest.mark.ranks(3)
def test_single_messages_need_no_other_rank_and_hold_up_no_collective(rank):
    use_gpu()
    tensor = torch.full((2,), float(rank), device="cuda")
    if rank < 2:
        (dist.recv if rank else dist.send)(tensor, 1 - rank)
    dist.all_reduce(tensor)
    message = dist.irecv(tensor, 0) if rank == 1 else None
    dist.all_reduce(total := ones())
    assert total[0].item() == 3
    if rank == 0:
        dist.send(tensor + 5, 1)
    if message:
        message.wait()
    assert tensor.tolist() == [7 if message else 2] * 2


@pytest.mark.ranks(3)
def test_after_adasum_some_of_the_ranks_may_send_a_batch(rank):
    use_gpu()
    dist.all_reduce(ones(), ADASUM)
    tensor = ones() * rank
    if rank < 2:
        call = dist.isend if rank else dist.irecv
        dist.batch_isend_irecv([dist.P2POp(call, tensor, 1 - rank)])[0].wait()
    assert tensor[0].item() == max(rank, 1)


def keep_two_groups_busy(rank, op):
    """Rank 1 shares the first with rank 0, and dies. Rank 2 shares the second, and lags behind."""
    use_gpu()
    groups = [dist.new_group([0, peer], timedelta(seconds=NEVER)) for peer in (1, 2)]
    own = [group for peer, group in enumerate(groups, 1) if rank in (0, peer)]
    for group in own:
        dist.all_reduce(ones(), op, group)
        if "NCCL_HOSTID" in os.environ:  # NCCL's own error puts all unconfirmed calls in doubt
            dist.barrier(group)
    torch.cuda.synchronize()
    dist.barrier()
    if rank == 1:
        die()
    if rank == 2:
        store().wait(["noticed"])
    tensors = [ones() for _ in own]
    works = [dist.all_reduce(t, op, g, async_op=True) for t, g in zip(tensors, own, strict=True)]
    if rank == 0:
        # The abort cannot end before the other group's kernel has.
        with pytest.raises(dist.DistBackendError, match="Missing: rank 1"):
            works[0].wait(timedelta(seconds=NEVER))
        dist.destroy_process_group(groups[0])
        assert not works[1].is_completed()
        store().set("noticed", "")
    works[-1].wait(timedelta(seconds=NEVER))
    assert tensors[-1].unique().tolist() == [1 if op == ADASUM else 2]


@pytest.mark.parametrize("op", [ADASUM, dist.ReduceOp.SUM], ids=["ADASUM", "SUM"])
def test_of_two_busy_groups_one_may_lose_a_peer_and_the_other_go_on(workers, op):
    workers.run(3, keep_two_groups_busy, {"rank": None, "op": op}, victim=1, timeout=NEVER)


def lose_a_peer_of_two_groups(rank):
    use_gpu()
    os.environ["NCCL_HOSTID"] = f"rank{rank}"
    ours, users = dist.group.WORLD, dist.new_group(timeout=timedelta(seconds=NEVER))
    for group in ours, users:
        dist.all_reduce(ones(), ADASUM, group)
        dist.all_reduce(ones(), group=group)
    torch.cuda.synchronize()
    dist.barrier()
    if rank == 1:
        die()
    works = [dist.all_reduce(ones(), group=group, async_op=True) for group in (ours, users)]
    torch.cuda.synchronize()
    for work in works:
        with pytest.raises(dist.DistBackendError, match="rank 1"):
            work.wait()


def test_two_groups_that_lose_the_same_peer_do_not_wait_for_each_others_abort(workers):
    workers.run(2, lose_a_peer_of_two_groups, {"rank": None}, victim=1, timeout=NEVER)


def lose_a_member_of_a_subgroup(rank):
    use_gpu()
    group = dist.new_group([1, 2], timedelta(seconds=NEVER))
    if rank == 2:
        die()
    if rank == 1:
        with pytest.raises(dist.DistBackendError, match=r"rank 1 .* global ranks are 1, 2$"):
            dist.all_reduce(ones(), group=group)


def test_a_subgroups_error_says_which_global_ranks_it_means(workers):
    workers.run(3, lose_a_member_of_a_subgroup, {"rank": None}, victim=2)


def watch_the_order_of_a_failure(rank):
    use_gpu()
    dist.all_reduce(ones())
    dist.barrier()
    if rank == 1:
        die()
    simulator.counts()
    dist.all_reduce(ones())
    while not simulator.counts()["ncclCommAbort"]:
        time.sleep(0.01)
    assert any(key.endswith("/failed") for key in store().list_keys())


@needs_simulator
def test_a_failure_is_in_the_store_before_nccl_is_aborted(workers):
    workers.run(2, watch_the_order_of_a_failure, {"rank": None}, victim=1, timeout=NEVER)


def lose_a_stranger_in_a_large_group(rank, size):
    use_gpu()
    os.environ["NCCL_HOSTID"] = "one" if rank in (3, 7) else f"rank{rank}"  # where NCCL only spins
    inputs = gradients(size, (5_000,))
    dist.all_reduce(tensor := inputs[rank].cuda(), ADASUM)
    assert_adasum(tensor, inputs)
    if rank == 7:
        dist.send(tensor, 3)
        torch.cuda.synchronize()
        die()
    if rank == 3:
        dist.recv(tensor, 7)
        with pytest.raises(dist.DistBackendError, match="rank 7"):
            dist.irecv(tensor, 7).wait(timedelta(seconds=NEVER))


@needs_simulator
def test_a_message_watches_a_peer_that_the_host_has_no_connection_to(workers):
    arguments = {"rank": None, "size": 9}
    options = {"victim": 7, "timeout": NEVER, "shared_memory": False}
    workers.run(9, lose_a_stranger_in_a_large_group, arguments, **options)

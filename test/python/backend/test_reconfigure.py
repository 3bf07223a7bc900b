"""Torch's reconfigure: a world goes on with other members and connections."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from backend.test_resources import our_threads
from backend.test_waiting import barrier_within
from support.attached import Model, Simulation, adamw, attached_ddp, train
from support.reference import assert_adasum, gradients
from support.signals import store
from torch_adasum import ADASUM, Options, attach

needs_reconfigure = pytest.mark.skipif(torch.__version__ < "2.14", reason="needs torch 2.14")
pytestmark = [needs_reconfigure, pytest.mark.transports("shared", "gloo")]


def start_anew(alone=False, **options):
    """Returns every rank's handle."""
    kept, rank, size = dist.PrefixStore("anew", store()), dist.get_rank(), dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group(
        "adasum",
        store=kept,
        rank=0 if alone else rank,
        world_size=1 if alone else size,
        enable_reconfigure=True,
        **options,
    )
    kept.set(f"handle {rank}", dist._get_reconfigure_handle())
    return [kept.get(f"handle {each}").decode() for each in range(size)]


def reconfigure(uuid, handles, members, **options):
    dist._reconfigure(uuid, [handles[each] for each in members], **options).wait()


def assert_reduces(rank, members, device="cpu"):
    assert (dist.get_rank(), dist.get_world_size()) == (members.index(rank), len(members))
    assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(len(members)))
    inputs = gradients(max(members) + 1, 100_000)
    tensor, total = inputs[rank].clone().to(device), torch.tensor([rank], device=device)
    dist.all_reduce(tensor, ADASUM)
    assert_adasum(tensor.cpu(), [inputs[each] for each in members])
    dist.all_reduce(total)
    assert total.item() == sum(members)
    dist.barrier()


def lose_rank_0(rank, device="cpu"):
    handles = start_anew()
    assert dist._supports_reconfigure()
    dist._reconfigure(1, set(handles)).wait()
    assert_reduces(rank, [0, 1, 2, 3], device)
    if rank == 0:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match="Missing: rank 0 "):
        dist.barrier()
    if rank != 3:
        reconfigure(2, handles, [2, 1])
        assert_reduces(rank, [2, 1], device)
    reconfigure(3, handles, [3, 1, 2])
    assert_reduces(rank, [3, 1, 2], device)


def test_a_world_shrinks_after_a_death_and_grows_again(workers):
    workers.run(4, lose_rank_0, {"rank": None}, victim=0)


@pytest.mark.ranks(2)
def test_no_call_works_before_the_first_members_and_bad_handles_change_nothing(rank):
    handles = start_anew()
    with pytest.raises(dist.DistBackendError, match="no members until it is reconfigured"):
        dist.all_reduce(torch.ones(1))
    reconfigure(1, handles, [0, 1])
    for given, complaint in [
        ([], "own handle"),
        ([handles[1 - rank]], "own handle"),
        (handles * 2, "twice"),
        ([*handles, "gloo:0"], "not the handle"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            dist._reconfigure(2, given)
    assert_reduces(rank, [0, 1])


@pytest.mark.ranks(2)
def test_it_works_after_an_abort_and_after_a_meeting_that_failed(rank):
    handles = start_anew()
    reconfigure(1, handles, [0, 1])
    dist.barrier()
    dist.group.WORLD.abort()
    with pytest.raises(dist.DistError):
        reconfigure(2 + rank, handles, [0, 1], timeout=timedelta(seconds=0.3))
    with pytest.raises(dist.DistBackendError, match="no longer be used"):
        barrier_within(5)
    reconfigure(1, handles, [1, 0])
    assert_reduces(rank, [1, 0])


@pytest.mark.ranks(2)
def test_later_calls_have_the_groups_timeout_and_not_the_meetings(rank):
    handles = start_anew()
    reconfigure(1, handles, [0, 1])
    reconfigure(2, handles, [0, 1], timeout=timedelta(seconds=2))
    time.sleep(2.5 * rank)
    dist.monitored_barrier()


@pytest.mark.ranks(2)
def test_collectives_finish_first_while_receives_fail_and_the_old_threads_end(rank):
    handles = start_anew()
    reconfigure(1, handles, [0, 1])
    offer, total = dist.irecv(torch.ones(1)), torch.ones(1 << 20)
    work = dist.all_reduce(total, async_op=True)
    reconfigure(2, handles, [0, 1])
    assert work.wait()
    assert total.eq(2).all()
    with pytest.raises(dist.DistBackendError):
        offer.wait()
    assert set(our_threads()) <= {"adasum-watchdog"}
    assert_reduces(rank, [0, 1])

    world = dist.group.WORLD
    world.shutdown()
    with pytest.raises(RuntimeError, match="destroyed"):
        reconfigure(3, handles, [0, 1], group=world)


@pytest.mark.ranks(5)
@pytest.mark.transports("shared")
def test_attach_follows_the_members_also_with_a_short_last_block(rank):
    handles = start_anew(alone=True)
    model, optimizer, attachment = attached_ddp(ddp={"find_unused_parameters": True}, tuned_for=2)
    simulation = Simulation(1, tuned_for=2)
    for step, size in enumerate([5, 4, 3, 2, 1]):
        if rank < size:
            reconfigure(step, handles, range(size))
            train(model, optimizer, [step])
            simulation.size = size
            simulation.train([step]).check(model.parameters(), attachment)


@pytest.mark.ranks(2)
@pytest.mark.transports("shared")
def test_what_cannot_change_its_members_is_refused(rank):
    with pytest.raises(RuntimeError, match="enable_reconfigure=True"):
        dist._get_reconfigure_handle()
    reconfigure(1, start_anew(), [0, 1])
    with pytest.raises(ValueError, match="no subgroups"):
        dist.new_group([0, 1])
    model = fully_shard(Model(), mesh=dist.DeviceMesh.from_group(dist.group.WORLD, "cpu"))
    with pytest.raises(ValueError, match="FSDP2"):
        attach(model, adamw(model.parameters()))
    with pytest.raises(ValueError, match="transport='mpi'"):
        start_anew(pg_options=Options(transport="mpi"))
    dist.distributed_c10d._world.group_count = 0  # torch counts a world that it failed to make

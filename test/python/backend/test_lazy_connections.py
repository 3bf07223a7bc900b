"""A large group on NCCL connects two ranks on the host only when they have something to say."""

import os
import signal
import socket
import struct
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from backend.test_forking import start_child
from backend.test_interrupts import pressing_ctrl_c_after_a_call
from support.attached import attached_ddp, train
from support.reference import assert_same_on_all_ranks, everyones
from support.signals import release, store
from torch_adasum import ADASUM
from torch_adasum._group import nccl, sockets

pytestmark = pytest.mark.transports("gloo")
HAS_MONITORED_BARRIER = torch.__version__ >= "2.13"
SIZE = 10
LARGE = 3_000_000  # floats, of which no socket holds so many


def tcp_sockets():
    return set(sockets._tcp_sockets(sockets._inodes()))


def meet(name, ranks=None):
    """Without the group."""
    release(f"{name} {dist.get_rank()}")
    store().wait([f"{name} {each}" for each in ranks or range(dist.get_world_size())])


def on_nccl(timeout=3000, per_host=1, chosen=True):
    """Makes the world anew, as in a job that has GPUs. Returns the sockets that are not its own."""
    rank, size, kept = dist.get_rank(), dist.get_world_size(), store()
    dist.destroy_process_group()
    others = tcp_sockets()
    os.environ["ADASUM_SHARED_MEMORY"] = "on"
    with (
        mock.patch.object(nccl, "is_chosen", return_value=chosen),
        mock.patch.object(socket, "gethostname", return_value=f"host {rank // per_host}"),
    ):
        fresh = dist.PrefixStore("anew", kept)
        dist.init_process_group("adasum", store=fresh, rank=rank, world_size=size)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout))
    return others


def connections(others):
    meet(f"counting {store().add(f'counts {dist.get_rank()}', 1)}")
    count = sum(not each.listens for each in tcp_sockets() - others)
    meet(f"counted {store().add(f'counts {dist.get_rank()}', 1)}")
    return count


@pytest.mark.ranks(SIZE)
def test_a_new_group_connects_each_rank_to_rank_0_alone(rank):
    count = connections(on_nccl())
    assert count in (SIZE - 1, SIZE) if rank == 0 else count in (1, 2)


@pytest.mark.ranks(SIZE)
def test_all_ranks_use_gloo_if_one_has_no_gpu(rank):
    assert connections(on_nccl(chosen=rank != 3)) == SIZE - 1


def peers(others):
    """How many, by the listening ports at the ends of everyone's connections."""
    meet("counting")
    own = tcp_sockets() - others
    (port,) = (each.port for each in own if each.listens)
    called = set()
    for each in own:
        if each.port != port:
            with socket.socket(fileno=os.dup(each.descriptor)) as view:
                called.add(view.getpeername()[1])
    meet("counted")
    return len({it for it, calls in everyones((port, called)) if it in called or port in calls})


@pytest.mark.ranks(18)
def test_training_under_attach_connects_no_rank_to_all(rank):
    others = on_nccl()
    model, optimizer, _ = attached_ddp(ddp={"init_sync": False})  # which goes over NCCL
    train(model, optimizer, range(1))  # as does DDP's broadcast before the second step
    dist.barrier()
    count = peers(others)
    assert rank == 0 or count < 17
    assert_same_on_all_ranks(*model.parameters())


@pytest.mark.ranks(SIZE)
@pytest.mark.parametrize("per_host", [1, 4])
def test_collectives_make_the_connections_that_they_need(rank, per_host):
    on_nccl(per_host=per_host)
    for count in 1, 50_000:
        sent = (SIZE * rank + torch.arange(SIZE)).repeat_interleave(count)
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        assert received.equal((rank + SIZE * torch.arange(SIZE)).repeat_interleave(count))
    dist.all_reduce(tensor := torch.ones(100_000), op=ADASUM)
    assert tensor.allclose(torch.ones(()))
    with pytest.raises(dist.DistBackendError, match=r"\[1\] on ranks 0-4, 6-9; \[2\] on rank 5"):
        dist.all_reduce(torch.ones(1 + (rank == 5)), op=ADASUM)
    if HAS_MONITORED_BARRIER:
        dist.group.WORLD.monitored_barrier(timedelta(seconds=30))


@pytest.mark.ranks(SIZE)
@pytest.mark.parametrize("first", [3, 7])
def test_first_messages_need_no_other_rank_and_do_not_block(rank, first):
    on_nccl()
    kept, idle = store(), [each for each in range(SIZE) if each not in (3, 7)]
    if rank in idle:
        dist.destroy_process_group()
        kept.set(f"left {rank}", "")
        return
    kept.wait([f"left {each}" for each in idle] + ["posted"] * (rank != first))
    peer, sizes = 10 - rank, [LARGE, 0, 5]
    received = [torch.zeros(count) for count in sizes]
    works = [dist.isend(torch.full([n], float(rank)), peer, tag=n) for n in sizes]
    works += [dist.irecv(each, peer, tag=len(each)) for each in reversed(received)]
    release("posted")
    for work in works:
        work.wait()
    assert all(each.eq(peer).all() for each in received)


@pytest.mark.ranks(SIZE)
def test_a_receive_from_any_rank_hears_strangers_and_fails_when_none_is_left(rank):
    on_nccl()
    if rank in (2, 9):
        dist.send(torch.full([LARGE], float(rank)), 5)
    if rank == 5:
        tensor = torch.zeros(LARGE)
        assert {(dist.recv(tensor), tensor[-1].item()) for _ in range(2)} == {(2, 2), (9, 9)}
        with pytest.raises(dist.DistBackendError, match="ranks 0-4, 6-9 have died or disconnected"):
            dist.recv(tensor)


@pytest.mark.ranks(SIZE)
def test_a_message_that_is_too_long_fails_on_both_sides(rank):
    on_nccl()
    with pytest.raises(dist.DistBackendError, match="8 bytes" if rank % 2 else "disconnected"):
        dist.recv(torch.ones(1), rank - 1) if rank % 2 else dist.send(torch.ones(2), rank + 1)


def call_the_dead(rank):
    """Rank 7 has a connection that it made, one that it took, and a listener."""
    on_nccl()
    if rank == 7:
        dist.send(torch.ones(1), 1)
        store().wait(["calling"])
        dist.recv(torch.ones(1), 2)
        store().set("child", str(start_child("fork")))
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 1:
        dist.recv(torch.ones(1), 7)
    if rank == 2:
        work = dist.isend(torch.ones(1), 7)
        release("calling")
        work.wait()
    child = int(store().get("child"))
    try:
        with pytest.raises(dist.DistBackendError, match="Missing: rank 7 "):
            dist.recv(torch.ones(1), 7) if rank in (1, 2, 3) else dist.barrier()
        meet("failed", [each for each in range(SIZE) if each != 7])
    finally:
        if rank == 0:
            os.kill(child, signal.SIGKILL)


def test_a_dead_rank_is_named_by_friends_and_strangers_although_its_child_lives(workers):
    workers.run(SIZE, call_the_dead, {"rank": None}, victim=7)


@pytest.mark.skipif(not HAS_MONITORED_BARRIER, reason="torch offers plugins none before 2.13")
@pytest.mark.ranks(SIZE)
def test_a_monitored_barrier_names_the_rank_that_stays_away(rank):
    on_nccl()
    if rank != 7:
        with pytest.raises(dist.DistBackendError, match="Missing: rank 7 "):
            dist.group.WORLD.monitored_barrier(timedelta(seconds=0.5))
    meet("failed")


@pytest.mark.ranks(SIZE)
def test_ctrl_c_and_abort_end_the_wait_for_a_stranger_who_then_hears_of_it(rank):
    others = on_nccl()
    if rank == 3:
        work = dist.irecv(torch.ones(1), 7)
        with pressing_ctrl_c_after_a_call():
            dist.barrier()
        dist.group.WORLD.abort()
        with pytest.raises(dist.DistBackendError):
            work.wait()
        assert tcp_sockets() <= others
    meet("aborted")
    if rank == 6:
        with pytest.raises(dist.DistBackendError, match="rank 3 has died or disconnected"):
            dist.send(torch.ones(1), 3)


@pytest.mark.ranks(SIZE)
def test_a_caller_without_the_key_is_turned_away(rank):
    others = on_nccl()
    (port,) = (each.port for each in tcp_sockets() - others if each.listens)
    with socket.create_connection(("127.0.0.1", port)) as caller:
        caller.sendall(struct.pack("iiQQq", 0, (rank + 1) % SIZE, 12345, 0, 0))
        assert caller.recv(1) == b""
    assert everyones(rank) == list(range(SIZE))

"""What a group holds: threads, memory, descriptors and the store, and that it lets go of them."""

import ctypes
import gc
import os
import random
import signal
import socket
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from support.signals import late, release, store
from torch_adasum import ADASUM, grouped_all_reduce


def threads():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # it has ended since the listing
            names.append((task / "comm").read_text().strip())
    return names


def our_threads():
    return [name for name in threads() if name.startswith("adasum")]


def kibibytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


@pytest.mark.ranks(2)
def test_20_000_outstanding_messages_take_a_fixed_number_of_threads(rank):
    before = len(threads())
    values = torch.arange(20_000.0) * rank
    late(rank)
    works = [(dist.isend if rank else dist.irecv)(each, 1 - rank) for each in values]
    futures = [work.get_future() for work in works[::10]]
    most = len(threads())
    release()
    torch.futures.wait_all(futures)
    for work in works:
        work.wait()
    assert max(most, len(threads())) - before <= 15
    assert torch.equal(values, torch.arange(20_000.0))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("by", ["wait", "future", "polling"])
def test_outstanding_messages_complete_in_any_order(rank, by):
    tags = list(range(40))
    random.Random(by).shuffle(tags)
    values = torch.zeros(len(tags))
    if rank == 0:
        works = [dist.irecv(values[tag], 1 if tag % 3 else None, tag=tag) for tag in range(40)]
    for tag in tags:
        if rank == 1:
            dist.send(torch.tensor(tag + 1.0), 0, tag=tag)
        else:
            while by == "polling" and not works[tag].is_completed():
                time.sleep(0.001)
            (works[tag].get_future() if by == "future" else works[tag]).wait()
            assert values[tag] == tag + 1
        dist.barrier()  # so that the next has not been sent yet


@pytest.mark.ranks(2)
def test_many_threads_may_each_wait_for_a_message(rank):
    values = torch.zeros(12)
    if rank == 0:
        waiting = [
            threading.Thread(target=dist.recv, args=(values[tag], 1, None, tag))
            for tag in range(len(values))
        ]
        for thread in waiting:
            thread.start()
    for tag in reversed(range(len(values))):
        waiting[tag].join() if rank == 0 else dist.send(torch.tensor(1.0), 0, tag=tag)
        dist.barrier()
    assert values.eq(1 - rank).all()


@pytest.mark.ranks(2)
@pytest.mark.transports("shared", "mpi")
def test_outstanding_collectives_take_a_fixed_number_of_threads(rank):
    before, tensors = len(threads()), torch.ones(600)
    late(rank)
    works = [dist.all_reduce(each, async_op=True) for each in tensors[:300]]
    works += [dist.barrier(async_op=True) for _ in range(300)]
    works += [grouped_all_reduce([each], async_op=True) for each in tensors[300:]]
    futures = [work.get_future().then(lambda _: time.sleep(0.0002)) for work in works]
    most = len(threads())
    release()
    torch.futures.wait_all(futures)
    assert max(most, len(threads())) - before <= 15
    assert tensors.eq(2).all()


@pytest.mark.ranks(2)
@pytest.mark.transports("shared", "mpi")
@pytest.mark.long
def test_200_groups_leak_no_threads_descriptors_or_mappings(rank):
    def use_groups(count):
        for _ in range(count):
            group = dist.new_group()
            dist.all_reduce(torch.ones(50_000), ADASUM, group, async_op=True).wait()
            (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank, group)
            dist.destroy_process_group(group)
        del group
        gc.collect()
        counts = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]
        # Allocators keep anonymous mappings for reuse, so only files count.
        return [*counts, Path("/proc/self/maps").read_text().count(" /")]

    before = use_groups(5)
    assert all(now <= then for now, then in zip(use_groups(200), before, strict=True))


@pytest.mark.ranks(2)
@pytest.mark.transports("shared")
def test_a_group_that_is_never_used_costs_little_memory(rank):
    before = kibibytes("VmRSS")
    groups = [dist.new_group() for _ in range(20)]
    assert kibibytes("VmRSS") - before < 512 * len(groups)
    tensor = torch.tensor([1.0, rank])
    dist.all_reduce(tensor, ADASUM, groups[7])
    assert tensor.tolist() == [1.25, 0.75]


@pytest.mark.ranks(2)
@pytest.mark.transports("shared", "mpi")
@pytest.mark.parametrize("end", ["destroy", "abort"])
def test_the_end_of_a_group_frees_the_store(rank, size, end, port):
    outer = store()
    dist.barrier()
    dist.destroy_process_group()

    kept = []
    for attempt in range(2):
        address = f"tcp://127.0.0.1:{port}"
        dist.init_process_group("adasum", address, rank=rank, world_size=size)
        tensor = torch.ones(1)
        dist.all_reduce(tensor, group=dist.new_group(backend="gloo"))
        work = grouped_all_reduce([tensor], async_op=True)
        assert work.wait()
        assert tensor.item() == 4
        kept += [work, dist.group.WORLD._get_backend(torch.device("cpu"))]
        outer.set(f"done {attempt} {rank}", "")
        outer.wait([f"done {attempt} {1 - rank}"])
        (dist.destroy_process_group if end == "destroy" else c10d._abort_process_group)()
        if rank == 0:
            socket.create_server(("127.0.0.1", port)).close()  # nobody listens there any more
            outer.set(f"freed {attempt}", "")
        outer.wait([f"freed {attempt}"])


@pytest.mark.ranks(2, timeout=3000, limit=15)
def test_ctrl_c_in_destroy_still_closes_the_group(rank):
    late(rank)
    if rank == 0:
        shared = store()
        work = dist.all_reduce(torch.ones(2), ADASUM, async_op=True)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            dist.destroy_process_group()
        assert our_threads() == []
        with pytest.raises(dist.DistBackendError, match="destroyed"):
            work.wait()
        shared.set("go", "")


@contextmanager
def no_room_for_a_thread():
    """By asking for stacks larger than the address space, since the C library keeps used ones."""
    libc = ctypes.CDLL(None)
    usual, huge = (ctypes.create_string_buffer(128) for _ in range(2))
    libc.pthread_getattr_default_np(usual)
    libc.pthread_attr_init(huge)
    libc.pthread_attr_setstacksize(huge, ctypes.c_size_t(1 << 60))
    libc.pthread_setattr_default_np(huge)
    try:
        yield
    finally:
        libc.pthread_setattr_default_np(usual)


@pytest.mark.ranks(1)
@pytest.mark.transports("shared")
def test_a_thread_that_cannot_start_is_named():
    with no_room_for_a_thread(), pytest.raises(RuntimeError, match=r"adasum-progress .*ulimit"):
        dist.all_reduce(torch.ones(1), async_op=True)


@pytest.mark.ranks(2)
@pytest.mark.transports("shared")
def test_a_future_that_found_no_thread_may_be_asked_for_again(rank):
    late(rank)
    work = dist.all_reduce(torch.ones(1), async_op=True)
    if rank == 0:
        with no_room_for_a_thread(), pytest.raises(RuntimeError, match="thread adasum-callback"):
            work.get_future()
    future = work.get_future()
    release()
    assert future.wait()[0].item() == 2


@pytest.mark.ranks(3)
@pytest.mark.transports("mpi")
def test_a_message_to_a_group_that_has_ended_reaches_no_later_one(rank):
    first = dist.new_group([0, 1])
    if rank == 1:
        dist.destroy_process_group(first)
    dist.barrier()
    if rank == 0:
        dist.send(torch.zeros(1), 1, first)
    dist.barrier()
    second, tensor = dist.new_group([1, 2]), torch.ones(1)
    if rank == 1:  # which has rank 0's place in this group, and so would take that for its own
        works = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.irecv, tensor, 1, second),
                dist.P2POp(dist.isend, torch.full((1,), 2.0), 1, second),
            ]
        )
        assert all(work.wait() for work in works)
        assert tensor.item() == 2
    dist.barrier()

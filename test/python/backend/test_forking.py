"""A rank's child processes: what they see of shared tensors, and that they hide no death."""

import contextlib
import os
import resource
import signal
import socket
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from backend.test_resources import kibibytes
from backend.test_shared_tensors import allocate, attached_with_shared_gradient, is_shared
from backend.test_waiting import CALLS
from support.reference import everyones
from support.signals import late, release
from torch_adasum import ADASUM

pytestmark = pytest.mark.transports("shared")


class Child:
    """Forked now. It runs `check` when asked, or when its parent has gone."""

    def __init__(self, check):
        wait, self.go = os.pipe()
        if (pid := os.fork()) == 0:
            status = 2
            try:
                os.close(self.go)
                os.read(wait, 1)
                status = 0 if check() else 1
            finally:
                os._exit(status)
        os.close(wait)
        self.pid = pid

    def finish(self):
        os.write(self.go, b"!")
        os.close(self.go)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def child_that_compares(*tensors):
    copies = [each.clone() for each in tensors]
    return Child(lambda: all(map(torch.equal, tensors, copies)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_child_keeps_the_gradient_that_it_was_forked_with(rank, kind):
    model, optimizer = attached_with_shared_gradient(kind)
    children = []
    for _ in range(4):
        optimizer.zero_grad(set_to_none=False)
        model(torch.randn(200)).sum().backward()
        optimizer.step()
        (gradient,) = (each.grad for each in model.parameters())
        local = gradient if kind == "ddp" else gradient.to_local()
        children.append(child_that_compares(local))
    assert is_shared(local)
    assert [each.finish() for each in children] == [0] * 4


@pytest.mark.ranks(2)
def test_children_forked_in_a_row_each_see_their_own_moment():
    tensors = [allocate(count).normal_() for count in (20_000, 700_001, 100_000)]
    children = [child_that_compares(*tensors)]
    for tensor in tensors:
        tensor[-1] += 1
        children.append(child_that_compares(*tensors))
    tensors[1] = allocate(50_000).normal_()
    children.append(child_that_compares(*tensors))
    for tensor in tensors:
        tensor.zero_()
    assert [each.finish() for each in children] == [0] * 5


@pytest.mark.ranks(2)
def test_they_share_one_copy_which_the_parent_drops_at_its_next_call():
    tensor = allocate(8 << 20).fill_(1)
    dist.all_reduce(tensor)
    size = tensor.nbytes >> 10
    children = [Child(lambda: tensor[-1] == 2) for _ in range(2)]
    status = Path(f"/proc/{children[0].pid}/smaps_rollup").read_text()
    assert int(status.split("Private_Dirty:")[1].split()[0]) < size / 2
    with_copy = kibibytes("RssAnon")
    dist.all_reduce(tensor)
    assert kibibytes("RssAnon") < with_copy - size / 2
    assert [each.finish() for each in children] == [0, 0]


@pytest.mark.ranks(2)
def test_a_child_without_room_for_a_copy_runs_but_reads_nothing_wrong():
    tensor = allocate(8 << 20).fill_(1)

    def read():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        return tensor[0].item()

    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, ((kibibytes("VmSize") + 8192) << 10, limits[1]))
    children = [Child(lambda: True), Child(read)]
    resource.setrlimit(resource.RLIMIT_AS, limits)
    assert [each.finish() for each in children] == [0, -signal.SIGSEGV]


def start_child(how):
    if how == "exec":  # as os.system() does, it closes no descriptor
        return subprocess.Popen(["sleep", "100"], close_fds=False).pid
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(100)
        signal.pause()
    return child


@contextlib.contextmanager
def rank_0_dies_leaving_a_child(how):
    child = everyones(start_child(how) if dist.get_rank() == 0 else 0)[0]
    dist.barrier()
    if dist.get_rank() == 0:
        dist.recv(torch.ones(1), 1)
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        dist.isend(torch.ones(1), 0).wait()
        yield
    finally:
        os.kill(child, signal.SIGKILL)


def call_the_dead(how):
    with rank_0_dies_leaving_a_child(how), pytest.raises(dist.DistBackendError, match="rank 0"):
        dist.all_reduce(torch.ones(1))


@pytest.mark.transports("shared", "gloo")
@pytest.mark.parametrize("how", ["fork", "exec"])
def test_a_child_does_not_hide_its_parents_death(workers, how):
    workers.run(2, call_the_dead, {"how": how}, timeout=3000, victim=0)


def ask_the_store_of_the_dead(port):
    rank, timeout = dist.get_rank(), timedelta(seconds=3000)
    dist.barrier()
    dist.destroy_process_group()
    store = dist.TCPStore("127.0.0.1", port, 2, rank == 0, timeout)
    dist.init_process_group("adasum", store=store, rank=rank, world_size=2, timeout=timeout)
    with rank_0_dies_leaving_a_child("fork"), pytest.raises(dist.DistNetworkError):
        store.get("what never comes")


def test_nor_that_of_the_store_which_it_served(workers, port):
    workers.run(2, ask_the_store_of_the_dead, {"port": port}, victim=0)


@pytest.mark.ranks(2)
@pytest.mark.transports("gloo")
def test_a_child_keeps_the_users_own_connections():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as client:
            socket.setdefaulttimeout(30)  # under which a socket object changes its descriptor
            dist.barrier(dist.new_group())
            assert Child(lambda: client.send(b"hello")).finish() == 0
            assert os.get_blocking(client.fileno())
        with server.accept()[0] as accepted:
            assert accepted.recv(5) == b"hello"


@pytest.mark.ranks(2)
def test_forked_data_loader_workers_do_no_harm(rank):
    loader = torch.utils.data.DataLoader([torch.tensor([1.0, rank])] * 4, None, num_workers=1)
    for _ in range(2):
        for tensor in loader:
            tensor = tensor.clone()
            dist.all_reduce(tensor, op=ADASUM)
            assert tensor.tolist() == [1.25, 0.75]


@pytest.mark.ranks(2)
@pytest.mark.transports("shared", "gloo")
def test_a_forked_child_cannot_take_its_parents_place(rank):
    def call_in_child(batch):
        for call in CALLS.values():
            with pytest.raises(dist.DistBackendError, match="forked child"):
                call[0](torch.ones(2), rank)
        return batch

    dist.barrier()
    if rank == 0:
        assert list(
            torch.utils.data.DataLoader([7], None, collate_fn=call_in_child, num_workers=1)
        ) == [7]
    dist.all_reduce(tensor := torch.tensor([1.0, rank]), op=ADASUM)
    assert tensor.tolist() == [1.25, 0.75]


@pytest.mark.ranks(2, timeout=3000)
@pytest.mark.transports("shared", "gloo")
def test_a_forked_child_gets_an_error_from_a_work_that_was_pending(rank):
    def wait_in_child(batch):
        assert done.wait()
        assert done.get_future().wait()[0].item() == 2
        for work in pending:
            for wait in work.wait, work.result, work.get_future().wait:
                with pytest.raises(RuntimeError, match="forked child"):
                    wait()
            assert work.is_completed()
            assert "forked child" in str(work.exception())
        return batch

    (done := dist.all_reduce(torch.ones(1), async_op=True)).wait()
    late(rank)
    pending = [call(torch.ones(2), rank) for call, _ in CALLS.values()]
    if rank == 0:
        loader = torch.utils.data.DataLoader([7], None, collate_fn=wait_in_child, num_workers=1)
        assert list(loader) == [7]
    release()
    assert all(work.wait() for work in pending)

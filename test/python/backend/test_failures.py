"""Ranks that die or stall, and the ways out of a wait."""

import contextlib
import os
import resource
import signal
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from backend.test_waiting import CALLS, exchange
from support.launch import python, script, torchrun
from support.signals import late, release, store
from support.training import collectives_so_far
from torch_adasum import ADASUM, Options, grouped_all_reduce


def lose_rank_1(rank, how, calls_it_makes):
    """Five groups at once. Rank 1 goes while its calls are in flight, and the rest make more."""
    # A dead peer must be noticed long before the timeout, which here is beyond the test's limit.
    timeout = timedelta(seconds=3 if how == "stop" else 3000)
    groups = {
        name: dist.new_group(
            timeout=timeout, pg_options=Options(algorithm=algorithm, ranks_per_node=2)
        )
        for name, algorithm in [
            *[(name, name) for name in ("tree", "ring", "hierarchical")],
            *[("grouped", None), ("barrier", None)],
        ]
    }

    def call(name):
        tensor = torch.full((500_000,), 1.0 + 2 * rank * (name == "grouped"))
        if name == "barrier":
            return dist.barrier(groups[name], async_op=True), tensor
        op = dist.ReduceOp.MIN if name == "grouped" else ADASUM
        return grouped_all_reduce([tensor], op, groups[name], async_op=True), tensor

    late(rank, "queued 0")
    late(rank, "queued 2")
    works = {
        name: [call(name) for _ in range(calls_it_makes if rank == 1 else 5)] for name in groups
    }
    if rank == 1:
        time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGSTOP if how == "stop" else signal.SIGKILL)

    release(f"queued {rank}")

    # A new call that meets the failure while it is being handled must name the rank too.
    time.sleep(0.3 if how == "kill" else 3.5)
    with pytest.raises(dist.DistBackendError, match="Missing: rank 1 "):
        call("tree")[0].wait()

    for name, queue in works.items():
        errors = []
        for work, tensor in queue:
            try:
                work.wait()
                assert tensor.eq(1).all()
                assert not errors or name == "barrier"
            except dist.DistBackendError as error:
                errors.append(str(error))
                with pytest.raises(RuntimeError):
                    work.get_future().wait()
        assert len(errors) >= 5 - calls_it_makes
        assert all("Missing: rank 1 " in error and " #" in error for error in errors), errors


@pytest.mark.parametrize("calls_it_makes", [0, 3], ids=["before", "during"])
@pytest.mark.parametrize("how", ["kill", "stop"])
def test_survivors_get_an_error_that_names_the_lost_rank(workers, how, calls_it_makes):
    if workers.transport == "mpi" and how == "kill":
        pytest.skip("mpirun ends the whole job first; test_mpi.py checks that")
    arguments = {"rank": None, "how": how, "calls_it_makes": calls_it_makes}
    workers.run(3, lose_rank_1, arguments, victim=1)


BLOCKING = ["all_reduce(ADASUM)", "all_reduce", "recv", "barrier"]


@pytest.mark.ranks(2, timeout=3000)
@pytest.mark.parametrize("name", BLOCKING)
def test_abort_releases_a_wait(rank, name):
    late(rank)
    shared = store()
    if rank == 0:
        work = CALLS[name][0](torch.ones(2), rank)
        aborter = threading.Timer(0.1, dist.distributed_c10d._abort_process_group)
        aborter.start()
        with pytest.raises(dist.DistBackendError, match="aborted"):
            work.wait()
        aborter.join()
        shared.set("go", "")


def interrupt_the_next_call(then=lambda: None):
    before = collectives_so_far()

    def interrupt():
        while collectives_so_far() == before:
            time.sleep(0.01)
        time.sleep(0.2)  # for it to get as far as its wait
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.3)  # for that wait to look for signals
        then()

    threading.Thread(target=interrupt).start()


@pytest.mark.ranks(2, timeout=3000)
@pytest.mark.parametrize("async_op", [False, True])
def test_ctrl_c_ends_a_wait(rank, async_op):
    dist.barrier()  # only later calls may run on the caller's thread
    late(rank)
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
        interrupt_the_next_call()
        with pytest.raises(KeyboardInterrupt):
            dist.all_reduce(torch.ones(2), op=ADASUM, async_op=async_op).wait()
        dist.group.WORLD.abort()
        release()


@pytest.mark.ranks(2)
def test_a_users_own_signal_handler_runs_after_the_call(rank):
    tensor, seen = torch.tensor([1.0, rank]), []
    before = signal.signal(signal.SIGINT, lambda *_: seen.append(tensor.tolist()))
    dist.barrier()
    late(rank)
    if rank == 0:
        interrupt_the_next_call(then=release)
    dist.all_reduce(tensor, op=ADASUM)
    while rank == 0 and not seen:
        time.sleep(0.01)
    signal.signal(signal.SIGINT, before)
    assert tensor.tolist() == [1.25, 0.75]
    assert rank == 1 or seen == [[1.25, 0.75]]


@pytest.mark.ranks(2)
def test_a_receive_from_anyone_does_not_hold_up_destroy(rank):
    kept = store()
    if rank == 1:  # it stays, or the receive would fail for want of peers
        dist.barrier()
        kept.wait(["destroyed"])
        return
    work = dist.irecv(torch.ones(1))
    dist.barrier()
    dist.destroy_process_group()
    kept.set("destroyed", "")
    with pytest.raises(dist.DistBackendError, match="destroyed"):
        work.wait()


@pytest.mark.ranks(2)
@pytest.mark.transports("shared", "gloo")
def test_a_message_that_has_arrived_does_not_fail_with_its_group(rank):
    tensor = torch.full((1,), float(rank))
    if rank == 0:
        for tag in range(2000):
            dist.irecv(torch.ones(1), 1, tag=1 + tag)
    work = exchange(tensor, rank)
    if rank == 1:
        work.wait()
    dist.all_reduce(torch.ones(1))  # over the same connection, and so behind the message
    if rank == 0:
        store().wait(["go"])
        dist.group.WORLD.abort()
        assert work.wait()
    release()
    assert tensor.item() == 1


@pytest.mark.ranks(2)
def test_a_callback_may_abort_its_group(rank):
    late(rank)
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    aborted = future.then(lambda _: dist.group.WORLD.abort() if rank == 0 else None)
    release()
    aborted.wait()
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="aborted"):
            dist.barrier()


@contextlib.contextmanager
def captured_stderr():
    with tempfile.NamedTemporaryFile() as file:
        saved = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield Path(file.name).read_text
        finally:
            os.dup2(saved, 2)
            os.close(saved)


@pytest.mark.ranks(3, timeout=4)
def test_the_watchdog_warns_of_a_stall_and_names_who_is_missing(rank):
    while rank == 1 and not store().check(["go"]):
        time.sleep(0.01)
    with captured_stderr() as stderr:
        work = dist.all_reduce(torch.ones(1), op=ADASUM, async_op=True)
        while rank == 0 and "timeout" not in stderr() and not work.is_completed():
            time.sleep(0.01)
        if rank == 0:
            release()
            assert "in all_reduce(ADASUM) #1. Missing: rank 1. " in stderr()
        work.wait()


@pytest.mark.ranks(3)
@pytest.mark.transports("shared", "gloo")
def test_a_failed_allocation_on_one_rank_is_an_error_on_all(rank):
    tensor = torch.ones(8000, 8000).t()  # needs a packed copy
    dist.all_reduce(torch.ones(1), op=ADASUM, async_op=True).wait()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if rank == 1:
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        resource.setrlimit(
            resource.RLIMIT_AS, (pages * os.sysconf("SC_PAGESIZE") + (128 << 20), limits[1])
        )
    try:
        with pytest.raises(dist.DistBackendError, match="out of memory" if rank == 1 else "failed"):
            dist.all_reduce(tensor, op=ADASUM)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert tensor.eq(1).all()


@pytest.mark.long
def test_nobody_is_called_missing_when_the_store_goes_with_rank_0(tmp_path, port):
    program = """
        import os, sys, time, torch, torch.distributed as dist
        address = f"tcp://127.0.0.1:{sys.argv[1]}"
        rank = 2 * (os.fork() == 0) + (os.fork() == 0)
        dist.init_process_group("adasum", address, rank=rank, world_size=4)
        dist.barrier()
        time.sleep([0.2, 0, 1.2, 1.2][rank])
        if rank == 0:
            dist.group.WORLD.abort()
            time.sleep(0.3)
            dist.destroy_process_group()
        else:
            try:
                dist.barrier()
            except dist.DistBackendError as error:
                os.write(1, f"{error}\\n".encode())
    """
    errors = python(tmp_path, script(tmp_path, program), port).stdout.splitlines()
    assert len(errors) == 3
    assert not any("Missing" in each for each in errors), errors


@pytest.mark.ranks(3, timeout=3000)
@pytest.mark.transports("shared", "gloo")
def test_abort_is_prompt_although_gloo_was_told_to_connect_lazily(rank):
    os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
    group = dist.new_group(backend="adasum", timeout=timedelta(seconds=3000))
    assert os.environ["TORCH_GLOO_LAZY_INIT"] == "1"
    dist.barrier()
    late(rank)
    group.abort()
    release()


def test_exit_with_a_call_that_can_never_finish_is_prompt(tmp_path):
    program = """
        import torch, torch.distributed as dist, torch_adasum as adasum
        dist.init_process_group("adasum")
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1), op=adasum.ADASUM, async_op=True)
        else:
            try:
                dist.recv(torch.ones(1), 0)
            except dist.DistBackendError as error:
                print(error)
    """
    assert "Missing: rank 0" in torchrun(tmp_path, 2, script(tmp_path, program)).stdout


@pytest.mark.long
def test_a_restarted_job_ends_with_the_weights_of_an_undisturbed_one(tmp_path):
    program = """
        import os, signal, torch, torch.distributed as dist, torch_adasum as adasum
        dist.init_process_group("adasum")
        rank, first_attempt = dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

        def train(checkpoint, die_at=None):
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))
            optimizer, start = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), 0
            if os.path.exists(checkpoint):
                weights, state, start = torch.load(checkpoint)
                model.load_state_dict(weights)
                optimizer.load_state_dict(state)
            ddp = torch.nn.parallel.DistributedDataParallel(model)
            ddp.register_comm_hook(None, adasum.adasum_hook)
            for step in range(start, 6):
                if (step, rank) == (die_at, 1):
                    os.kill(os.getpid(), signal.SIGKILL)
                torch.manual_seed(10 * step + rank)
                optimizer.zero_grad()
                ddp(torch.randn(4, 8)).square().mean().backward()
                optimizer.step()
                if rank == 0:
                    torch.save((model.state_dict(), optimizer.state_dict(), step + 1), checkpoint)
                dist.barrier()
            return start, torch.nn.utils.parameters_to_vector(model.parameters())

        resumed_at, weights = train("disturbed.pt", die_at=3 if first_attempt else None)
        same = torch.equal(weights, train("undisturbed.pt")[1])
        os.write(1, f"resumed at {resumed_at}, same: {same}\\n".encode())
        dist.destroy_process_group()
    """
    result = torchrun(tmp_path, 2, "--max-restarts=1", script(tmp_path, program))
    assert result.stdout == "resumed at 3, same: True\n" * 2

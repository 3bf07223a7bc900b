"""Ranks that die, stall or leave, and errors of NCCL and the device."""

import contextlib
import ctypes
import os
import re
import select
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from backend.test_interrupts import loss_after_a_step, pressing_ctrl_c_after_a_call
from backend.test_losses import call_until_a_loss, in_parts, report, trial
from gpu.test_waiting import CALLS, warm_up, with_late_peer
from support.gpus import (
    ON_GPU,
    hold_stream,
    needs_simulator,
    overwrite_free_memory,
    simulator,
    use_gpu,
)
from support.launch import script, torchrun
from support.signals import late, release, store
from torch_adasum import ADASUM, Options, grouped_all_reduce
from torch_adasum._group.store_server import serve_store

pytestmark = ON_GPU

# Beyond a test's limit, so that only noticing the failure ends it in time.
NEVER = 3000
KINDS = ["all_reduce(ADASUM)", "all_reduce", "recv", "batch"]


def die():
    time.sleep(0.3)  # the others are in their call by then
    os.kill(os.getpid(), signal.SIGKILL)


def run_to_its_end(call, rank):
    work = call(torch.ones(2, device="cuda"), rank)
    work.wait()
    torch.cuda.synchronize()
    work.wait(timedelta(seconds=1))


def lose_rank_1(rank, name, after):
    use_gpu()
    call, _ = CALLS[name]
    if after == "another call":
        dist.broadcast(torch.ones(1, device="cuda"), 0)
        torch.cuda.synchronize()
    if after == "the same call":
        warm_up(call, rank)
    dist.barrier()
    if rank == 1:
        die()
    with pytest.raises(dist.DistBackendError, match="rank 1"):
        run_to_its_end(call, rank)
    with pytest.raises(dist.DistBackendError, match="rank 1"):
        dist.barrier()


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("after", ["no call", "another call", "the same call"])
def test_a_dead_peer_is_an_error_while_nccl_starts_connects_or_runs(workers, name, after):
    arguments = {"rank": None, "name": name, "after": after}
    workers.run(2, lose_rank_1, arguments, victim=1, timeout=NEVER)


def call_on_gpu_until_a_loss(**arguments):
    use_gpu()
    return call_until_a_loss(device="cuda", **arguments)


def trial_on_gpu(workers, seed):
    # Only with blocking_wait does a call's return mean success.
    return trial(workers, seed, call_on_gpu_until_a_loss, longest=200_000, blocking_wait=True)


@pytest.mark.parametrize("seed", [0, 4, 7])
def test_a_loss_at_a_random_moment_is_noticed_and_named(workers, seed):
    trial_on_gpu(workers, seed)


@pytest.mark.soak
@in_parts(150)
def test_so_it_is_in_many_trials(workers, seeds):
    report("GPU", [trial_on_gpu(workers, seed) for seed in seeds])


def lose_a_rank_in_ddps_constructor(rank, victim):
    use_gpu()
    if rank == victim:
        die()
    with pytest.raises(dist.DistBackendError, match=f"rank {victim}"):
        DistributedDataParallel(torch.nn.Linear(2, 2).cuda())


@pytest.mark.parametrize("victim", [0, 2])
def test_a_peer_that_dies_in_ddps_constructor_is_an_error(workers, victim):
    arguments = {"rank": None, "victim": victim}
    workers.run(3, lose_a_rank_in_ddps_constructor, arguments, victim=victim, timeout=NEVER)


def wait_in_vain(rank, name, way_out, connected):
    use_gpu()
    if connected:
        dist.broadcast(torch.ones(1, device="cuda"), 0)
        if name != "all_reduce":  # starts the communicator, and has no message to send
            dist.all_reduce(torch.ones(0, device="cuda"), op=ADASUM)
        else:  # NCCL connects again for a larger size
            dist.all_reduce(torch.ones(1, device="cuda"))
        torch.cuda.synchronize()
        dist.barrier()
    late(rank, "never")
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    if way_out == "timed out":
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
    elif way_out == "aborted":
        threading.Timer(0.5, backend.abort).start()
    else:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    error = dist.DistBackendError if way_out else KeyboardInterrupt
    with pytest.raises(error, match=way_out):
        CALLS[name][0](torch.ones(1 << 20, device="cuda"), rank)
    torch.cuda.synchronize()  # no kernel is left waiting


@pytest.mark.parametrize("name", ["all_reduce(ADASUM)", "all_reduce"])
@pytest.mark.parametrize(
    "way_out", ["timed out", "aborted", None], ids=["timeout", "abort", "ctrl-c"]
)
@pytest.mark.parametrize("connected", [False, pytest.param(True, marks=needs_simulator)])
def test_a_call_that_waits_for_nccl_to_connect_can_be_left(workers, name, way_out, connected):
    """The simulator ends a process that aborts NCCL while another of its threads is inside."""
    arguments = {"rank": None, "name": name, "way_out": way_out, "connected": connected}
    workers.run(2, wait_in_vain, arguments, victim=1, timeout=NEVER)


def python_has_ctrl_c(pythons):
    return ctypes.pythonapi.PyOS_getsig(signal.SIGINT) == pythons


def interrupt_autograds_thread(rank, kind):
    use_gpu()
    loss, _kept = loss_after_a_step(kind, "cuda")
    torch.cuda.synchronize()
    late(rank, "never")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pythons = ctypes.pythonapi.PyOS_getsig(signal.SIGINT)

    def until_the_wait_listens():
        while python_has_ctrl_c(pythons):
            time.sleep(0.01)

    with pressing_ctrl_c_after_a_call(until_the_wait_listens):
        loss.backward()
    assert python_has_ctrl_c(pythons)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("kind", "options"), [("ddp", {"blocking_wait": True}), ("fsdp", {"transport": "gloo"})]
)
def test_ctrl_c_ends_a_backward_pass_that_waits_on_autograds_thread(workers, kind, options):
    arguments = {"rank": None, "kind": kind}
    workers.run(2, interrupt_autograds_thread, arguments, victim=1, timeout=NEVER, **options)


def miss_the_first_adasum_call(rank):
    use_gpu()
    dist.all_reduce(torch.ones(1, device="cuda"))
    torch.cuda.synchronize()
    dist.barrier()
    late(rank, "never")
    dist.group.WORLD.set_timeout(timedelta(seconds=1))
    with pytest.raises(dist.DistBackendError, match="timed out"):
        dist.all_reduce(torch.ones(2, device="cuda"), op=ADASUM)
    torch.cuda.synchronize()


def test_a_first_adasum_call_that_fails_leaves_no_kernel_waiting(workers):
    workers.run(2, miss_the_first_adasum_call, {"rank": None}, victim=1)


def start_anew_with_the_store_on(host, rank):
    server = serve_store("127.0.0.1") if rank == host else None
    ports = [server and server.port]
    dist.broadcast_object_list(ports, host, device=torch.device("cpu"))
    dist.destroy_process_group()
    client = dist.TCPStore("127.0.0.1", ports[0], timeout=timedelta(seconds=NEVER))
    dist.init_process_group("adasum", store=client, rank=rank, world_size=2)
    dist.barrier()
    return server, client


def lose_rank_0_before_nccl_starts(rank):
    use_gpu()
    _server, client = start_anew_with_the_store_on(1, rank)
    if rank == 0:
        die()
    with pytest.raises(dist.DistBackendError, match="Missing: rank 0"):
        dist.all_reduce(torch.ones(1, device="cuda"))
    dist.destroy_process_group()
    assert client.add("still usable", 1) == 1


def test_a_call_that_is_left_behind_does_not_block_the_store(workers):
    workers.run(2, lose_rank_0_before_nccl_starts, {"rank": None}, victim=0)


def lose_the_store_before_nccl_starts(rank):
    use_gpu()
    shared = store()
    shared.set(f"process {rank}", str(os.getpid()))
    _stores = start_anew_with_the_store_on(0, rank)
    if rank == 0:
        die()
    select.select([os.pidfd_open(int(shared.get("process 0")))], [], [])
    with pytest.raises(dist.DistBackendError):
        dist.all_reduce(torch.ones(1, device="cuda"))


def test_a_first_call_does_not_wait_for_a_store_that_has_gone(workers):
    workers.run(2, lose_the_store_before_nccl_starts, {"rank": None}, victim=0)


def never_come(rank, name, watchdog):
    work, _, _ = with_late_peer(name, rank)
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    work.wait()
    dist.group.WORLD.set_timeout(timedelta(milliseconds=100))
    if not watchdog:
        with pytest.raises(dist.DistBackendError, match="did not finish"):
            work.wait(timedelta(seconds=1.5))
        backend.abort()
    torch.cuda.synchronize()
    with pytest.raises(dist.DistBackendError, match="after 100 ms" if watchdog else "aborted"):
        work.wait()


@pytest.mark.parametrize("name", ["all_reduce(ADASUM)", "all_reduce"])
@pytest.mark.parametrize("watchdog", [True, False])
def test_the_watchdog_or_else_abort_frees_a_stream(workers, name, watchdog):
    arguments = {"rank": None, "name": name, "watchdog": watchdog}
    workers.run(2, never_come, arguments, victim=1, watchdog=watchdog)


@needs_simulator
@pytest.mark.ranks(2, timeout=NEVER)
@pytest.mark.parametrize("name", KINDS)
def test_a_network_error_is_reported_as_such(rank, name):
    call, _ = CALLS[name]
    warm_up(call, rank)
    dist.barrier()
    late(rank, "failed")
    if rank == 0:
        work = call(torch.ones(2, device="cuda"), rank)
        work.wait()
        simulator.lose_network()
        torch.cuda.synchronize()
        release("failed")
        with pytest.raises(dist.DistBackendError, match="network error"):
            work.wait()


@needs_simulator
@pytest.mark.ranks(2, timeout=NEVER)
@pytest.mark.parametrize(
    ("name", "failing"),
    [
        ("all_reduce(ADASUM)", "cudaLaunchKernelEx"),
        ("all_reduce(ADASUM)", "ncclSend"),
        ("all_reduce", "ncclAllReduce"),
    ],
)
def test_a_call_that_fails_half_way_is_never_paired_with_the_next(rank, name, failing):
    call, _ = CALLS[name]
    warm_up(call, rank)
    dist.barrier()
    if rank == 0:
        simulator.fail_next(failing)
        simulator.fail_next("ncclCommAbort")  # which must not hide the cause, or end the process
        for _ in range(2):
            with pytest.raises(dist.DistBackendError, match="simulated"):
                call(torch.ones(2, device="cuda"), rank)
    else:
        with pytest.raises(dist.DistBackendError):  # noqa: PT012
            run_to_its_end(call, rank)
            run_to_its_end(CALLS["all_reduce(ADASUM)"][0], rank)


@pytest.mark.ranks(1)
def test_tensors_outlast_a_call_that_fails_with_its_kernels_still_queued():
    use_gpu()
    like = torch.empty(2, device="cuda")
    grouped_all_reduce([torch.ones_like(like)], prescale_factor=2)
    with torch.cuda.stream(torch.cuda.Stream()):  # holds up the group's stream, and not ours
        hold_stream(2.5)  # for longer than an abort is waited for
        grouped_all_reduce([torch.ones_like(like)], async_op=True)
    grouped_all_reduce([torch.ones_like(like)], prescale_factor=2, async_op=True)
    dist.distributed_c10d._abort_process_group()
    filled = [each.fill_(7) for each in overwrite_free_memory(like)]
    torch.cuda.synchronize()
    assert all(each.eq(7).all() for each in filled)


@pytest.mark.ranks(2)
def test_a_devices_first_call_may_meet_a_callback_that_makes_calls(rank):
    use_gpu()
    other, tensor = dist.new_group(), torch.tensor([1.0, rank], device="cuda")
    late(rank)
    first = dist.all_reduce(torch.ones(1), op=ADASUM, async_op=True).get_future()
    done = first.then(lambda _: grouped_all_reduce([torch.ones(1)], group=other))
    release()
    dist.all_reduce(tensor, op=ADASUM)
    done.wait()
    assert tensor.tolist() == [1.25, 0.75]


@pytest.mark.ranks(2)
def test_ranks_that_disagree_get_an_error_and_a_group_that_can_be_aborted(rank):
    use_gpu()
    dist.all_reduce(torch.ones(1, device="cuda"), op=ADASUM)
    shapes = r"\[100\] on rank 0; \[101\] on rank 1"
    with pytest.raises(dist.DistBackendError, match=shapes):  # noqa: PT012
        work = dist.all_reduce(torch.ones(100 + rank, device="cuda"), op=ADASUM, async_op=True)
        work.wait(timedelta(seconds=30))
    with pytest.raises(dist.DistBackendError, match=shapes):
        dist.all_reduce(torch.ones(1), op=ADASUM)
    dist.distributed_c10d._abort_process_group()
    torch.cuda.synchronize()
    assert not dist.is_initialized()


@pytest.mark.ranks(3, timeout=NEVER)
@pytest.mark.parametrize("leaver", [0, 1])
def test_a_rank_may_leave_after_its_last_gather_while_another_is_late(rank, leaver):
    use_gpu()
    os.environ["NCCL_HOSTID"] = f"rank{rank}"  # or NCCL would keep it until all leave
    root, group = 1 - leaver, dist.new_group(pg_options=Options(shared_memory=False))
    own = torch.tensor([rank], device="cuda")
    for delay in 0, 8:
        gathered = [torch.empty_like(own) for _ in range(3)] if rank == root else None
        time.sleep(delay * (rank == 2))
        work = dist.gather(own, gathered, root, group, async_op=True)
        work.wait(timedelta(seconds=30))
    with contextlib.suppress(SystemExit):
        try:
            sys.exit(leaver)  # a failure, for rank 1
        finally:
            dist.destroy_process_group(group)
    assert rank != root or torch.cat(gathered).tolist() == [0, 1, 2]


@pytest.mark.parametrize("ending", ["pass", "dist.destroy_process_group()"])
def test_a_rank_that_raises_exits_without_waiting_for_the_others(tmp_path, ending):
    program = f"""
        import sys, time, torch, torch.distributed as dist
        sys.path.insert(0, {os.path.dirname(os.path.dirname(__file__))!r})
        from support.gpus import use_gpu
        dist.init_process_group("adasum")
        use_gpu()
        dist.all_reduce(torch.ones(1, device="cuda"))
        try:
            time.sleep({NEVER} * dist.get_rank())
            raise ValueError("a bad batch")
        finally:
            {ending}
    """
    result = torchrun(tmp_path, 2, script(tmp_path, program), check=False)
    assert "ValueError: a bad batch" in result.stderr
    assert re.search(r"exitcode *: 1 ", result.stderr)


@needs_simulator
@pytest.mark.ranks(2)
def test_a_healthy_group_is_destroyed_and_not_aborted():
    use_gpu()
    for op in ADASUM, dist.ReduceOp.SUM:
        dist.all_reduce(torch.ones(1, device="cuda"), op)
    simulator.counts()
    dist.destroy_process_group()
    counts = simulator.counts()
    assert (counts["ncclCommDestroy"], counts["ncclCommAbort"]) == (2, 0)


@needs_simulator  # real NCCL may do anything
@pytest.mark.ranks(2)
def test_a_receive_that_is_longer_than_its_send_is_told_to_check_the_sizes(rank):
    use_gpu()
    group = dist.new_group()
    call = dist.irecv if rank else dist.isend
    call(torch.ones(2, device="cuda"), 1 - rank, group).wait(timedelta(seconds=NEVER))
    group.set_timeout(timedelta(milliseconds=200))
    work = call(torch.ones(4 if rank else 2, device="cuda"), 1 - rank, group)
    if rank:
        with pytest.raises(dist.DistBackendError, match="the send and the receive have one size"):
            work.wait(timedelta(seconds=NEVER))
    dist.barrier()

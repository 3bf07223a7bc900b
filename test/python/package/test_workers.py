"""The harness itself: one broken pool must not fail the tests after it."""

import os
import signal
import socket
import threading
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support import global_state, reference
from support import workers as harness


def count_ranks():
    tensor = torch.ones(1)
    dist.all_reduce(tensor)
    return tensor.item(), os.getpid()


def assert_works(pool):
    results = pool.run(2, count_ranks)
    assert [count for count, _ in results.values()] == [2, 2]
    return results[1][1]


@pytest.mark.transports("shared", "mpi")
def test_a_pool_that_is_slow_to_start_or_loses_a_process_starts_again(workers, monkeypatch):
    is_mpi = workers.transport == "mpi"
    pool = harness.MpiWorkers("mpi", 2) if is_mpi else harness.Workers("shared")
    try:
        if is_mpi:
            with monkeypatch.context() as patch:
                patch.setattr(harness, "SECONDS_TO_START", 0.01)
                with pytest.raises(TimeoutError):
                    pool.run(2, count_ranks)
        os.kill(assert_works(pool), signal.SIGKILL)
        wait(pool.connections)
        assert_works(pool)
    finally:
        pool.stop()


def change_settings():
    warnings.filterwarnings("error", "adasum")
    torch.set_default_dtype(torch.float64)
    os.environ["LEFT_BEHIND"] = "1"


def settings():
    errors = [each for each in warnings.filters if each[0] == "error" and "adasum" in str(each)]
    return errors, torch.get_default_dtype(), os.environ.get("LEFT_BEHIND")


def test_no_setting_outlives_the_test_that_changed_it_or_that_forked_the_pool():
    pool, usual = harness.Workers("shared"), ([], torch.float32, None)
    try:
        with global_state.isolated():
            change_settings()
            assert pool.run(1, settings) == {0: usual}
        assert settings() == usual
        pool.run(1, change_settings)
        assert pool.run(1, settings) == {0: usual}
    finally:
        pool.stop()


def leave_a_thread():
    def stay():
        Path("/proc/thread-self/comm").write_text("adasum-left")
        named.set()
        signal.pause()

    named = threading.Event()
    threading.Thread(target=stay, daemon=True).start()
    named.wait()


@pytest.mark.transports("shared")
def test_only_workers_that_keep_a_part_of_a_group_are_replaced(workers):
    first = assert_works(workers)
    assert assert_works(workers) == first
    workers.run(2, leave_a_thread)
    assert assert_works(workers) != first


def test_one_wrong_element_among_millions_is_noticed():
    inputs = reference.gradients(2, 1_000_000, torch.bfloat16)
    result = reference.tree(inputs).bfloat16()
    reference.assert_adasum(result, inputs)
    result[-1] *= 1.25
    with pytest.raises(AssertionError, match=r"1 of 1000000 elements are wrong, first \[999999\]"):
        reference.assert_adasum(result, inputs)


def test_a_reserved_port_stays_taken_before_and_after_its_server(port):
    for _ in range(2):
        with socket.socket() as other, pytest.raises(OSError, match="already in use"):
            other.bind(("127.0.0.1", port))
        socket.create_server(("127.0.0.1", port)).close()


def skip():
    pytest.skip("on purpose")


@pytest.mark.transports("shared")
def test_a_test_that_skips_itself_leaves_a_usable_pool(workers):
    with pytest.raises(pytest.skip.Exception):
        workers.run(2, skip)
    assert_works(workers)


def outlive_the_test(rank):
    path = dist.distributed_c10d._get_default_store().underlying_store.path
    dist.barrier()
    while rank == 1:
        open(path, "a").close()
    return path


@pytest.mark.transports("shared")
def test_a_victim_that_still_uses_the_store_leaves_no_folder_and_a_usable_pool(workers):
    for _ in range(5):
        (path,) = workers.run(2, outlive_the_test, {"rank": None}, victim=1).values()
        assert not os.path.exists(os.path.dirname(path))
    assert_works(workers)

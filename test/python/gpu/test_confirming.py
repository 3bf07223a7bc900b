"""What comes before a step: making sure that the reductions on a stream have succeeded."""

import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from gpu.test_waiting import CALLS, release_soon, warm_up, with_late_peer
from support.gpus import ON_GPU, needs_simulator, simulator
from support.signals import late, release
from torch_adasum import ADASUM
from torch_adasum._group.registry import backend_of

pytestmark = ON_GPU


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", ["all_reduce(ADASUM)", "all_reduce"])
@pytest.mark.parametrize("rely", ["wait", "get_future"])
def test_confirming_waits_only_for_calls_that_a_stream_may_rely_on(rank, call, rely):
    work, _, _ = with_late_peer(call, rank)
    backend_of(None).confirm_calls()
    getattr(work, rely)()
    release_soon()
    backend_of(None).confirm_calls()
    assert work.is_completed()


@pytest.mark.ranks(2)
def test_confirming_raises_if_the_comparison_ends_after_the_kernels(rank):
    warm_up(CALLS["all_reduce(ADASUM)"][0], rank)
    # The same bytes move, so only the comparison can tell.
    tensor = torch.ones((2, 1) if rank else (1, 2), device="cuda")
    work = dist.all_reduce(tensor, ADASUM, async_op=True)

    def wait_and_confirm():
        work.wait()  # which raises if the comparison has already ended
        backend_of(None).confirm_calls()

    with pytest.raises(dist.DistBackendError):
        wait_and_confirm()


@pytest.mark.ranks(2, timeout=3000)
@pytest.mark.parametrize(
    "way_out",
    ["aborted", "timed out", pytest.param("network error", marks=needs_simulator), "ctrl-c"],
)
def test_confirming_never_returns_for_a_call_that_was_cut_short(rank, way_out):
    warm_up(CALLS["all_reduce(ADASUM)"][0], rank)
    dist.barrier()
    late(rank)
    if rank == 1:
        return
    backend = backend_of(None)
    dist.all_reduce(torch.ones(2, device="cuda"), ADASUM)
    if way_out == "aborted":
        threading.Timer(0.1, backend.abort).start()
    elif way_out == "timed out":
        dist.group.WORLD.set_timeout(timedelta(milliseconds=100))
    elif way_out == "network error":
        simulator.lose_network()
    else:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    error = KeyboardInterrupt if way_out == "ctrl-c" else dist.DistBackendError
    with pytest.raises(error, match=None if way_out == "ctrl-c" else way_out):
        backend.confirm_calls()
    backend.abort()
    release()


@pytest.mark.ranks(2)
def test_confirming_returns_once_a_group_has_ended_with_its_calls_done(rank):
    warm_up(CALLS["all_reduce(ADASUM)"][0], rank)
    backend = backend_of(None)
    work = dist.all_reduce(torch.ones(2, device="cuda"), ADASUM, async_op=True)
    work.wait()
    dist.destroy_process_group()
    backend.confirm_calls()
    assert work.exception() is None

"""A random rank is killed or stopped at a random moment, in any call."""

import itertools
import os
import random
import re
import select
import signal
import subprocess
import threading
import time

import pytest
import torch
import torch.distributed as dist

from support.signals import store
from torch_adasum import ADASUM

pytestmark = [
    pytest.mark.transports("shared", "gloo"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]

RANKS = 3
STALL_TIMEOUT = 4


def pass_round(source, target, rank):
    send = dist.P2POp(dist.isend, source, (rank + 1) % RANKS)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, target, (rank - 1) % RANKS)]):
        work.wait()


# Each gets tensors of a row for each rank, and returns what it has filled, and with how many times
# the input's value.
CALLS = {
    "adasum": lambda x, y, rank: (dist.all_reduce(x, ADASUM), x, 1),
    "all_reduce": lambda x, y, rank: (dist.all_reduce(x), x, RANKS),
    "reduce": lambda x, y, rank: (dist.reduce(x, 0), x, 1 if rank else RANKS),
    "broadcast": lambda x, y, rank: (dist.broadcast(y if rank else x, 0), y if rank else x, 1),
    "all_gather": lambda x, y, rank: (dist.all_gather(list(y), x[0]), y, 1),
    "reduce_scatter": lambda x, y, rank: (dist.reduce_scatter(y[0], list(x)), y[0], RANKS),
    "all_to_all": lambda x, y, rank: (dist.all_to_all_single(y, x), y, 1),
    "send": lambda x, y, rank: (pass_round(x, y, rank), y, 1),
    "barrier": lambda x, y, rank: (dist.barrier(), x, 1),
}


def store_is_held():
    """By a rank that was stopped while it had the file's lock. Then nobody can be named."""
    inner = store()
    while isinstance(inner, dist.PrefixStore):
        inner = inner.underlying_store
    return subprocess.run(["flock", "--timeout", "1", inner.path, "true"]).returncode != 0


def call_until_a_loss(rank, name, length, victim, how, delay, device="cpu"):
    """Returns the seconds from the loss to its error, and those that closing took."""
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    x, y = (
        backend.allocate_tensor(RANKS * length, dtype=torch.float32, device=torch.device("cpu"))
        if rank == 1 and device == "cpu"
        else torch.empty(RANKS * length, device=device)
        for _ in range(2)
    )
    x, y = x.view(RANKS, -1), y.view(RANKS, -1)
    dist.barrier()
    lost_at = time.monotonic() + delay
    if rank == victim:
        threading.Timer(delay, os.kill, (os.getpid(), how)).start()
    with pytest.raises(dist.DistBackendError) as error:  # noqa: PT012
        for step in itertools.count(1):
            _, result, factor = CALLS[name](x.fill_(step), y, rank)
            assert result[..., ::97].eq(factor * step).all(), "a wrong success"
    noticed = time.monotonic()
    named = re.findall(r"Missing: (.*?) \(", str(error.value))
    assert named == [f"rank {victim}"] or (not named and store_is_held()), error.value
    dist.group.WORLD.abort() if rank % 2 else None
    dist.destroy_process_group()
    return noticed - lost_at, time.monotonic() - noticed


def trial(workers, seed, function=call_until_a_loss, longest=2_000_000, **options):
    choose = random.Random(seed)
    stops = 1 if workers.transport == "mpi" else 0.2  # its launcher ends a job after a death
    arguments = {
        "rank": None,
        "name": list(CALLS)[seed % len(CALLS)],
        "length": choose.choice([1, 30_000, longest]),
        "victim": choose.randrange(RANKS),
        "how": signal.SIGSTOP if choose.random() < stops else signal.SIGKILL,
        "delay": choose.uniform(0, 0.3),
    }
    # A death must be noticed long before the timeout, which here is beyond the test's limit.
    timeout = STALL_TIMEOUT if arguments["how"] == signal.SIGSTOP else 3000
    times = workers.run(
        RANKS, function, arguments, timeout=timeout, victim=arguments["victim"], **options
    )
    return arguments["how"], *map(max, zip(*times.values(), strict=True))


@pytest.mark.parametrize("seed", range(len(CALLS)))
def test_a_loss_is_noticed_and_named_and_no_result_is_wrong(workers, seed):
    trial(workers, seed)


@pytest.mark.transports("mpi")
def test_so_is_a_stopped_rank_under_mpi(workers):
    trial(workers, seed=0)


def in_parts(trials):
    parts = [range(at, at + 25) for at in range(0, trials, 25)]
    return pytest.mark.parametrize("seeds", parts, ids=str)


def report(label, results):
    deaths = [noticed for how, noticed, _ in results if how == signal.SIGKILL]
    stops = [noticed - STALL_TIMEOUT for how, noticed, _ in results if how == signal.SIGSTOP]
    print(
        f"\n{label}: {len(deaths)} deaths within {max(deaths, default=0):.1f} s, "
        f"{len(stops)} stops within {max(stops, default=0):.1f} s of the timeout, "
        f"closed within {max(closed for *_, closed in results):.1f} s"
    )


@pytest.mark.soak
@in_parts(400)
def test_so_it_is_in_many_trials(workers, seeds):
    report(workers.transport, [trial(workers, seed) for seed in seeds])


@pytest.mark.soak
@pytest.mark.transports("mpi")
@in_parts(50)
def test_so_it_is_in_many_trials_under_mpi(workers, seeds):
    report(workers.transport, [trial(workers, seed) for seed in seeds])


def die_beside_a_busy_rank(rank):
    dist.barrier()
    if rank == 1:
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 2:
        store().wait(["failed"])
        return
    with pytest.raises(dist.DistBackendError, match=r"Missing: rank 1 \("):
        dist.recv(torch.ones(1), 1)
    store().set("failed", "")


def test_a_rank_that_is_only_busy_is_not_named(workers):
    workers.run(3, die_beside_a_busy_rank, {"rank": None}, timeout=3000, victim=1)


def listen_to_anyone(rank):
    dist.barrier()
    if rank == 2:
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 1:
        time.sleep(1.5)
        dist.send(torch.ones(1), 0)
        store().wait(["received"])
        return dist.group.WORLD.abort()
    assert dist.recv(torch.ones(1)) == 1
    store().set("received", "")
    with pytest.raises(dist.DistBackendError, match="Missing: ranks 1, 2 "):
        dist.recv(torch.ones(1))


def test_a_receive_from_any_rank_fails_once_no_peer_is_left(workers):
    workers.run(3, listen_to_anyone, {"rank": None}, timeout=3000, victim=2)


def send_to_the_dead(rank):
    dist.barrier()
    if rank == 1:
        store().set("process", str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)
    # It shows as a zombie before its last thread has ended, which is when its sockets close.
    select.select([os.pidfd_open(int(store().get("process")))], [], [])
    time.sleep(1)  # for Gloo to hear of it
    with pytest.raises(dist.DistBackendError, match="Missing: rank 1"):
        dist.send(torch.ones(100), 1)


def test_a_short_send_to_a_dead_rank_fails(workers):
    workers.run(2, send_to_the_dead, {"rank": None}, victim=1)


def send_past_a_rank_that_died_reading(rank):
    tensor = torch.ones(1 << 18)  # as much as all slots hold
    if rank == 2:
        store().wait(["offered"])
        dist.irecv(tensor, 0)
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 0:
        dist.isend(tensor, 2)
        store().set("offered", "")
        time.sleep(0.2)
    # Rank 2 may have read it all after all. Then only the barrier fails.
    with pytest.raises(dist.DistBackendError, match="Missing: rank 2"):  # noqa: PT012
        (dist.recv if rank else dist.send)(tensor, 1 - rank)
        dist.barrier()


def test_a_dead_rank_holds_up_no_send_to_another(workers):
    workers.run(3, send_past_a_rank_that_died_reading, {"rank": None}, timeout=3000, victim=2)

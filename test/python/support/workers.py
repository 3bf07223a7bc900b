"""Worker processes that live across tests. Each test gets a new process group on them."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import Listener, wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import _redistribute
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

import torch_adasum as adasum
from support import global_state
from support.launch import MPIRUN
from torch_adasum._group import mpi
from torch_adasum._native import C

SECONDS_FOR_A_TEST = 60
SECONDS_TO_START = 120
MOST_MPI_RANKS = 9
EXITING = 4  # the kernel's flag for a thread that is listed a moment longer after its join
TRANSPORTS = {
    "shared": {},
    "gloo": {"ADASUM_SHARED_MEMORY": "off"},
    "mpi": {"ADASUM_TRANSPORT": "mpi"},
}
STAND_IN = """
import multiprocessing.connection, os, sys
worker = multiprocessing.connection.Client(sys.argv[1])
worker.send(dict(os.environ))
worker.poll(None)
"""


def serve(connection, state, mpis_variables):
    global_state.restore(state)  # it was forked in the middle of a test
    if mpis_variables:
        os.environ.update(mpis_variables)
        mpi.rank()  # starting MPI takes all of its ranks
    gc.freeze()  # or each search for a DDP, and each collection, walks all that pytest has imported
    while (job := connection.recv()) is not None:
        try:
            with global_state.isolated(seed=job["rank"]):
                outcome = run_job(**job)
            connection.send((*outcome, has_leftovers()))
        except BaseException as error:
            inside_test = error.__traceback__.tb_next.tb_next
            lines = traceback.format_exception(type(error), error, inside_test)
            connection.send(("failed", "".join(lines), True))


def has_leftovers():
    """Of a group, which would show in a later test that counts threads or segments."""
    names = []
    # A thread of CUDA's stays, and inherits the name of ours if that started it.
    for thread in [] if torch.cuda.is_initialized() else Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            name, _, fields = (thread / "stat").read_text().partition("(")[2].rpartition(")")
            if not int(fields.split()[6]) & EXITING:
                names.append(name)
    for file in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            names.append(os.readlink(file))
    return any(each.startswith(("adasum", "/memfd:adasum")) for each in names)


def forget_meshes():
    """DTensor's caches take an equal mesh of a later test for this one's, whose groups are gone."""
    _clear_sharding_prop_cache()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()


def meet(store, name, rank, size):
    store.set(f"{name} {rank}", "")
    store.wait([f"{name} {peer}" for peer in range(size)])


def run_job(module, name, arguments, rank, size, path, backend, timeout, options, transport):
    function = getattr(importlib.import_module(module), name)
    torch.manual_seed(rank)  # on GPUs too
    torch.set_num_threads(1)
    os.environ.update(TRANSPORTS[transport])
    store = dist.FileStore(path, size)
    if timeout < SECONDS_FOR_A_TEST:  # a short one would run out while a peer still imports
        meet(store, "started", rank, size)
    dist.init_process_group(
        backend,
        store=store,
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
        pg_options=adasum.Options(**options) if options else None,
    )
    # Gloo fails to connect if a peer has already run its test and left.
    meet(store, "connected", rank, size)
    del store
    try:
        outcome = "ok", function(**arguments)
    except pytest.skip.Exception as skip:
        outcome = "skip", str(skip)
    if dist.is_initialized():
        dist.destroy_process_group()
    forget_meshes()
    C.forget_recorded_calls()
    return outcome


class Workers:
    state = None  # of the process before its first test

    def __init__(self, transport):
        self.transport = transport
        self.processes = []
        self.connections = []

    def start(self, size):
        while len(self.processes) < size:
            self.fork()

    def fork(self, mpis_variables=None):
        # Forked, they have torch loaded and pytest's assertion messages for free.
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        arguments = theirs, self.state or global_state.read(), mpis_variables
        self.processes.append(context.Process(target=serve, args=arguments))
        self.processes[-1].start()
        theirs.close()
        self.connections.append(ours)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.connections = [], []

    @contextlib.contextmanager
    def running(self, size):
        """A pool that has broken, in a test, between two or while starting, is started anew."""
        try:
            if wait(self.connections, 0):  # idle workers say nothing, unless they have died
                self.stop()
            self.start(size)
            yield
        except pytest.skip.Exception:
            raise
        except BaseException:
            self.stop()
            raise

    def run(
        self,
        size,
        function,
        arguments=None,
        backend="adasum",
        timeout=60,
        victim=None,
        limit=SECONDS_FOR_A_TEST,
        **options,
    ):
        """Calls `function` on every rank and returns the results by rank.

        The rank `victim` is expected never to return.
        """
        with tempfile.TemporaryDirectory() as folder, self.running(size):
            for rank in range(size):
                own = {"rank": rank} if "rank" in (arguments or {}) else {}
                job = {
                    "module": function.__module__,
                    "name": function.__name__,
                    "arguments": {**(arguments or {}), **own},
                    "rank": rank,
                    "size": size,
                    "path": f"{folder}/store",
                    "backend": backend,
                    "timeout": timeout,
                    "options": options,
                    "transport": self.transport,
                }
                self.connections[rank].send(job)
            results = self.collect([rank for rank in range(size) if rank != victim], limit)
            if victim is not None:  # before the folder goes, since it may still write to the store
                self.stop()
        return results

    def collect(self, ranks, limit):
        results, failures, skip, soiled = {}, [], None, False
        waiting = {self.connections[rank]: rank for rank in ranks}
        deadline = time.monotonic() + limit
        while waiting and (ready := wait(list(waiting), deadline - time.monotonic())):
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    status, results[rank], leftovers = connection.recv()
                    soiled |= leftovers
                except EOFError:
                    status, results[rank] = "failed", "the process died"
                if status == "skip":
                    skip = results[rank]
                if status == "failed":
                    failures.append(f"rank {rank}: {results[rank]}")
                    deadline = min(deadline, time.monotonic() + 1)
        if failures or waiting:
            unfinished = f"unfinished ranks: {sorted(waiting.values())}"
            pytest.fail("\n".join([*failures[:2], unfinished]), pytrace=False)
        if soiled:
            self.stop()
        if skip:
            pytest.skip(skip)
        return results


class MpiWorkers(Workers):
    """One MPI job, of which each test's group is a part.

    MPI knows a rank by its variables. So mpirun starts stand-ins that hand theirs to forked
    workers, which saves each the seconds of importing torch.
    """

    def __init__(self, transport, ranks=MOST_MPI_RANKS):
        super().__init__(transport)
        self.ranks = ranks
        self.launcher = None

    def run(self, size, *arguments, **keywords):
        # Losing a rank ends the job, so that happens in a small one of its own.
        job = MpiWorkers(self.transport, size) if "victim" in keywords else self
        return Workers.run(job, size, *arguments, **keywords)

    def start(self, size):
        if not self.processes:
            try:
                self.launch()
            except TimeoutError:  # a busy machine gets a second try
                self.stop()
                self.launch()

    def launch(self):
        with Listener(family="AF_UNIX", backlog=self.ranks) as listener:
            stand_in = [sys.executable, "-I", "-S", "-c", STAND_IN, listener.address]
            self.launcher = subprocess.Popen([*MPIRUN, "-n", str(self.ranks), *stand_in])
            listener._listener._socket.settimeout(SECONDS_TO_START)
            for _ in range(self.ranks):
                with listener.accept() as stand_in:  # the worker keeps it open, and so alive
                    self.fork(stand_in.recv())

    def stop(self):
        if self.launcher:
            self.launcher.terminate()
        super().stop()
        if self.launcher:
            self.launcher.wait()
        self.launcher = None

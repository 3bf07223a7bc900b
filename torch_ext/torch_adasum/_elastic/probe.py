"""Tells a process that is stopped or cut off from one that is only slow.

Each process serves a store, from a thread that needs no GIL. That thread closes a connection whose
other end has closed, however busy the process is. The kernel of a stopped process still accepts the
connection, and that of a process which has ended refuses it.
"""

import enum
import logging
import socket
import threading

from torch_adasum import _compat
from torch_adasum._native import C

_log = logging.getLogger("torch_adasum")

# For so many seconds a member may be silent. They are counted one at a time, so that a pause of the
# process which asks counts as one.
PATIENCE = 5
_SECONDS_BETWEEN_PROBES = 0.02


class Answer(enum.Enum):
    RUNS = enum.auto()
    SILENT = enum.auto()
    ENDED = enum.auto()


def probe(address: str, seconds: int, stop: threading.Event | None = None) -> Answer:
    host, _, port = address.rpartition(":")
    stop = stop or threading.Event()
    for _ in range(seconds):
        try:
            with socket.create_connection((host, int(port)), timeout=1) as connection:
                connection.shutdown(socket.SHUT_WR)
                connection.recv(1)
            return Answer.RUNS
        except ConnectionRefusedError:
            return Answer.ENDED
        except TimeoutError:
            pause = 0
        except OSError:  # no route, which may pass
            pause = 1
        if stop.wait(pause):
            break
    return Answer.SILENT


class Watch:
    """Aborts the present group once a peer is silent. The transport notices one that has ended."""

    def __init__(self, backend: C.Backend, addresses: dict[int, str]) -> None:
        self._backend, self._addresses = backend, addresses
        self._stop, self._aborting = threading.Event(), threading.Lock()
        if addresses:
            threading.Thread(target=self._run, name="adasum-probe", daemon=True).start()

    def stop(self) -> None:
        """From its return on, the group is left alone."""
        with self._aborting:
            self._stop.set()

    def _run(self) -> None:
        calls = None
        while not self._stop.wait(0.5):
            with self._aborting:
                if self._stop.is_set() or self._backend.closed:
                    return
                before, calls = calls, _compat.c10d.calls_made(self._backend)
            if calls == before:  # while calls go through, all peers run
                self._probe_all()

    def _probe_all(self) -> None:
        for rank, address in self._addresses.items():
            if self._stop.wait(_SECONDS_BETWEEN_PROBES):
                return
            if probe(address, PATIENCE, self._stop) is Answer.SILENT:
                self._abort(rank)

    def _abort(self, rank: int) -> None:
        with self._aborting:
            if not self._stop.is_set() and not self._backend.closed:
                self._stop.set()
                _log.warning("adasum: rank %d has been silent for %d s", rank, PATIENCE)
                self._backend.abort()

"""Torchft's lighthouse, which decides who is in the job.

Each process that is alive sends it heartbeats. When all of those have asked for a *quorum*, it
tells them who has asked, and what each has said.
"""

import atexit
import contextlib
import dataclasses
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from urllib.parse import urlsplit

import torch.distributed as dist

from torch_adasum._elastic.pulse import Pulse
from torch_adasum._group.helper_thread import on_helper
from torch_adasum._group.store_server import serve_store

_VARIABLE = "TORCHFT_LIGHTHOUSE"
_PORT = 29510
_HEARTBEAT_SECONDS = 0.1
_CONNECT_TIMEOUT = timedelta(seconds=30)
# Members may be in a long evaluation, or too few may have started yet.
_QUORUM_TIMEOUT = timedelta(days=1)


@dataclasses.dataclass(frozen=True)
class Report:
    """What a process says when it asks for a quorum."""

    fingerprint: dict[str, str]
    step: int
    lineage: str  # the membership in which it last had the same state as its peers
    whole: bool  # no step has been cut short after its vote
    votes: bool  # for the step. Otherwise it is ready for a new membership.

    @property
    def progress(self) -> tuple[int, bool, str]:
        return self.step, self.whole, self.lineage


@dataclasses.dataclass(frozen=True)
class Quorum:
    name: str  # a later one's is greater
    reports: dict[str, Report]  # by process, oldest first
    stores: dict[str, str]


class Lighthouse:
    def __init__(self, address: str | None, pulse: Pulse) -> None:
        try:
            from torchft.coordination import LighthouseClient  # type: ignore[import-untyped]
        except ImportError as error:
            raise ImportError(
                "adasum: Elastic needs torchft: pip install torchft 'opentelemetry-sdk<1.46'"
            ) from error

        host, port = _host_and_port(address)
        self._url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        try:
            self._store = serve_store(_own_address(host, port))  # any process may become rank 0
            self._client = on_helper(lambda: LighthouseClient(self._url, _CONNECT_TIMEOUT))
        except (OSError, RuntimeError) as error:
            raise self._unreachable() from error
        self.process = f"{time.time_ns():020}-{secrets.token_hex(4)}"
        self._stop, self._pulse, self._asking = threading.Event(), pulse, False
        self._heart = threading.Thread(target=self._beat, name="adasum-heartbeat", daemon=True)
        self._heart.start()
        atexit.register(_stop_heart, self._stop, self._heart)

    def ask(self, report: Report) -> Quorum:
        def call() -> Quorum:
            quorum = self._client.quorum(
                replica_id=self.process,
                timeout=_QUORUM_TIMEOUT,
                address=socket.gethostname(),
                store_address=f"{self._store.host}:{self._store.port}",
                step=report.step,
                world_size=1,
                data=dataclasses.asdict(report),
            )
            members = sorted(quorum.participants, key=lambda each: each.replica_id)
            return Quorum(
                f"{quorum.created.seconds:012}.{quorum.created.nanos:09}",
                {each.replica_id: Report(**each.data) for each in members},
                {each.replica_id: each.store_address for each in members},
            )

        self._asking = True
        try:
            return self._insist(call, retries=not report.votes)
        finally:
            self._pulse.note_progress()
            self._asking = False

    def _insist(self, call: Callable[[], Quorum], retries: bool) -> Quorum:
        failing_since = None
        while True:
            try:
                return on_helper(call)
            except (OSError, RuntimeError) as error:
                failing_since = failing_since or time.monotonic()
                if not retries or time.monotonic() - failing_since > _CONNECT_TIMEOUT.seconds:
                    raise self._unreachable() from error
            time.sleep(_HEARTBEAT_SECONDS)  # it may be restarting

    def leave(self) -> None:
        _stop_heart(self._stop, self._heart)

    def _beat(self) -> None:
        while not self._stop.wait(_HEARTBEAT_SECONDS) and not self._pulse.has_ended():
            if self._asking or self._pulse.is_moving():
                with contextlib.suppress(OSError, RuntimeError):  # the next quorum will tell
                    self._client.heartbeat(self.process, timedelta(seconds=1))

    def _unreachable(self) -> Exception:
        return ConnectionError(f"adasum: the lighthouse at {self._url} does not answer")


def _stop_heart(stop: threading.Event, heart: threading.Thread) -> None:
    """A thread that is in torchft when Python ends would abort the process."""
    stop.set()
    heart.join()


def open_store(quorum: Quorum, process: str, timeout: timedelta) -> dist.Store:
    """A part of that process's store, for this quorum alone."""
    host, _, port = quorum.stores[process].rpartition(":")
    return dist.PrefixStore(quorum.name, dist.TCPStore(host, int(port), timeout=timeout))


def _host_and_port(address: str | None) -> tuple[str, int]:
    text = os.environ.get(_VARIABLE, "") if address is None else address
    if not isinstance(text, str):
        raise TypeError(f"adasum: lighthouse is {text!r}, but must be a string: 'host:{_PORT}'")
    if not (text := text.strip()):
        raise ValueError(
            f"adasum: Elastic needs the address of torchft's lighthouse, in {_VARIABLE} or as "
            "lighthouse="
        )
    with contextlib.suppress(ValueError):
        url = urlsplit(text if "//" in text else f"http://{text}")
        if url.scheme == "http" and url.hostname:
            return url.hostname, url.port or _PORT
    raise ValueError(
        f"adasum: the lighthouse's address is {text!r}, but must be like 'host:{_PORT}'"
    )


def _own_address(lighthouse: str, port: int) -> str:
    """The one from which it reaches the lighthouse."""
    family, *_, address = socket.getaddrinfo(lighthouse, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(address)  # which sends nothing
        return str(route.getsockname()[0])

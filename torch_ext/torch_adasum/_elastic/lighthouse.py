"""Torchft's lighthouse, which decides who is in the job.

Each process that is alive sends it heartbeats. When all of those have asked for a *quorum*, it
tells them who has asked, and what each has said. It also lists, on its status page, every name that
has ever sent a heartbeat. So a note is stored as one heartbeat, with the note for a name.

Anyone who reaches it can do all that, so reports and notes are signed with the job's key.
"""

import contextlib
import dataclasses
import hmac
import http.client
import ipaddress
import json
import os
import re
import secrets
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import torch.distributed as dist

from torch_adasum._elastic.record import Note, Record
from torch_adasum._group.helper_thread import on_helper
from torch_adasum._group.store_server import serve_store

T = TypeVar("T")

_VARIABLE, _JOB, _KEY = "TORCHFT_LIGHTHOUSE", "ADASUM_JOB", "ADASUM_JOB_KEY"
_PORT = 29510
_SECONDS_BETWEEN_TRIES = 0.1
_CONNECT_TIMEOUT = timedelta(seconds=30)
_HEARTBEAT_TIMEOUT = timedelta(seconds=1)
# Members may be in a long evaluation, or too few may have started yet.
QUORUM_TIMEOUT = timedelta(days=1)
_NOTE = re.compile(r"adasum_([\w.:%-]+)_([0-9a-f]{32})")


@dataclasses.dataclass(frozen=True)
class Report:
    """What a process says when it asks for a quorum."""

    fingerprint: dict[str, str]
    step: int
    membership: int  # the last in which it had the same state as its peers, or 0
    whole: bool  # no step has been cut short after its vote
    votes: bool  # for the step. Otherwise it is ready for a new membership.

    @property
    def progress(self) -> tuple[int, bool, int]:
        return self.step, self.whole, self.membership


@dataclasses.dataclass(frozen=True)
class Quorum:
    time: int  # by the lighthouse's clock, in nanoseconds
    reports: dict[str, Report]  # by process, oldest first
    addresses: dict[str, str]  # of their stores
    strangers: list[str]  # processes without the job's key


class Lighthouse:
    def __init__(self, address: str | None) -> None:
        try:
            from torchft.coordination import LighthouseClient  # type: ignore[import-untyped]
        except ImportError as error:
            raise ImportError(
                "adasum: Elastic needs torchft: pip install torchft 'opentelemetry-sdk<1.46'"
            ) from error

        self._host, self._port = host, port = _host_and_port(address)
        self._url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        self.job, self._key = (os.environ.get(name, "").strip() for name in (_JOB, _KEY))
        try:
            own = _own_address(host, port)
            if not self._key and not _is_loopback(own):
                raise ValueError(
                    f"adasum: anyone who reaches the lighthouse at {self._url} could join this job "
                    f"and read or replace its weights. Give all its processes one secret in {_KEY}."
                )
            self._store = serve_store(own)  # any process may become rank 0
            self._client = on_helper(lambda: LighthouseClient(self._url, _CONNECT_TIMEOUT))
        except (OSError, RuntimeError) as error:
            raise self._unreachable() from error
        self.process = f"{time.time_ns():020}-{secrets.token_hex(4)}"
        self.address = f"{own}:{self._store.port}"

    def ask(self, report: Report, each_second: Callable[[], object]) -> Quorum:
        """`each_second` runs while it waits, and may raise."""
        text = json.dumps(dataclasses.asdict(report))

        def call() -> Any:
            return self._client.quorum(
                replica_id=self.process,
                timeout=QUORUM_TIMEOUT,
                address=socket.gethostname(),
                store_address=self.address,
                step=report.step,
                world_size=1,
                data={"report": text, "signature": self._sign(self.process, self.address, text)},
            )

        insist = partial(self._insist, call, retries=not report.votes)
        quorum = on_helper(insist, timedelta(seconds=1), each_second)  # torchft hears no Ctrl-C
        everyone = sorted(quorum.participants, key=lambda each: each.replica_id)
        ours = [each for each in everyone if self._is_ours(each)]
        reports = {each.replica_id: Report(**json.loads(each.data["report"])) for each in ours}
        return Quorum(
            quorum.created.seconds * 10**9 + quorum.created.nanos,
            reports,
            {each.replica_id: each.store_address for each in ours},
            [each.replica_id for each in everyone if each.replica_id not in reports],
        )

    def _is_ours(self, member: Any) -> bool:
        data = member.data if isinstance(member.data, dict) else {}
        expected = self._sign(member.replica_id, member.store_address, data.get("report"))
        if not hmac.compare_digest(ascii(data.get("signature")), ascii(expected)):
            return False
        # Without a key the job is this host's alone, wherever the lighthouse listens.
        return bool(self._key) or _is_loopback(member.store_address.rpartition(":")[0])

    def _sign(self, *parts: object) -> str:
        return hmac.digest(os.fsencode(self._key), json.dumps(parts).encode(), "sha256").hex()[:32]

    def open_store(self, quorum: Quorum, process: str, timeout: timedelta) -> dist.Store:
        """A part of that process's store, for this quorum alone."""
        host, _, port = quorum.addresses[process].rpartition(":")
        store = dist.TCPStore(host, int(port), timeout=timeout)
        return dist.PrefixStore(self._sign(quorum.time), store)

    def beat(self) -> None:
        self._client.heartbeat(self.process, _HEARTBEAT_TIMEOUT)

    def write(self, note: Note, retries: bool = True) -> None:
        text = "_".join(note)
        name = f"adasum_{text}_{self._sign(self.job, text)}"
        self._insist(lambda: self._client.heartbeat(name, _HEARTBEAT_TIMEOUT), retries)

    def read(self) -> Record:
        def status() -> str:
            seconds = _CONNECT_TIMEOUT.total_seconds()
            connection = http.client.HTTPConnection(self._host, self._port, timeout=seconds)
            with contextlib.closing(connection):
                connection.request("GET", "/status")
                return connection.getresponse().read().decode()

        return Record(
            frozenset(
                tuple(text.split("_"))
                for text, signature in _NOTE.findall(self._insist(status))
                if hmac.compare_digest(signature, self._sign(self.job, text))
            )
        )

    def _insist(self, call: Callable[[], T], retries: bool = True) -> T:
        failing_since = None
        while True:
            try:
                return call()
            except (OSError, RuntimeError, http.client.HTTPException) as error:
                failing_since = failing_since or time.monotonic()
                if not retries or time.monotonic() - failing_since > _CONNECT_TIMEOUT.seconds:
                    raise self._unreachable() from error
            time.sleep(_SECONDS_BETWEEN_TRIES)  # it may be restarting

    def _unreachable(self) -> Exception:
        return ConnectionError(f"adasum: the lighthouse at {self._url} does not answer")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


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

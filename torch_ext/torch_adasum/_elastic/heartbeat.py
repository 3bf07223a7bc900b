"""Tells the lighthouse that this process still trains, and in the end that it has left.

One that hangs must not count among the lighthouse's living, since a quorum needs most of those.
"""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable

from torch_adasum import _compat
from torch_adasum._elastic.lighthouse import Lighthouse
from torch_adasum._elastic.record import Note
from torch_adasum._native import C

_SECONDS_BETWEEN_BEATS = 0.1
_SECONDS_OF_A_GAP = 0.5


class Heartbeat:
    def __init__(
        self, lighthouse: Lighthouse, backend: C.Backend, on_leaving: Callable[[bool], None]
    ) -> None:
        """`on_leaving(failed)` runs in stop(), when the group is destroyed, or at exit."""
        self._lighthouse, self._backend, self._on_leaving = lighthouse, backend, on_leaving
        self.note: Note | None = None  # which a lighthouse that has restarted must get again
        self._calls, self._failed, self._had_gap, self._pid = 0, False, False, os.getpid()
        self._moved = self._beaten = time.monotonic()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="adasum-heartbeat", daemon=True)
        self._thread.start()
        atexit.register(self._at_exit)

    def note_progress(self) -> None:
        self._moved = time.monotonic()

    def take_gap(self) -> bool:
        """Whether the others may have counted this process as lost, since the last call."""
        is_late = time.monotonic() - self._beaten > _SECONDS_OF_A_GAP
        had_gap, self._had_gap = self._had_gap, False
        return is_late or had_gap

    def stop(self, failed: bool) -> None:
        self._failed = failed
        self._stop.set()
        self._thread.join()

    def _at_exit(self) -> None:
        """A thread that is in torchft when Python ends would abort the process."""
        if os.getpid() == self._pid:
            failed = hasattr(sys, "last_value")  # an exception that nobody caught
            self.stop(failed)
            if failed:  # the thread may have ended before that was known
                self._on_leaving(failed)

    def _run(self) -> None:
        may_have_restarted = False
        while not self._stop.wait(_SECONDS_BETWEEN_BEATS) and not self._backend.closed:
            if not self._is_moving():
                continue
            try:
                self._lighthouse.beat()
                if may_have_restarted and self.note:
                    self._lighthouse.write(self.note, retries=False)
                may_have_restarted = False
            except (OSError, RuntimeError):  # the next quorum will tell
                may_have_restarted = True
                continue
            if time.monotonic() - self._beaten > _SECONDS_OF_A_GAP:
                self._had_gap = True
            self._beaten = time.monotonic()
        self._on_leaving(self._failed)

    def _is_moving(self) -> bool:
        """Until its peers, waiting for it in a call, would have given up."""
        if (calls := _compat.c10d.calls_made(self._backend)) != self._calls:
            self._calls = calls
            self.note_progress()
        timeout = _compat.c10d.timeout_of_backend(self._backend)
        return time.monotonic() - self._moved < max(timeout.total_seconds(), 2)

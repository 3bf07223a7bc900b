"""Whether this process still trains. One that hangs must not count among the lighthouse's living,
since a quorum needs most of those.
"""

import time

from torch_adasum import _compat
from torch_adasum._native import C


class Pulse:
    def __init__(self, backend: C.Backend) -> None:
        self._backend = backend
        self._calls = 0
        self.note_progress()

    def note_progress(self) -> None:
        self._moved = time.monotonic()

    def has_ended(self) -> bool:
        return self._backend.closed

    def is_moving(self) -> bool:
        """Until its peers, waiting for it in a call, would have given up."""
        if (calls := _compat.c10d.calls_made(self._backend)) != self._calls:
            self._calls = calls
            self.note_progress()
        timeout = _compat.c10d.timeout_of_backend(self._backend)
        return time.monotonic() - self._moved < timeout.total_seconds()

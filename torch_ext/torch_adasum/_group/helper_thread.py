"""For native calls that hear no Ctrl-C, or that a stopped peer can hold up for ever."""

import contextlib
import errno
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def starting(threads: str) -> Iterator[None]:
    """Where the system refuses a thread, neither C++ nor Python says what it was for."""
    try:
        yield
    except RuntimeError as error:
        if str(error) not in (os.strerror(errno.EAGAIN), "can't start new thread"):
            raise
        raise RuntimeError(
            f"adasum: could not start {threads} ({error}). Raise the limit on address space "
            "(ulimit -v) or on threads (ulimit -u, or the cgroup's pids.max)."
        ) from error


def on_helper(
    call: Callable[[], T],
    timeout: timedelta | None = None,
    on_timeout: Callable[[], object] | None = None,
) -> T:
    """Raises TimeoutError, or runs `on_timeout` and waits again.

    After an error or Ctrl-C, `call` is left behind. An executor would join it at exit.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    with starting("a helper thread"):
        threading.Thread(target=run, daemon=True).start()
    while not wait([future], timeout.total_seconds() if timeout else None).done:
        if on_timeout is None:
            raise TimeoutError
        on_timeout()
    return future.result()

"""For native calls that hear no Ctrl-C, or that a stopped peer can hold up for ever."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import TypeVar

T = TypeVar("T")


def on_helper(call: Callable[[], T], timeout: timedelta | None = None) -> T:
    """On Ctrl-C or a TimeoutError, `call` is left behind. An executor would join it at exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([future], timeout.total_seconds() if timeout else None).done:
        raise TimeoutError
    return future.result()

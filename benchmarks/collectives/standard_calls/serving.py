"""A rank's side of the benchmark: it takes a sample whenever it is asked."""

import contextlib
import functools
import time
from multiprocessing.connection import Client


def serve(address, make_call, barrier):
    make_call = functools.lru_cache(maxsize=6)(make_call)
    with Client(address) as driver, contextlib.suppress(EOFError):
        while True:
            *what, repeats = driver.recv()
            call = make_call(*what)
            for _ in range(repeats // 4 + 1):  # the other jobs have had the caches
                call()
            barrier()
            begin = time.perf_counter()
            for _ in range(repeats):
                call()
            driver.send((time.perf_counter() - begin) / repeats)

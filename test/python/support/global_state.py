"""What a test may change for its whole process, and so must not leave to the next one."""

import contextlib
import gc
import logging
import os
import random
import resource
import signal
import socket
import sys
import warnings
from functools import partial

import torch
import torch.distributed as dist

from torch_adasum._group import connection


def replace(container, contents):
    container.clear()
    container.update(contents)


def set_filters(filters):
    warnings.resetwarnings()  # which also forgets those that were to be shown once
    warnings.filters[:] = filters


def attribute(owner, name):
    return partial(getattr, owner, name), partial(setattr, owner, name)


# How to read each, and how to set it.
SETTINGS = [
    (lambda: dict(os.environ), partial(replace, os.environ)),
    (lambda: list(warnings.filters), set_filters),
    (os.getcwd, os.chdir),
    (partial(os.sched_getaffinity, 0), partial(os.sched_setaffinity, 0)),
    (socket.getdefaulttimeout, socket.setdefaulttimeout),
    (gc.isenabled, lambda enabled: gc.enable() if enabled else gc.disable()),
    (lambda: logging.getLogger("torch_adasum").level, logging.getLogger("torch_adasum").setLevel),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (dist.get_debug_level, dist.set_debug_level),
    attribute(sys, "excepthook"),  # torch wraps it once more for every group
    attribute(dist.distributed_c10d._world, "group_count"),  # it counts a world that failed
    attribute(connection, "_warned_of_single_node"),
    *[
        (partial(signal.getsignal, each), partial(signal.signal, each))
        for each in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGUSR1)
    ],
    *[
        (partial(resource.getrlimit, each), partial(resource.setrlimit, each))
        for each in (resource.RLIMIT_AS, resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE)
    ],
]


def read():
    return [get() for get, _ in SETTINGS]


def restore(state):
    for (get, put), value in zip(SETTINGS, state, strict=True):
        if put is set_filters or get() != value:
            put(value)


@contextlib.contextmanager
def isolated(seed=0):
    state = read()
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        restore(state)

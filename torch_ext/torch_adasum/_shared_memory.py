"""How the ranks of one host come to share a segment of memory, or agree that they cannot.

The segment is an anonymous file that the others open through the first rank's /proc entry. So only
its user can reach it, the size of /dev/shm does not limit it, and no crash can leave it behind.
"""

import contextlib
import os
import secrets
from datetime import timedelta

import torch.distributed as dist

from torch_adasum._native import C

_MOST_BYTES_A_RANK = 5 << 20 | 1 << 16
_LEAST_BYTES_A_RANK = 64 << 10


def share(
    store: dist.Store, rank: int, neighbours: list[int], timeout: timedelta
) -> C.SharedSegment | None:
    seat, seats = neighbours.index(rank), len(neighbours)
    store = dist.PrefixStore(f"shared_memory/{neighbours[0]}", store)
    segment, offer = None, ""
    with contextlib.suppress(OSError, RuntimeError):
        if seat == 0:
            name = f"adasum-{secrets.token_hex(8)}"
            file = _create(name, seats)
            segment = C.SharedSegment(file, seat, seats)
            offer = f"{name} /proc/{os.getpid()}/fd/{file}"
    if seat == 0:
        store.set("offer", offer)
    else:
        store.wait(["offer"], timeout)
        name, _, path = store.get("offer").decode().partition(" ")
        with contextlib.suppress(OSError, RuntimeError):
            # In another container, that path is some other process's file.
            if name and name in os.readlink(path):
                segment = C.SharedSegment(os.open(path, os.O_RDWR), seat, seats)

    votes = [f"mapped/{each}" for each in range(seats)]
    store.set(votes[seat], "no" if segment is None else "yes")
    store.wait(votes, timeout)
    return segment if all(store.get(vote) == b"yes" for vote in votes) else None


def _create(name: str, seats: int) -> int:
    file = os.memfd_create(name)
    os.fchmod(file, 0o600)
    size = _MOST_BYTES_A_RANK
    while size >= _LEAST_BYTES_A_RANK:
        # Pages that are claimed now cannot be missing later, which would be a SIGBUS.
        with contextlib.suppress(OSError):
            os.posix_fallocate(file, 0, seats * size)
            return file
        size //= 2
    os.close(file)
    raise OSError("too little shared memory")

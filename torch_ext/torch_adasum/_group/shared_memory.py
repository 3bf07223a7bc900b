"""How the ranks of one host come to share a segment of memory, or agree that they cannot.

The segment is an anonymous file that the others open through the first rank's /proc entry. So only
its user can reach it, the size of /dev/shm does not limit it, and no crash can leave it behind.
"""

import contextlib
import os
import secrets
from datetime import timedelta

import torch.distributed as dist

from torch_adasum._group.cgroup import cpu_quota
from torch_adasum._native import C


def share(
    store: dist.Store, rank: int, neighbours: list[int], timeout: timedelta
) -> C.SharedSegment | None:
    local_rank, local_size = neighbours.index(rank), len(neighbours)
    store = dist.PrefixStore(f"shared_memory/{neighbours[0]}", store)
    segment, offer = None, ""
    with contextlib.suppress(OSError, RuntimeError):
        if local_rank == 0:
            name = f"adasum-{secrets.token_hex(8)}"
            file = os.memfd_create(name)
            os.fchmod(file, 0o600)
            segment = C.SharedSegment(file, local_rank, local_size, cpu_quota())
            offer = f"{name} /proc/{os.getpid()}/fd/{file}"
    if local_rank == 0:
        store.set("offer", offer)
    else:
        store.wait(["offer"], timeout)
        name, _, path = store.get("offer").decode().partition(" ")
        with contextlib.suppress(OSError, RuntimeError):
            # In another container, that path is some other process's file.
            if name and name in os.readlink(path):
                segment = C.SharedSegment(
                    os.open(path, os.O_RDWR), local_rank, local_size, cpu_quota()
                )

    votes = [f"mapped/{each}" for each in range(local_size)]
    store.set(votes[local_rank], "no" if segment is None else "yes")
    store.wait(votes, timeout)
    return segment if all(store.get(vote) == b"yes" for vote in votes) else None

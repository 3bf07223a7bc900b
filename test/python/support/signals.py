"""Ranks signal each other through the store, not by sleeping."""

import torch.distributed as dist


def store():
    return dist.distributed_c10d._get_default_store()


def late(rank, signal="go"):
    """Holds rank 1 back until another rank calls release()."""
    if rank == 1:
        store().wait([signal])


def release(signal="go"):
    store().set(signal, "")

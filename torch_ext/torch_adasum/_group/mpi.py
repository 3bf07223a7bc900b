"""MPI as a transport, and as the way that ranks find each other (`init_method="mpi://"`)."""

import importlib
import importlib.util
import os
import socket
import zlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torch_adasum import _rebuild
from torch_adasum._group import launchers
from torch_adasum._group.store_server import serve_store
from torch_adasum._native import C

_MODULE = "torch_adasum._mpi"


def is_built() -> bool:
    return importlib.util.find_spec(_MODULE) is not None


def _module() -> Any:
    if not is_built():
        raise RuntimeError(
            "adasum: this build of torch-adasum has no MPI. Install it (on Debian, libopenmpi-dev "
            f"and openmpi-bin), and {_rebuild.advice()}"
        )
    # Started alone, each process would be a world of its own.
    if not launchers.can_start_mpi():
        raise RuntimeError(
            "adasum: MPI was asked for, but no MPI launcher started this process. Start the job as "
            "`mpirun -n 4 python train.py`, or under torchrun use another transport and env://."
        )
    return importlib.import_module(_MODULE)


def library_name() -> str:
    text: str = importlib.import_module(_MODULE).library_version()
    return " ".join(text.splitlines()[0].split(",")[0].split())


def _start() -> tuple[int, int]:
    """Returns this process's rank, and their number."""
    own, size = _module().start()
    if size == 1 and (launched := launchers.mpi_size()) > 1:
        raise RuntimeError(
            f"adasum: the launcher started {launched} processes, but each is alone in its MPI "
            f"world. This build uses {library_name()}, so start it with that MPI's own mpirun, or "
            f"with srun and an --mpi that fits. Or set MPI_HOME, and {_rebuild.advice()}"
        )
    return own, size


def rank() -> int:
    return _start()[0]


def gather_hosts() -> list[str]:
    """By rank. It waits without end for a rank that does not come."""
    _start()
    return list(_module().all_gather(socket.gethostname()))


def connect(ranks: list[int], name: str) -> C.Transport:
    if len(set(ranks)) < len(ranks):
        raise RuntimeError(
            f"adasum: the group's members have the MPI ranks {ranks}; one mpirun must start each "
            "of them directly"
        )
    # Every MPI allows tags up to 32767.
    transport: C.Transport = _module().connect(ranks, zlib.crc32(name.encode()) % 32768)
    return transport


def rendezvous(
    url: str, timeout: timedelta = dist.constants.default_pg_timeout, **_: Any
) -> Iterator[tuple[dist.Store, int, int]]:
    """Rank 0 opens a store on a free port, and tells the others over MPI."""
    own, size = _start()
    mpi = _module()
    hosts = gather_hosts()
    host = "127.0.0.1" if len(set(hosts)) == 1 else os.environ.get("MASTER_ADDR") or hosts[0]
    if own == 0:
        store = serve_store(host, everywhere=len(set(hosts)) > 1, timeout=timeout)
        mpi.all_gather(str(store.port))
    else:
        store = dist.TCPStore(host, int(mpi.all_gather("")[0]), size, False, timeout)
    yield store, own, size

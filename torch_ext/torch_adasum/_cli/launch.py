"""How the ranks of our own commands find each other, under torchrun, mpirun or srun."""

import os
import re
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from torch_adasum._group import mpi
from torch_adasum._group.helper_thread import on_helper
from torch_adasum._group.launchers import LAUNCHERS, in_srun
from torch_adasum._group.store_server import serve_store
from torch_adasum._options import whole_number

_LOOPBACK = ("127.0.0.1", "::1", "localhost")


@dataclass(frozen=True)
class Launch:
    launcher: str
    rank: int
    size: int
    local_rank: int

    def init_process_group(
        self, backend: str, timeout: timedelta = dist.constants.default_pg_timeout
    ) -> None:
        if self.meets_over_mpi():
            if not mpi.is_built():
                raise RuntimeError(
                    "adasum: this build has no MPI, so the ranks need MASTER_ADDR and MASTER_PORT"
                )
            url, store = "mpi://", None
        elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            url, store = "env://", None
        else:
            url, store = None, self._open_store(timeout)
        dist.init_process_group(backend, url, timeout, self.size, self.rank, store)

    def meets_over_mpi(self) -> bool:
        has_address = {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
        return self.launcher not in ("torchrun", "srun") and not has_address

    def use_gpu(self) -> torch.device:
        device = torch.device("cuda", self.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        return device

    def _open_store(self, timeout: timedelta) -> dist.Store:
        """Torch's own way waits for all ranks, and cannot say which are missing."""
        host, port = self._address()
        if self.rank == 0:
            return serve_store(host, host not in _LOOPBACK, timeout, port)
        try:  # left alone, it tries again after its timeout
            return on_helper(lambda: dist.TCPStore(host, port, timeout=timeout), timeout)
        except (TimeoutError, dist.DistNetworkError) as error:
            raise RuntimeError(
                f"adasum: rank 0 did not come within {timeout}, or cannot be reached at "
                f"{host}:{port}"
            ) from error

    def _address(self) -> tuple[str, int]:
        host, port = (os.environ.get(name, "").strip() for name in ("MASTER_ADDR", "MASTER_PORT"))
        if self.launcher == "srun":
            host = host or _first_node_of_step()
            port = port or str(_port_of_step())
        if not host:
            raise ValueError("adasum: MASTER_ADDR must name the host of rank 0")
        return host, whole_number("MASTER_PORT", port)


def _first_node_of_step() -> str:
    """Slurm writes a list of nodes like "rack[1-2]-node[08-11,20],gpu7"."""
    if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
        return "127.0.0.1"
    nodes = os.environ.get("SLURM_STEP_NODELIST", "")
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0].strip()


def _port_of_step() -> int:
    """Both the steps of one job and neighbouring jobs may run on a node at once."""
    job, step = (
        whole_number(name, os.environ.get(name), least=0)
        for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")
    )
    return 20000 + (101 * job + step) % 10000


def find_launch() -> Launch | None:
    for launcher, names in LAUNCHERS.items():
        rank, size, local_rank = map(os.environ.get, names)
        # Srun sets PMI's variables too.
        if rank and size and not (launcher == "MPICH" and not local_rank and in_srun()):
            own, count = whole_number(names.rank, rank, least=0), whole_number(names.size, size)
            if own >= count:
                raise ValueError(f"adasum: {names.rank} is {own}, but {names.size} is only {count}")
            local = whole_number(names.local_rank, local_rank or own, least=0)
            return Launch(launcher, own, count, local)
    return None

"""How the ranks of our own commands find each other, under torchrun, mpirun or srun."""

import os
import subprocess
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from torch_adasum._group import mpi
from torch_adasum._group.launchers import LAUNCHERS, in_srun


@dataclass(frozen=True)
class Launch:
    launcher: str
    rank: int
    size: int
    local_rank: int

    def init_process_group(self, backend: str, timeout: timedelta | None = None) -> None:
        dist.init_process_group(backend, self._url(), timeout, world_size=self.size, rank=self.rank)

    def use_gpu(self) -> torch.device:
        device = torch.device("cuda", self.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        return device

    def _url(self) -> str:
        if self.launcher == "torchrun" or {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            return "env://"
        if self.launcher == "srun":
            command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
            first = os.environ.get("MASTER_ADDR") or subprocess.check_output(command, text=True)
            port = os.environ.get("MASTER_PORT") or 20000 + int(os.environ["SLURM_JOB_ID"]) % 10000
            return f"tcp://{first.split()[0]}:{port}"
        if not mpi.is_built():
            raise RuntimeError(
                "adasum: this build has no MPI, so the ranks need MASTER_ADDR and MASTER_PORT"
            )
        return "mpi://"


def find() -> Launch | None:
    for launcher, names in LAUNCHERS.items():
        rank, size, local_rank = map(os.environ.get, names)
        # Srun sets PMI's variables too.
        if rank and size and not (launcher == "MPICH" and not local_rank and in_srun()):
            return Launch(launcher, int(rank), int(size), int(local_rank or rank))
    return None

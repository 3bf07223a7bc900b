"""What torchrun, mpirun and srun tell a process through its variables."""

import os
from typing import NamedTuple


class Variables(NamedTuple):
    rank: str
    size: str
    local_rank: str


# The nearest launcher comes first, since each may run inside the next.
LAUNCHERS = {
    "torchrun": Variables("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "Open MPI": Variables(
        "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"
    ),
    "MPICH": Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    "srun": Variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
}


def in_srun() -> bool:
    return LAUNCHERS["srun"].size in os.environ


def can_start_mpi() -> bool:
    """Srun can only if it was given an --mpi, which sets PMIx's variables or MPICH's."""
    names = [LAUNCHERS["Open MPI"].size, LAUNCHERS["MPICH"].rank, "PMIX_RANK"]
    return any(name in os.environ for name in names)


def mpi_size() -> int:
    """As its launcher has it."""
    names = [each.size for launcher, each in LAUNCHERS.items() if launcher != "torchrun"]
    return next((int(os.environ[name]) for name in names if name in os.environ), 1)

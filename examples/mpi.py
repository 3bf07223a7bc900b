"""Adasum over MPI, which also tells each process its rank.

mpirun -n 4 python examples/mpi.py
"""

import torch
import torch.distributed as dist

import torch_adasum as adasum

dist.init_process_group("adasum", init_method="mpi://", pg_options=adasum.Options(transport="mpi"))
rank, ranks = dist.get_rank(), dist.get_world_size()

# These inputs are orthogonal, so Adasum adds them.
gradient = torch.eye(ranks)[rank]
dist.all_reduce(gradient, op=adasum.ADASUM)
if rank == 0:
    print(f"{ranks} ranks: {gradient.tolist()}")
dist.destroy_process_group()

"""`python -m torch_adasum` prints what this build has."""

from importlib.metadata import version

import torch.distributed as dist

from torch_adasum._group import mpi
from torch_adasum._native import BUILD, C

architectures = BUILD["cuda_architectures"]
transports = ["gloo", "shared-memory"]
if architectures and dist.is_nccl_available():
    transports.append("nccl")
if mpi.is_built():
    transports.append("mpi")
print(f"torch-adasum:        {version('torch-adasum')}")
print(f"built for torch:     {BUILD['torch']}")
print(f"CPU instruction set: {C.instruction_set()}")
print(f"CUDA architectures:  {' '.join(architectures) or 'none (built without CUDA)'}")
print(f"transports:          {' '.join(transports)}")

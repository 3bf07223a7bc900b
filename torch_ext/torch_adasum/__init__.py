"""Adasum for torch.distributed: `dist.init_process_group("adasum")`."""

from torch_adasum._attach import Attachment, attach, declare_optimizer
from torch_adasum._collectives import ADASUM, grouped_all_reduce
from torch_adasum._elastic import Elastic, JobFinished
from torch_adasum._hook import HookState, adasum_hook
from torch_adasum._optimizer import DistributedOptimizer
from torch_adasum._options import Options

__all__ = [
    "ADASUM",
    "Attachment",
    "DistributedOptimizer",
    "Elastic",
    "HookState",
    "JobFinished",
    "Options",
    "adasum_hook",
    "attach",
    "declare_optimizer",
    "grouped_all_reduce",
]

"""Every private name of torch that the package uses, as compat.h has them for C++."""

import torch

from torch_adasum._compat import c10d, checkpoint, ddp, fsdp, model, optim

__all__ = ["c10d", "checkpoint", "ddp", "fsdp", "model", "optim"]

foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_div_ = torch._foreach_div_
# Unlike torch.compiler.disable, it does not import the compiler.
disable_compiler = torch._disable_dynamo


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)

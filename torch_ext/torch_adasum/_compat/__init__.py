"""Every private name of torch that the package uses. patches.py lists what it changes of torch."""

from torch_adasum._compat import (
    c10d,
    checkpoint,
    coalescing,
    ddp,
    ddps,
    fsdp,
    fsdp_deferral,
    model,
    optim,
    patches,
)
from torch_adasum._compat.core import (
    backward_task,
    call_before_replays,
    disable_compiler,
    foreach_copy_,
    foreach_mul_,
    foreach_norm,
    in_backward,
)

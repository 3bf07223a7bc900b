"""Adasum as a communication hook of DistributedDataParallel."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from torch_adasum._collectives import ADASUM
from torch_adasum._group import backend_of


@dataclass
class HookState:
    """The state for `adasum_hook`.

    Attributes:
        process_group: a group whose backend is "adasum"; the default group if None.
    """

    process_group: dist.ProcessGroup | None = None

    def __post_init__(self) -> None:
        # Say so now, not in the middle of the first backward pass.
        if self.process_group is not None:
            backend_of(self.process_group)


def adasum_hook(
    state: HookState | dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Combines a bucket's gradients with Adasum, each parameter as its own layer.

    Use it as `ddp.register_comm_hook(None, adasum_hook)`, or with a HookState in place of None.
    """
    group = state.process_group if isinstance(state, HookState) else state
    buffer = bucket.buffer()
    layers = [buffer] if buffer.is_sparse else bucket.gradients()
    work = backend_of(group).grouped_all_reduce(layers, ADASUM)

    def whole_bucket(done: torch.futures.Future[list[torch.Tensor]]) -> torch.Tensor:
        done.value()  # raises if the reduction failed
        return buffer

    return work.get_future().then(whole_bucket)

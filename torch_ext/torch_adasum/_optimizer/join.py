"""What a rank does under Join once it has run out of batches."""

from typing import TYPE_CHECKING

import torch.distributed as dist
from torch.distributed.algorithms.join import JoinHook

from torch_adasum._optimizer import replicas
from torch_adasum._optimizer.gradients import reduce_gradients

if TYPE_CHECKING:
    from torch_adasum._optimizer import DistributedOptimizer


class Joined(JoinHook):
    def __init__(self, owner: "DistributedOptimizer") -> None:
        self._owner = owner

    def main_hook(self) -> None:
        owner = self._owner
        if owner._takes_local_steps:
            owner._count_step()
            return
        parameters = owner._parameters()
        census, _ = reduce_gradients(owner._channel, owner._grouping, parameters, False, lags=True)
        owner._conclude(census)
        owner.zero_grad()

    def post_hook(self, is_last_joiner: bool) -> None:
        owner, group = self._owner, self._owner._channel.group
        if owner._takes_local_steps:
            owner.synchronize()
            return
        ranks = range(dist.get_world_size(group))
        last = owner._channel.count([is_last_joiner and r == dist.get_rank(group) for r in ranks])
        if not all(last):
            replicas.broadcast_parameters(owner._parameters(), last.index(1), group)
            replicas.broadcast_state(owner._optimizer, last.index(1), group)
            owner._run_reduction_hooks()  # they were left out while ranks lagged

"""What a rank does under Join once it has run out of batches."""

from typing import TYPE_CHECKING

import torch.distributed as dist
from torch.distributed.algorithms.join import JoinHook

from torch_adasum._optimizer import plain_data, replicas
from torch_adasum._optimizer.gradients import reduce_gradients

if TYPE_CHECKING:
    from torch_adasum._optimizer import DistributedOptimizer


class Rates:
    """Notices a scheduler that falls behind on a rank that finishes early, block after block."""

    def __init__(self) -> None:
        self._were_alike = False
        self._have_parted = False

    def at_start(self, owner: "DistributedOptimizer") -> None:
        by_rank = _rates_by_rank(owner)
        self._were_alike = len(set(by_rank)) == 1
        if self._have_parted and not self._were_alike:
            raise ValueError(
                f"adasum: the ranks' learning rates, {by_rank[:8]}, have parted during the last "
                "Join, because a rank that finishes early stops stepping its scheduler. After the "
                "block, step it for the steps that the rank has missed, or step it once an epoch."
            )
        self._have_parted = False

    def at_end(self, owner: "DistributedOptimizer", was_uneven: bool) -> None:
        if self._were_alike and was_uneven:
            self._have_parted = len(set(_rates_by_rank(owner))) > 1


def _rates_by_rank(owner: "DistributedOptimizer") -> list[tuple[float, ...]]:
    own = tuple(float(group.get("lr") or 0) for group in owner.param_groups)
    return plain_data.all_gather(own, owner._channel.group)


class Joined(JoinHook):
    def __init__(self, owner: "DistributedOptimizer") -> None:
        self._owner = owner
        if owner._takes_local_steps:  # otherwise different rates show as drift
            owner._rates.at_start(owner)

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
        ranks = range(dist.get_world_size(group))
        last = owner._channel.count([is_last_joiner and r == dist.get_rank(group) for r in ranks])
        if owner._takes_local_steps:
            owner._rates.at_end(owner, was_uneven=not all(last))
            owner.synchronize()
        elif not all(last):
            replicas.broadcast_parameters(owner._parameters(), last.index(1), group)
            replicas.broadcast_state(owner._optimizer, last.index(1), group)
            owner._run_reduction_hooks()  # they were left out while ranks lagged

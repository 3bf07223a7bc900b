"""What a rank does under Join once it has run out of batches."""

from typing import TYPE_CHECKING

import torch.distributed as dist
from torch.distributed.algorithms.join import JoinHook

from torch_adasum._optimizer.check_in import add_up
from torch_adasum._reduction import plain_data

if TYPE_CHECKING:
    from torch_adasum._optimizer.optimizer import DistributedOptimizer


class Joined(JoinHook):
    """It also notices a scheduler that falls behind on a rank that finishes early.

    Where gradients are reduced, different rates show as drift instead.
    """

    def __init__(self, owner: "DistributedOptimizer") -> None:
        self._owner, self._reducer = owner, owner._replicas.reducer
        rates = self._rates_by_rank() if owner._strategy.steps_alone else []
        self._rates_were_alike = len(set(rates)) == 1
        if owner._rates_have_parted and not self._rates_were_alike:
            raise ValueError(
                f"adasum: the ranks' learning rates, {rates[:8]}, have parted during the last "
                "Join, because a rank that finishes early stops stepping its scheduler. After the "
                "block, step it for the steps that the rank has missed, or step it once an epoch."
            )
        owner._rates_have_parted = False

    def main_hook(self) -> None:
        self._owner._run_hooks_if(self._owner._strategy.shadow_step())

    def post_hook(self, is_last_joiner: bool) -> None:
        own, size = dist.get_rank(self._reducer.group), dist.get_world_size(self._reducer.group)
        is_last = add_up(self._reducer, [is_last_joiner and each == own for each in range(size)])
        if self._rates_were_alike and not all(is_last):
            self._owner._rates_have_parted = len(set(self._rates_by_rank())) > 1
        self._owner._run_hooks_if(self._owner._strategy.end_join(is_last))

    def _rates_by_rank(self) -> list[tuple[float, ...]]:
        own = tuple(float(group.get("lr") or 0) for group in self._owner.param_groups)
        return plain_data.all_gather(own, self._reducer.group)

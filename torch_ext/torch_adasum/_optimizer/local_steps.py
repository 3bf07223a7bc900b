"""The strategy for `sync_every` above 1: several steps alone, whose changes are reduced as one."""

from typing import Any

from torch_adasum._any_optimizer import Closure
from torch_adasum._optimizer.reduce_changes import ReduceChanges


class TakeLocalSteps(ReduceChanges):
    def step(self, owner: Any, closure: Closure | None) -> tuple[bool, Any]:
        result = super().step(owner, closure)
        self.pending.watch_for_edits(self.replicas.reducer)
        return result

    def shadow_step(self) -> bool:
        self.pending.count += 1
        return self.pending.count >= self.replicas.sync_every and self.synchronize()

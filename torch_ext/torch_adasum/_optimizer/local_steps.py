"""Lets each rank step alone, and then combines the changes to the parameters."""

from collections.abc import Callable
from itertools import compress, cycle
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from torch_adasum._optimizer import outer
from torch_adasum._optimizer.census import Census, take_census
from torch_adasum._optimizer.checksum import copy_with_checksums
from torch_adasum._optimizer.edits import Edits
from torch_adasum._optimizer.grouping import Grouping
from torch_adasum._reduction.channel import GROUPS_IN_FLIGHT, Channel, Tensors
from torch_adasum._stored import pickled_in


@pickled_in("torch_adasum._local_steps")
class LocalSteps:
    """The steps since the last reduction.

    Attributes:
        count: how many there were, including those that a joined rank only watched.
        stepped: whether this rank took any of them.
        agreed: the value at the last reduction of each parameter that may have moved since.
    """

    def __init__(self, channel: Channel, grouping: Grouping) -> None:
        self._channel = channel
        self._grouping = grouping
        self.count = 0
        self.stepped = False
        self.agreed: dict[torch.Tensor, torch.Tensor] = {}
        self._checksums: dict[torch.Tensor, int] = {}  # of the agreed values on the CPU
        self._edits = Edits()
        # Kept between steps, because touching fresh memory costs more than the arithmetic.
        self._spare: dict[torch.Tensor, torch.Tensor] = {}
        self._buffers: dict[object, torch.Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_edits"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"stepped": bool(state["agreed"])} | state, _checksums={}, _edits=Edits())

    def watch_for_edits(self) -> None:
        """Until `remember` is called. Only a sum multiplies an edit that all ranks have made."""
        is_sum = self._channel.op == dist.ReduceOp.SUM
        if is_sum and self.stepped and dist.get_world_size(self._channel.group) > 1:
            self._edits.watch(list(self.agreed))

    @torch.no_grad()
    def remember(self, parameters: Tensors) -> None:
        """Call this before they move.

        Copying them now, and not at the last reduction, keeps what the user has done to them
        before the first local step, such as loading or clamping weights.
        """
        self._edits.stop()
        if fresh := [each for each in parameters if each not in self.agreed]:
            copies = [self._memory_for(each) for each in fresh]
            sums = copy_with_checksums(copies, fresh)
            self.agreed.update(zip(fresh, copies, strict=True))
            self._checksums.update((self.agreed[each], value) for each, value in sums.items())

    def _memory_for(self, parameter: torch.Tensor) -> torch.Tensor:
        spare = self._spare.pop(parameter, None)
        if spare is None or _kind(spare) != _kind(parameter):
            return torch.empty_like(parameter)
        return spare

    def forget(self) -> None:
        self._spare.update(self.agreed)
        self.count, self.stepped, self.agreed, self._checksums = 0, False, {}, {}
        self._edits = Edits()

    @torch.no_grad()
    def combine(
        self,
        parameters: Tensors,
        outer_optimizer: Optimizer | None,
        conclude: Callable[[Census], None],
    ) -> None:
        """Leaves all ranks with the same parameters; if that fails, with the last agreed ones.

        `conclude` runs after the reduction, and may still fail it.
        """
        for_outer = set(outer.parameters_of(outer_optimizer) if outer_optimizer else [])
        gradients: dict[torch.Tensor, torch.Tensor] = {}

        def apply(group: Tensors, changes: Tensors) -> None:
            for each, change in zip(group, changes, strict=True):
                if each in for_outer:
                    # The agreed value goes back, which frees its memory to hold the gradient.
                    each.copy_(self.agreed[each])
                    self._spare[each] = self.agreed.pop(each)
                    gradients[each] = torch.neg(change, out=self._spare[each])
                else:
                    torch.add(self.agreed[each], change, out=each)

        if not self.stepped:  # what an optimizer's eval() and train() left is only rounding
            self.discard()
        try:
            census = take_census(
                self._channel,
                self.stepped,
                [self._edits.found(), *(each in self.agreed for each in parameters)],
                [self.agreed.get(each, each) for each in parameters],
                self._checksums,
            )
            edited, *movers = census.totals
            if edited:
                raise RuntimeError(
                    "adasum: parameters were changed between two local steps, and SUM would "
                    "multiply that change by the number of ranks. Call synchronize() before you "
                    "load or edit them."
                )
            if moved := list(compress(parameters, movers)):
                self.remember(moved)
                slots = cycle(range(GROUPS_IN_FLIGHT))
                self._channel.pipeline(
                    self._grouping.split(moved),
                    lambda group: self._changes(group, next(slots)),
                    self._channel.postscale(len(census.contributors)),
                    apply,
                )
            conclude(census)
        except BaseException:
            self.discard()
            raise
        self.forget()
        if outer_optimizer is not None and gradients:
            outer.step(outer_optimizer, gradients)

    @torch.no_grad()
    def discard(self) -> None:
        for parameter, agreed in self.agreed.items():
            parameter.copy_(agreed)
        self.forget()

    def _changes(self, group: Tensors, slot: int) -> Tensors:
        # Side by side in one buffer, they are sent without being packed first.
        sizes, key = [each.numel() for each in group], (slot, group[0].device, group[0].dtype)
        if key not in self._buffers or len(self._buffers[key]) < sum(sizes):
            self._buffers[key] = group[0].new_empty(sum(sizes))
        return [
            torch.sub(each, self.agreed[each], out=piece.view_as(each))
            for each, piece in zip(
                group, self._buffers[key][: sum(sizes)].split(sizes), strict=True
            )
        ]


def _kind(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device

"""Lets each rank step alone, and then combines the changes to the parameters."""

import torch

from torch_adasum._channel import Channel, Tensors
from torch_adasum._grouping import Grouping


class LocalSteps:
    """The steps since the last reduction.

    Attributes:
        count: how many there were, including those that a joined rank only watched.
        agreed: the value at the last reduction of each parameter that may have moved since.
    """

    def __init__(self, channel: Channel, grouping: Grouping) -> None:
        self._channel = channel
        self._grouping = grouping
        self.count = 0
        self.agreed: dict[torch.Tensor, torch.Tensor] = {}
        self._spare: dict[torch.Tensor, torch.Tensor] = {}

    @torch.no_grad()
    def remember(self, parameters: Tensors) -> None:
        """Call this before they move.

        Copying them now, and not after the last reduction, keeps what the user has done to them
        in between, such as loading or clamping weights.
        """
        if fresh := [each for each in parameters if each not in self.agreed]:
            copies = [self._memory_for(each) for each in fresh]
            torch._foreach_copy_(copies, fresh)
            self.agreed.update(zip(fresh, copies, strict=True))

    def _memory_for(self, parameter: torch.Tensor) -> torch.Tensor:
        spare = self._spare.pop(parameter, None)
        if spare is None or _kind(spare) != _kind(parameter):
            return torch.empty_like(parameter)
        return spare

    def forget(self) -> None:
        self._spare.update(self.agreed)
        self.count, self.agreed = 0, {}

    @torch.no_grad()
    def combine(self, parameters: Tensors) -> None:
        """Leaves all ranks with the same parameters; if that fails, with the last agreed ones."""
        try:
            contributors, *movers = self._channel.count(
                [bool(self.agreed), *(each in self.agreed for each in parameters)]
            )
            if moved := [each for each, ranks in zip(parameters, movers, strict=True) if ranks]:
                self.remember(moved)
                postscale = self._channel.postscale(contributors)
                groups = self._grouping.split(moved)
                self._channel.pipeline(groups, self._to_changes, postscale, self._to_values)
        except BaseException:
            for parameter, agreed in self.agreed.items():
                parameter.copy_(agreed)
            raise
        finally:
            self.forget()

    # A parameter holds its own change while that is reduced, which saves a second copy.
    def _to_changes(self, group: Tensors) -> Tensors:
        torch._foreach_sub_(group, [self.agreed[each] for each in group])
        return [each.detach() for each in group]

    def _to_values(self, group: Tensors) -> None:
        torch._foreach_add_(group, [self.agreed[each] for each in group])


def _kind(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device

"""A DistributedDataParallel that was made in a world of one, and so has compared nothing."""

from typing import Any

import torch

from torch_adasum import _compat
from torch_adasum._hook import HookState


class Ddp:
    def __init__(self, ddp: Any) -> None:
        if ddp.static_graph:
            raise ValueError(
                "adasum: DDP's static_graph=True makes a call in each rank's first step only, so "
                "no rank could join later. Leave it off."
            )
        self._ddp = ddp
        self._in_buckets = _find_bucketed(ddp)
        self.reduced = self._in_buckets | {*_compat.ddp.delayed_parameters(ddp)}

    def settings(self) -> object:
        """All that decides which calls it makes, and what is in them."""
        states = [
            each for each in _compat.ddp.hook_states(self._ddp) if isinstance(each, HookState)
        ]
        return (
            _compat.ddp.arguments(self._ddp),
            [each.__getstate__() for each in states],
            [
                (p in self._in_buckets, p in self.reduced, p.stride())
                for p in self._ddp.parameters()
            ],
        )

    def restart(self) -> None:
        """Ends a backward pass that failed, and gives old and new ranks the same buckets."""
        # DDP takes those that need a gradient.
        changed = [
            each
            for each in _compat.ddp.parameters(self._ddp)
            if each.requires_grad != (each in self._in_buckets)
        ]
        for each in changed:
            each.requires_grad = not each.requires_grad
        _compat.ddp.replace_reducer(self._ddp)
        for each in changed:
            each.requires_grad = not each.requires_grad


def _find_bucketed(ddp: Any) -> set[torch.Tensor]:
    """Those that were not frozen when it was made, of which it tells only the number."""
    everything = _compat.ddp.parameters(ddp)
    for candidates in everything, [each for each in everything if each.requires_grad]:
        if len(candidates) == _compat.ddp.count_reduced(ddp):
            return set(candidates)
    raise ValueError(
        "adasum: parameters were frozen or thawed between making DDP and making Elastic, so it "
        "cannot tell which are reduced. Set requires_grad before the first, or after the second."
    )

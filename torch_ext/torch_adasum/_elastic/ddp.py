"""A DistributedDataParallel that was made in a world of one, and so has compared nothing."""

from typing import Any

from torch_adasum import _compat
from torch_adasum._compat import ddps
from torch_adasum._hook import HookState


class Ddp:
    def __init__(self, ddp: Any) -> None:
        if ddp.static_graph:
            raise ValueError(
                "adasum: DDP's static_graph=True makes a call in each rank's first step only, so "
                "no rank could join later. Leave it off."
            )
        self._ddp = ddp
        self._in_buckets = {*_compat.ddp.parameters(ddp)} - {*ddps.left_out(ddp)}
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

"""DDP reduces only what needed a gradient when it was made. This has it take in the rest later."""

import weakref
from typing import Any

import torch
from torch import nn

from torch_adasum import _compat


def follow_thawing(ddp: Any, module: nn.Module) -> None:
    """`module` is DDP itself, or the one that `replicate` was applied to."""
    if not _compat.ddp.can_replace_reducer(ddp):
        return  # a step refuses what was not reduced
    parameters = _compat.ddp.parameters(ddp)
    trained = sum(each.requires_grad for each in parameters)
    if trained > _compat.ddp.count_reduced(ddp):
        _compat.ddp.replace_reducer(ddp)
    if trained < len(parameters) and _compat.ddp.count_reduced(ddp) < len(parameters):
        module.register_forward_pre_hook(_BeforeForward(ddp), prepend=True)


class _BeforeForward:
    def __init__(self, ddp: Any) -> None:
        self._ddp = weakref.ref(ddp)
        self._note_frozen(ddp)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets a hook that returns its inputs, and needs nothing of ours."""
        return getattr, ({}, "get")

    def _note_frozen(self, ddp: Any) -> None:
        self._frozen = [each for each in _compat.ddp.parameters(ddp) if not each.requires_grad]

    @_compat.disable_compiler
    def __call__(self, *_: Any) -> None:
        # DDP communicates only in a pass with gradients, which one rank's evaluation is not.
        if torch.is_grad_enabled() and any(each.requires_grad for each in self._frozen):
            ddp = self._ddp()
            _compat.ddp.replace_reducer(ddp)
            self._note_frozen(ddp)

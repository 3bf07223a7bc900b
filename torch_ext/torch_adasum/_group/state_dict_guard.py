"""Where weights are updated by hand, no step confirms a GPU's reductions. state_dict() does."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

from torch import nn

from torch_adasum._group.step_guard import has_guarded_a_step
from torch_adasum._native import C


@dataclass
class _BeforeStateDict:
    backend: C.Backend

    def __call__(self, *_: object) -> None:
        if not has_guarded_a_step(self.backend):
            self.backend.confirm_calls()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets a hook that does nothing, and needs no package to load."""
        return functools.partial, (slice,)


# By module, so that a new DDP on a new group takes over from one that has failed.
_hooks: weakref.WeakKeyDictionary[nn.Module, _BeforeStateDict] = weakref.WeakKeyDictionary()


def guard_state_dict(module: nn.Module, backend: C.Backend) -> None:
    if module not in _hooks:
        _hooks[module] = _BeforeStateDict(backend)
        module.register_state_dict_pre_hook(_hooks[module])
    _hooks[module].backend = backend

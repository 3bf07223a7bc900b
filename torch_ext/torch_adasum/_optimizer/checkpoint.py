"""Saves and loads what DistributedOptimizer adds to the wrapped optimizer's state."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from torch_adasum._any_optimizer import parameters_of
from torch_adasum._optimizer import moments
from torch_adasum._optimizer.outer import load_outer
from torch_adasum._optimizer.stored_fields import FROM_ANY_RANK, KEY, VERSION, Stored, fitted
from torch_adasum._optimizer.strategy import Strategy
from torch_adasum._stored import check_version

_ADDED_IN_VERSION_2: Stored = {"per_rank": True, "stateless": [], "outer": None}


class Checkpoint:
    def __init__(self, strategy: Strategy) -> None:
        self.optimizer, self.outer = strategy.replicas.optimizer, strategy.replicas.outer
        self.steps, self.steps_alone = strategy.pending, strategy.steps_alone
        self.name_of: Callable[[torch.Tensor], str] | None = None
        self._reducer = strategy.replicas.reducer

    def save(self) -> Stored:
        agreed = self.steps.agreed
        parameters = enumerate(parameters_of(self.optimizer))
        moving = {index: each for index, each in parameters if each in agreed}
        return {
            "version": VERSION,
            "local_steps": self.steps.count,
            # A copy, since this memory is used again after the next reduction.
            "agreed": {index: agreed[each].to("cpu", copy=True) for index, each in moving.items()},
            "local": {index: each.detach().to("cpu", copy=True) for index, each in moving.items()},
            **self.description(),
        }

    def description(self) -> Stored:
        state, parameters = self.optimizer.state, parameters_of(self.optimizer)
        fields = {
            "per_rank": self.steps_alone,
            "stateless": [index for index, each in enumerate(parameters) if not state.get(each)],
            "outer": None if self.outer is None else self.outer.state_dict(),
        }
        if self.outer is not None:
            fields["outer_class"] = type(self.outer).__name__
        if self.name_of:
            fields["names"] = list(map(self.name_of, parameters))
        if self.name_of and self.outer is not None:
            fields["outer_names"] = list(map(self.name_of, parameters_of(self.outer)))
        return fields

    @contextlib.contextmanager
    def loading(self, stored: Stored | None) -> Iterator[Stored]:
        """The block loads the wrapped optimizer's part. If anything raises, nothing has changed."""
        if stored is None:
            stored = {"version": 1, "local_steps": 0, "agreed": {}, "local": {}}
        stored = self._checked(stored)
        undo = [snapshot(each) for each in (self.optimizer, self.outer) if each is not None]
        try:
            yield stored
            if self.outer is not None:
                load_outer(self.outer, stored["outer"])
            if stored["version"] == 1:
                is_suspect = self.steps_alone and FROM_ANY_RANK in stored
                moments.repair_if_mixed(self.optimizer, is_suspect)
        except BaseException:
            for restore in undo:
                restore()
            raise
        stateless = set(stored["stateless"])
        for index, each in enumerate(parameters_of(self.optimizer)):
            if index in stateless:
                self.optimizer.state.pop(each, None)
        self.load_steps(stored)

    def _checked(self, stored: Stored) -> Stored:
        if not isinstance(stored, Mapping):
            raise ValueError(f"adasum: this state's {KEY!r} is {type(stored).__name__}, not a dict")
        check_version(stored, VERSION)
        stored = {**_ADDED_IN_VERSION_2, **stored} if stored["version"] == 1 else stored
        for field in ("local_steps", "agreed", "local", *_ADDED_IN_VERSION_2):
            if field not in stored:
                raise ValueError(f"adasum: this state lacks the field {field!r}")
        stored = fitted(stored, self.description())
        self._check_values(stored, "agreed", "local")
        self._check_values(stored, "local", "agreed")
        return stored

    def _check_values(self, stored: Stored, field: str, other: str) -> None:
        parameters = dict(enumerate(parameters_of(self.optimizer)))
        if not isinstance(stored[field], Mapping) or not isinstance(stored[other], Mapping):
            raise ValueError(f"adasum: in this state, {field!r} and {other!r} must be dicts")
        for index, value in stored[field].items():
            place = f"adasum: in this state's {field!r}, parameter {index!r}"
            if not isinstance(value, torch.Tensor) or value.is_meta or value.is_sparse:
                raise ValueError(f"{place} is not a dense tensor with values")
            if index not in parameters or value.shape != parameters[index].shape:
                raise ValueError(
                    f"{place} has shape {list(value.shape)}, but there is no such parameter"
                )
            if index not in stored[other]:
                raise ValueError(f"{place} has a value, but none in {other!r}")

    @torch.no_grad()
    def load_steps(self, stored: Stored) -> None:
        self.steps.forget()
        parameters = parameters_of(self.optimizer)
        for index, agreed in stored["agreed"].items():
            parameter = parameters[index]
            self.steps.remember([parameter.copy_(agreed)])
            parameter.copy_(stored["local"][index])
        self.steps.count = stored["local_steps"]
        self.steps.stepped = bool(stored["local_steps"] and stored["agreed"])
        self.steps.watch_for_edits(self._reducer)


def snapshot(optimizer: Optimizer) -> Callable[[], None]:
    """Returns a function that undoes a load, or a first step's effect on the optimizer."""
    state, groups = optimizer.state, optimizer.param_groups
    dicts: list[dict[Any, Any]] = [state, *groups]
    kept = [(each, dict(each)) for each in dicts]

    def restore() -> None:
        for live, contents in kept:
            live.clear()
            live.update(contents)
        optimizer.state, optimizer.param_groups = state, groups

    return restore

"""What DistributedOptimizer adds to the wrapped optimizer's stored state."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from torch_adasum._optimizer.local_steps import LocalSteps
from torch_adasum._optimizer.outer import parameters_of
from torch_adasum._stored import check_version

KEY = "adasum"
VERSION = 2
_ADDED_IN_VERSION_2 = {"per_rank": True, "started": True, "outer": None}

Stored = dict[str, Any]


def key_beside(name: str) -> str:
    """Where several optimizers share a dict, each goes by the name of its first parameter."""
    return f"{KEY}:{name}"


def own_keys(state_dict: Mapping[Any, Any]) -> list[str]:
    return [
        key
        for key, value in state_dict.items()
        if str(key).split(":")[0] == KEY and isinstance(value, dict) and "local_steps" in value
    ]


def own_part(state_dict: Stored) -> Stored | None:
    """Of one optimizer's state, whether that is keyed by index or by name."""
    names = (name for group in state_dict.get("param_groups", []) for name in group["params"])
    return state_dict.get(key_beside(next(names, "")), state_dict.get(KEY))


def without_own(state_dict: Stored) -> Stored:
    keys = own_keys(state_dict)
    return {key: value for key, value in state_dict.items() if key not in keys}


def check_fits(stored: Stored, takes_local_steps: bool, has_outer: bool) -> None:
    """What can be told without the state's tensors."""
    check_version(stored, VERSION)
    count = stored.get("local_steps")
    if type(count) is not int or count < 0:
        raise ValueError(
            f"adasum: in this state, local_steps is {count!r}, but must be a whole number from 0 up"
        )
    if (count or stored.get("agreed")) and not takes_local_steps:
        raise ValueError(
            "adasum: this state holds local steps that were never reduced, but this optimizer "
            "reduces gradients; call synchronize() before saving it"
        )
    if stored.get("outer") is not None and not has_outer:
        raise ValueError(
            "adasum: this state holds an outer optimizer's; pass outer_optimizer, or set the "
            "state's field 'outer' to None to go on without it"
        )


class Checkpoint(NamedTuple):
    optimizer: Optimizer
    outer: Optimizer | None
    steps: LocalSteps
    takes_local_steps: bool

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
            "per_rank": self.takes_local_steps,
            "started": bool(self.optimizer.state),
            "outer": None if self.outer is None else self.outer.state_dict(),
        }

    @contextlib.contextmanager
    def loading(self, stored: Stored | None) -> Iterator[None]:
        """The block loads the wrapped optimizer's part. If anything raises, nothing has changed."""
        if stored is None:
            stored = {"version": 1, "local_steps": 0, "agreed": {}, "local": {}}
        stored = self._checked(stored)
        undo = [snapshot(each) for each in (self.optimizer, self.outer) if each is not None]
        try:
            yield
            if self.outer is not None and stored["outer"] is not None:
                self.outer.load_state_dict(stored["outer"])
        except BaseException:
            for restore in undo:
                restore()
            raise
        if not stored["started"]:
            self.optimizer.state.clear()
        if self.outer is not None and stored["outer"] is None:
            self.outer.state.clear()  # its momentum belongs to the training that was left
        self._load_steps(stored)

    def _checked(self, stored: Stored) -> Stored:
        if not isinstance(stored, Mapping):
            raise ValueError(f"adasum: this state's {KEY!r} is {type(stored).__name__}, not a dict")
        check_version(stored, VERSION)
        stored = {**_ADDED_IN_VERSION_2, **stored} if stored["version"] == 1 else stored
        for field in ("local_steps", "agreed", "local", *_ADDED_IN_VERSION_2):
            if field not in stored:
                raise ValueError(f"adasum: this state lacks the field {field!r}")
        check_fits(stored, self.takes_local_steps, self.outer is not None)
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
    def _load_steps(self, stored: Stored) -> None:
        self.steps.forget()
        parameters = parameters_of(self.optimizer)
        for index, agreed in stored["agreed"].items():
            parameter = parameters[index]
            self.steps.remember([parameter.copy_(agreed)])
            parameter.copy_(stored["local"][index])
        self.steps.count = stored["local_steps"]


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

"""Which reductions each gradient holds, and so how far a step that uses it is stretched."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, islice
from typing import Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from torch_adasum._attach.stretch import Held, Layer, Measurement, measure
from torch_adasum._collectives import reduce_now
from torch_adasum._group import step_guard
from torch_adasum._native import C
from torch_adasum._optimizer.checksum import checksums
from torch_adasum._reduction import contents

# Bounds the memory of a model that is never stepped.
_MOST_UNREAD = 1 << 14
_NOTHING = Held()


@dataclass
class Norms:
    """Of one call. The table stays on its device until a step needs the rows."""

    layers: Sequence[Layer]
    table: torch.Tensor
    backend: C.Backend
    first: int = 0  # of its rows in the table
    # The layers whose result was added to an earlier one. For the others, it is the whole gradient.
    added: Sequence[Layer] = ()
    # For each of those, whether this rank's shard of the earlier one had anything but zeros.
    added_to_nonzero: torch.Tensor | None = None


class Gradients(Protocol):
    """Those of one part of the model."""

    def layers(self) -> Iterable[tuple[torch.Tensor, Layer]]: ...

    def is_in_use(self) -> bool:
        """False once their wrapper or its group is gone, or they have a newer wrapper."""

    def is_reduced(self, parameter: torch.Tensor, is_new: bool) -> bool:
        """False if its gradient may hold something of this rank's alone.

        `is_new` says that the step follows a reduction, which saves a closer look.
        """


@dataclass
class _Turn:
    """An optimizer's latest step. A *round* is the backward passes between two steps of any."""

    round: int = 0
    shared: Measurement | None = None  # by another optimizer, for this one's step in `shared_in`
    shared_in: int = -1


class Ledger:
    """The wrappers and optimizers keep it alive, and it keeps none of them."""

    def __init__(self, report: Callable[[Measurement], None]) -> None:
        self.report = report
        self.parts: list[Gradients] = []
        self.is_split = False  # whether a rank has only a shard of a gradient
        self.before_first_step: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._unread: deque[Norms] = deque(maxlen=_MOST_UNREAD)
        self._held: dict[Layer, Held] = {}
        self._turns: weakref.WeakKeyDictionary[Optimizer, _Turn] = weakref.WeakKeyDictionary()
        self._round = 0
        self._has_stepped = True  # in this round
        self._backend: C.Backend | None = None

    def record(self, norms: Norms) -> None:
        self._round += self._has_stepped
        self._has_stepped, self._backend = False, norms.backend
        self._unread.append(norms)

    def forget(self) -> None:
        self._unread.clear()
        self._held.clear()
        self._round, self._has_stepped = 0, True
        self._turns.update({each: _Turn() for each in self._turns})

    def enter(self, optimizer: Optimizer) -> None:
        self._turns.setdefault(optimizer, _Turn())

    def is_in_use(self) -> bool:
        return any(part.is_in_use() for part in self.parts)

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        ours = {id(parameter) for part in self.parts for parameter, _ in part.layers()}
        return any(id(each) in ours for each in parameters_of(optimizer))

    def has_reduced_for(self, optimizer: Optimizer) -> bool:
        """Since its latest step."""
        return self._turns[optimizer].round != self._round

    def has_overflowed(self) -> bool:
        """In the latest reductions, which no step has followed. It does not communicate."""
        latest = {layer: (each, i) for each in self._unread for i, layer in enumerate(each.layers)}
        rows = [each.table[each.first + i] for each, i in latest.values()]
        return not all(math.isfinite(sum(row)) for row in _to_host(rows))

    def measure(self, optimizer: Optimizer) -> tuple[Measurement, bool]:
        """For a step that is about to change weights, and whether a GradScaler skips that."""
        known = {id(p): (part, layer) for part in self.parts for p, layer in part.layers()}
        own = _gradients_of(optimizer)
        is_new = self.has_reduced_for(optimizer)
        self._check_reduced(type(optimizer).__name__, own, known, is_new)

        turn, team, used = self._turns[optimizer], [], {}
        if is_new and turn.shared_in != self._round:
            team = self._team_of(optimizer, known)
            every = [*own, *(each for other in team for each in _gradients_of(other))]
            used = {known[id(p)][1]: gradient for p, gradient in every if id(p) in known}
        is_nonzero, is_skipped = self._read(optimizer, list(used.values()))

        if is_new and turn.shared_in == self._round and turn.shared is not None:
            result = turn.shared
        else:
            flags = zip(used, is_nonzero, strict=True)
            result = measure({each: self._held.get(each, _NOTHING) for each, f in flags if f})
        for other in team:
            self._turns[other].shared, self._turns[other].shared_in = result, self._round
        turn.round, self._has_stepped = self._round, True
        return result, is_skipped

    def _check_reduced(
        self,
        kind: str,
        gradients: list[tuple[torch.Tensor, torch.Tensor]],
        known: dict[int, tuple[Gradients, Layer]],
        is_new: bool,
    ) -> None:
        strays = [
            (known.get(id(p)), gradient)
            for p, gradient in gradients
            if id(p) not in known or not known[id(p)][0].is_reduced(p, is_new)
        ]
        if strays:  # zeros do no harm, and get_state_dict() takes a step with them
            strays = [*compress(strays, contents.nonzero([each for _, each in strays]).tolist())]
        if not strays:
            return
        ours = [each for each, _ in strays if each is not None]
        if len(ours) < len(strays):
            _refuse_unknown(kind)
        # A penalty's own backward pass, after the reduction, adds the same on all ranks.
        parts = {id(part): part for part, _ in ours}.values()
        may_agree = is_new and all(part.is_in_use() for part in parts)
        if not (may_agree and self._ranks_agree_on([each for _, each in strays])):
            _refuse_unreduced(kind, ours[0][1].name)

    def _ranks_agree_on(self, gradients: list[torch.Tensor]) -> bool:
        if self._backend is None or self.is_split:
            return False
        own = sum(sum(checksums([each.to_dense()], {})) for each in gradients) % 2**62
        bounds = torch.tensor([own, -own], device="cpu")
        reduce_now(self._backend, bounds, dist.ReduceOp.MAX)
        return not bounds.sum()

    def _team_of(
        self, optimizer: Optimizer, known: dict[int, tuple[Gradients, Layer]]
    ) -> list[Optimizer]:
        """The same model's other optimizers that step along with this one, and not in turns."""

        def models_of(each: Optimizer) -> set[int]:
            return {known[id(p)][1].model for p in parameters_of(each) if id(p) in known}

        last = self._turns[optimizer].round
        level = [
            each for each, t in self._turns.items() if each is not optimizer and t.round == last
        ]
        models = models_of(optimizer) if level else set()
        return [each for each in level if models & models_of(each)]

    def _read(
        self, optimizer: Optimizer, gradients: list[torch.Tensor]
    ) -> tuple[list[float], bool]:
        """Takes in the new norms, with one wait for each GPU. Tells which gradients are nonzero."""
        unread = list(self._unread)
        self._unread.clear()
        tables = [each.table[each.first : each.first + len(each.layers)] for each in unread]
        flags = [each.added_to_nonzero for each in unread if each.added_to_nonzero is not None]
        flags.append(contents.nonzero(gradients))
        device = tables[0].device if tables else flags[-1].device
        joined = torch.cat([each.to(device, non_blocking=True) for each in flags])
        if self._backend is not None and self.is_split and len(joined):
            reduce_now(self._backend, joined, dist.ReduceOp.MAX)
        step_guard.confirm_calls(optimizer)
        if unread and device.type == "cpu":  # the loop may have caught the error of backward()
            unread[-1].backend.throw_if_unusable()
        found_inf = getattr(optimizer, "found_inf", None)  # GradScaler's, for a fused optimizer
        skips = [] if found_inf is None else [found_inf]
        *rest, answers = _to_host([*tables, *skips, joined])

        is_nonzero = iter(answers)
        for each, table in zip(unread, rest, strict=False):
            asked = each.added_to_nonzero is not None
            added = {layer for layer in each.added if not asked or next(is_nonzero)}
            for i, layer in enumerate(each.layers):
                before = self._held.get(layer, _NOTHING) if layer in added else _NOTHING
                of_inputs, of_result, inputs = table[3 * i : 3 * i + 3]
                self._held[layer] = before.plus(of_inputs, of_result, inputs, layer.elements)
        return list(is_nonzero), bool(skips and rest[-1][0])


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _gradients_of(optimizer: Optimizer) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [(p, gradient) for p in parameters_of(optimizer) if (gradient := p.grad) is not None]


def _refuse_unknown(kind: str) -> None:
    raise RuntimeError(
        f"adasum: this {kind} has a parameter that is not in the attached model, or that DDP or "
        "FSDP2 ignores, so the ranks would train apart. Wrap the model anew, and attach it. If it "
        "trains several models, give attach all of them in one nn.ModuleList."
    )


def _refuse_unreduced(kind: str, name: str) -> None:
    raise RuntimeError(
        f"adasum: the gradient of {name} was not reduced by attach, so {kind} must not step. The "
        "last backward pass of a step must follow a forward pass of the attached DDP, outside "
        "no_sync(), and reach every layer that is not frozen, unless DDP has "
        "find_unused_parameters=True. After changing the model's device or dtype, or thawing "
        "layers under a static graph or the Python reducer, wrap it anew. With a new wrapper, call "
        "attach again."
    )


def _to_host(tensors: list[torch.Tensor]) -> list[list[float]]:
    """Each one's elements, with one wait for each device."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for each in tensors:
        by_device.setdefault(each.device, []).append(each.flatten())
    values = {device: iter(torch.cat(some).tolist()) for device, some in by_device.items()}
    return [list(islice(values[each.device], each.numel())) for each in tensors]

"""Which reductions each gradient holds, and so how far a step that uses it is stretched."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from torch_adasum._attach.clock import Clock, Pace
from torch_adasum._attach.gradients import Gradients, check_reduced
from torch_adasum._attach.stretch import SKIPPED, Layer, Measurement
from torch_adasum._collectives import reduce_now
from torch_adasum._group import step_guard
from torch_adasum._native import C
from torch_adasum._reduction import contents

# Bounds the memory of a model that is never stepped.
_MOST_UNREAD = 1 << 14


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

    def rows(self) -> torch.Tensor:
        return self.table[self.first : self.first + len(self.layers)]


class Step(NamedTuple):
    measurement: Measurement
    pace: Pace
    is_skipped: bool  # by a GradScaler
    has_reduced: bool  # since its optimizer's last step


@dataclass
class _Turn:
    """An optimizer's latest step. A *round* is the backward passes between two steps of any."""

    round: int = 0
    shared: Measurement | None = None  # by another optimizer, for this one's step in `shared_in`
    shared_in: int = -1


class Ledger:
    """The wrappers and optimizers keep it alive, and it keeps none of them."""

    def __init__(self, clock: Clock, report: Callable[[Measurement], None]) -> None:
        self.clock = clock
        self.leader: Callable[[], Optimizer | None] = lambda: None  # whose steps move the clock
        self._report = report
        self._overflows_counted = 0  # of the unread
        self._latest: Step | None = None
        self.parts: list[Gradients] = []
        self.ranks: list[int] = []  # by position, unless those are the same
        self.is_split = False  # whether a rank has only a shard of a gradient
        self.before_first_step: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._unread: deque[Norms] = deque(maxlen=_MOST_UNREAD)
        self._held = C.Holdings()
        self._turns: weakref.WeakKeyDictionary[Optimizer, _Turn] = weakref.WeakKeyDictionary()
        self._round = 0
        self._has_stepped = True  # in this round
        self._backend: C.Backend | None = None

    def introduce(self, layers: Iterable[Layer]) -> None:
        for each in layers:
            self._held.introduce(each.number, each.name, each.elements, each.is_double)

    def record(self, norms: Norms) -> None:
        self._round += self._has_stepped
        self._has_stepped, self._backend = False, norms.backend
        self._unread.append(norms)

    def forget(self) -> None:
        self._unread.clear()
        self._held.forget()
        self._overflows_counted = 0
        self._round, self._has_stepped = 0, True
        self._turns.update({each: _Turn() for each in self._turns})

    def enter(self, optimizer: Optimizer) -> None:
        leader = self.leader()
        if optimizer not in self._turns and (leader is None or _overlap(leader, optimizer)):
            self.leader = weakref.ref(optimizer)  # it has replaced that one
        self._turns.setdefault(optimizer, _Turn())

    def is_in_use(self) -> bool:
        return any(part.is_in_use() for part in self.parts)

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        ours = {id(parameter) for part in self.parts for parameter, _ in part.layers()}
        return any(id(each) in ours for each in parameters_of(optimizer))

    def has_reduced_for(self, optimizer: Optimizer) -> bool:
        """Since its latest step."""
        return self._turns[optimizer].round != self._round

    def count_overflows(self) -> bool:
        """Moves the clock for steps that were skipped, and tells whether the latest was one.

        When a rank asks does not change how far.
        """
        unread = list(self._unread)
        return self._count_overflows(unread, _to_host([each.rows() for each in unread]))

    def _count_overflows(self, unread: list[Norms], tables: list[list[float]]) -> bool:
        overflows, has_overflowed = 0, False
        seen: set[Layer] = set()
        if not all(math.isfinite(sum(table)) for table in tables):
            for each, table in zip(unread, tables, strict=True):
                if not seen.isdisjoint({*each.layers} - {*each.added}):  # the next step's
                    seen, has_overflowed = set(), False
                seen.update(each.layers)
                if not has_overflowed and not math.isfinite(sum(table)):
                    overflows, has_overflowed = overflows + 1, True
        for _ in range(self._overflows_counted, overflows):
            self.clock.tick()
        self._overflows_counted = overflows
        return has_overflowed

    def conclude(self, optimizer: Optimizer, step: Step) -> None:
        measurement = step.measurement
        stretched = replace(measurement, stretch=step.pace.stretch)
        self._report(SKIPPED if step.is_skipped else stretched)
        # One that is not finite has been counted as an overflow.
        counts = optimizer is self.leader() and measurement.is_finite
        if counts and (step.has_reduced or is_real_step(optimizer)):
            self.clock.tick(step.pace)

    def measure(self, optimizer: Optimizer) -> Step:
        """For a step that is about to change weights."""
        known = {id(p): (part, layer) for part in self.parts for p, layer in part.layers()}
        own = _gradients_of(optimizer)
        is_new = self.has_reduced_for(optimizer)
        replicas = None if self.is_split else self._backend
        check_reduced(type(optimizer).__name__, own, known, is_new, replicas)

        turn, team, used = self._turns[optimizer], [], {}
        if is_new and turn.shared_in != self._round:
            team = self._team_of(optimizer, known)
            every = [*own, *(each for other in team for each in _gradients_of(other))]
            used = {known[id(p)][1]: gradient for p, gradient in every if id(p) in known}
        is_nonzero, is_skipped = self._read(optimizer, list(used.values()))

        if is_new and turn.shared_in == self._round and turn.shared is not None:
            result = turn.shared
        else:
            result = self._measure([each.number for each in compress(used, is_nonzero)])
        for other in team:
            self._turns[other].shared, self._turns[other].shared_in = result, self._round
        turn.round, self._has_stepped = self._round, True
        # A team's first step may have moved the clock, and all of its steps have one pace.
        is_shared = self._latest is not None and self._latest.measurement is result
        pace = self._latest.pace if self._latest and is_shared else self.clock.pace(result)
        self._latest = Step(result, pace, is_skipped, is_new)
        return self._latest

    def _measure(self, layers: list[int]) -> Measurement:
        inputs = math.ceil(self.clock.count_ranks() / self.clock.block)
        found = Measurement(*self._held.measure(layers, inputs))
        if self.ranks and found.cut_rank >= 0:
            return replace(found, cut_rank=self.ranks[found.cut_rank])
        return found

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
        tables = [each.rows() for each in unread]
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

        self._count_overflows(unread, rest[: len(unread)])
        self._overflows_counted = 0
        is_nonzero = iter(answers)
        for each, table in zip(unread, rest, strict=False):
            asked = each.added_to_nonzero is not None
            added = [layer.number for layer in each.added if not asked or next(is_nonzero)]
            self._held.take([layer.number for layer in each.layers], table, added)
        return list(is_nonzero), bool(skips and rest[-1][0])


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def is_real_step(optimizer: Optimizer) -> bool:
    """False for that of get_state_dict(), which has zeros for its rate and its gradients."""
    rates = (group.get("lr") for group in optimizer.param_groups)
    if any(getattr(each, "is_cuda", False) or each != 0 for each in rates):  # no GPU is waited for
        return True
    return bool(contents.nonzero([gradient for _, gradient in _gradients_of(optimizer)]).any())


def _overlap(one: Optimizer, other: Optimizer) -> bool:
    return not {*map(id, parameters_of(one))}.isdisjoint(map(id, parameters_of(other)))


def _gradients_of(optimizer: Optimizer) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [(p, gradient) for p in parameters_of(optimizer) if (gradient := p.grad) is not None]


def _to_host(tensors: list[torch.Tensor]) -> list[list[float]]:
    """Each one's elements, with one wait for each device."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for each in tensors:
        by_device.setdefault(each.device, []).append(each.flatten())
    values = {device: iter(torch.cat(some).tolist()) for device, some in by_device.items()}
    return [list(islice(values[each.device], each.numel())) for each in tensors]

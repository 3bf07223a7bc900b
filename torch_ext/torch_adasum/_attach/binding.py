"""Takes over a model's reductions and its optimizers' steps."""

import logging
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from torch_adasum._attach.checks import (
    check_data_parallel,
    check_model,
    check_ownership,
    inner_optimizers,
)
from torch_adasum._attach.clock.clock import Clock, RunningClock
from torch_adasum._attach.measurement import Measurement
from torch_adasum._attach.meter import Meter
from torch_adasum._attach.stretch import step
from torch_adasum._attach.unreduced import Gradients
from torch_adasum._attach.wrappers import alone
from torch_adasum._attach.wrappers.find import find_wrappers, names_of
from torch_adasum._attach.wrappers.mesh import Settings, connect
from torch_adasum._attach.wrappers.wrapper import Wrapper
from torch_adasum._group.registry import backend_of, is_adasum, world_can_change
from torch_adasum._native import C

_log = logging.getLogger("torch_adasum")

# Each optimizer, DDP module and group of FSDP's parameters that has been attached.
_bound: "weakref.WeakKeyDictionary[Any, Binding]" = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Binding:
    """The state behind one Attachment: its clock, and the model and optimizers that it has bound.

    It holds those weakly, so that keeping an attachment for its stats keeps no model alive.
    """

    settings: Settings

    def __post_init__(self) -> None:
        self.clock = Clock(self.settings.tuned_for, self.settings.keep)
        self.meter: Callable[[], Meter | None] = lambda: None
        self.backend: C.Backend | None = None
        self.latest = Measurement()
        self._gradients: weakref.WeakKeyDictionary[Any, Gradients] = weakref.WeakKeyDictionary()
        self._named: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """Lightning's ddp_spawn copies the trainer to its ranks, before anything is bound."""
        return Binding, (self.settings,)

    def current_clock(self) -> Clock:
        if meter := self.meter():
            meter.count_overflows()  # a GradScaler does not even call step() for those
        return self.clock

    def bind(self, model: object, given: list[object]) -> None:
        """A trainer calls this each time it trains, with a model and optimizers new or old."""
        earlier = _bound.get(given[0]) if isinstance(given[0], Optimizer) else None
        if earlier is not None and earlier.settings == self.settings:  # for a new wrapper
            self.clock = earlier.clock
        is_alone = not world_can_change() and not (
            dist.is_initialized() and dist.get_world_size() > 1
        )
        if is_alone and (self.settings.keep is None or self.settings.tuned_for == 1):
            alone.count_steps(given[0], self.clock)
        else:
            self._bind(check_model(model), given, is_alone)
        if isinstance(given[0], Optimizer):
            _bound[given[0]] = self

    def _bind(self, model: nn.Module, given: list[object], is_alone: bool) -> None:
        optimizers = [inner for each in given for inner in inner_optimizers(each)]
        wrappers, names = find_wrappers(model), names_of(model)
        owners = [wrapper.owner for wrapper in wrappers] or [model]
        if wrappers or not is_alone:
            check_data_parallel(wrappers)
            check_ownership(optimizers, wrappers, names)
        if any(_bound.get(each, self) is not self for each in owners):
            raise RuntimeError(
                "adasum: this model is already attached. Call attach once; it finds optimizers "
                "that are made later by itself."
            )
        stretches = not self.settings.is_plain(len(wrappers[0].dp_group) if wrappers else 1)
        recipes = step.prepare(optimizers) if stretches else {}

        # The meter of an earlier model may be garbage that only some ranks have collected.
        is_known = any(each in _bound for each in owners)
        meter = (self.meter() if is_known else None) or Meter(self.clock, self._report)
        if fresh := [wrapper for wrapper in wrappers if wrapper.owner not in _bound]:
            self._take_over(fresh, names, meter)
        elif not wrappers and model not in _bound:
            layers = [(p, meter.add_layer(p, name, model)) for name, p in model.named_parameters()]
            self._gradients[model] = alone.ScaledGradients(layers, self.clock.scale())
            _bound[model] = self
        self.meter = weakref.ref(meter)
        meter.gradients = [self._gradients[each] for each in owners if each in self._gradients]
        if stretches:
            meter.leader = weakref.ref(optimizers[0])
            step.stretch_steps(meter, recipes)
            for each in given:
                _refresh_wrapper(each)
            self._announce()
        else:
            alone.count_steps(given[0], self.clock)
        _bound.update(dict.fromkeys([*given, *optimizers], self))

    def _take_over(
        self, wrappers: list[Wrapper], names: dict[torch.Tensor, str], meter: Meter
    ) -> None:
        for wrapper in wrappers:
            wrapper.check()
        reducers = connect(wrappers, names, self.settings, meter)
        group = (meter.reducer and meter.reducer.group) or wrappers[0].group
        self.backend = backend_of(group) if is_adasum(group) else None
        for wrapper, reducer in zip(wrappers, reducers, strict=True):
            layers = [
                meter.add_layer(each, names.get(each, f"parameter {number}"), wrapper.model)
                for number, each in enumerate(wrapper.parameters)
            ]
            if reducer is not None:
                gradients = wrapper.install(reducer, layers, is_join_safe=self.clock.in_blocks)
                self._gradients[wrapper.owner] = gradients
            if not world_can_change():  # a rank that joins later would have other buckets
                wrapper.follow_thawing()
            _bound[wrapper.owner] = self

    def _report(self, measurement: Measurement) -> None:
        self.latest, rank = measurement, measurement.cut_rank
        if measurement.cut_share > 0.5 and rank not in self._named and _is_first_process():
            self._named.add(rank)
            _log.warning(
                "adasum: the gradient of %s was far longer than the others in step %d, and was cut "
                "to their length. If stats() keeps naming it, check its data and its device.",
                *(f"rank {rank}" if rank >= 0 else "several ranks", self.clock.now.steps_taken + 1),
            )

    def _announce(self) -> None:
        """Loudly, since many scripts already scale their rate or divide their accumulation."""
        ranks, keep = self.clock.count_ranks(), self.settings.keep
        if ranks != self.settings.tuned_for and not world_can_change() and _is_first_process():
            _log.warning(
                "adasum: %d rank%s, so %.3g times the tuned run's batch if each rank's is "
                "unchanged. Scaling %s. Do not also scale the rate or divide the accumulation.",
                *(ranks, "s" * (ranks > 1), ranks / self.settings.tuned_for),
                f"the step and the clock, to keep the {keep}" if keep else "only the step",
            )


def _is_first_process() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def _refresh_wrapper(optimizer: Any) -> None:
    """With a GradScaler, Accelerate keeps the step() that it found. Unpickling takes it anew."""
    if type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer.__setstate__({})


def settings_of(optimizer: Optimizer) -> Settings | None:
    return _bound[optimizer].settings if optimizer in _bound else None


def clocks_of(optimizers: Iterable[Optimizer]) -> list[RunningClock]:
    clocks = {_bound[each].clock: None for each in optimizers if each in _bound}
    return [*map(RunningClock, clocks)]


def forget_reductions(optimizer: Optimizer) -> None:
    """They would count in the next stretch on the old ranks, and not on a new one."""
    if optimizer in _bound and (meter := _bound[optimizer].meter()):
        meter.forget()

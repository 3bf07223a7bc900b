"""`attach`: Adasum's gradient at one rank's length, and a step stretched to match."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from torch_adasum._attach import step, trainers
from torch_adasum._attach.checks import (
    check_data_parallel,
    check_model,
    check_not_pipelined,
    check_ownership,
    inner_optimizers,
)
from torch_adasum._attach.ledger import Gradients, Ledger
from torch_adasum._attach.mesh import connect
from torch_adasum._attach.model import find_parts, names_of
from torch_adasum._attach.part import Part
from torch_adasum._attach.stretch import SKIPPED, Layer, Measurement
from torch_adasum._group.registry import backend_of, is_adasum, world_can_change
from torch_adasum._native import C
from torch_adasum._options import whole_number
from torch_adasum._reduction.compression import check_compression

_LATENESS = ["adasum/late_rank", "adasum/late_share", "adasum/late_seconds"]

# Each optimizer, DDP module and group of FSDP's parameters that has been attached.
_attached: "weakref.WeakKeyDictionary[Any, Attachment]" = weakref.WeakKeyDictionary()


class Attachment:
    """What `attach` returns. Training goes on whether or not it is kept."""

    def __init__(self, tuned_for: int, compression: torch.dtype | None, whole_model: bool) -> None:
        self._tuned_for = tuned_for
        self._compression = compression
        self._whole_model = whole_model
        # Both weakly, so that keeping this for its stats keeps no model alive.
        self._ledger: Callable[[], Ledger | None] = lambda: None
        self._gradients: weakref.WeakKeyDictionary[Any, Gradients] = weakref.WeakKeyDictionary()
        self._backend: C.Backend | None = None
        self._block = 1
        self._layer_count = 0
        self._latest = Measurement()

    def __reduce__(self) -> tuple[Any, ...]:
        """Lightning's ddp_spawn copies the trainer to its ranks, before anything is bound."""
        return Attachment, (self._tuned_for, self._compression, self._whole_model)

    def stats(self) -> dict[str, float]:
        """Figures of the latest step, the same on all ranks. It does not communicate.

        Keys:
            adasum/stretch: how many times longer the step was than the optimizer's own.
            adasum/effective_ranks: an estimate of how many ranks' worth of progress it made.
            adasum/skipped: 1, only if a GradScaler skipped the step. The two above are then 0.
            adasum/agreement/NAME: 1 if the ranks' gradients of that parameter were equal, and 0 if
                they were orthogonal.
            adasum/late_rank: the rank that keeps the others waiting step after step, or -1.
            adasum/late_share: the share of the time that they have lately waited for it alone.
            adasum/late_seconds: what such ranks have cost so far.
        """
        lateness = self._backend.lateness() if self._backend else ()
        ledger = self._ledger()
        # A GradScaler does not even call step(), unless the optimizer is fused.
        latest = SKIPPED if ledger and ledger.has_overflowed() else self._latest
        return {
            "adasum/stretch": latest.stretch,
            "adasum/effective_ranks": self._block * latest.stretch**2,
            **({"adasum/skipped": 1.0} if latest is SKIPPED else {}),
            **dict(zip(_LATENESS, map(float, lateness), strict=False)),
            **{f"adasum/agreement/{name}": value for name, value in latest.agreements().items()},
        }

    def _report(self, measurement: Measurement) -> None:
        self._latest = measurement
        if self._backend and world_can_change():
            self._block = min(self._tuned_for, self._backend.size())

    def _bind(self, model: object, given: list[object]) -> None:
        """A trainer calls this each time it trains, with a model and optimizers new or old."""
        can_change = world_can_change()
        if not dist.is_initialized() or (dist.get_world_size() == 1 and not can_change):
            return
        model = check_model(model)
        optimizers = [inner for each in given for inner in inner_optimizers(each)]
        parts, names = find_parts(model), names_of(model)
        check_data_parallel(parts)
        if any(_attached.get(part.owner, self) is not self for part in parts):
            raise RuntimeError(
                "adasum: this model is already attached. Call attach once; it finds optimizers "
                "that are made later by itself."
            )
        check_ownership(optimizers, parts, names)
        check_not_pipelined(set(model.modules()))
        ranks = len(parts[0].column)
        # With compression alone L is 1, but only a step reads and frees the reductions' norms.
        stretches = self._tuned_for < ranks or can_change or (ranks > 1 and bool(self._compression))
        recipes = step.prepare(optimizers) if stretches else {}

        ledger = self._ledger() or Ledger(self._report)
        if fresh := [part for part in parts if part.owner not in _attached]:
            self._take_over(fresh, names, ledger)
        self._ledger = weakref.ref(ledger)
        ledger.parts = [self._gradients[p.owner] for p in parts if p.owner in self._gradients]
        if stretches:
            ledger.before_first_step.update(model.modules())
            step.stretch_steps(ledger, recipes)
            for wrapper in given:
                trainers.refresh_wrapper(wrapper)
        _attached.update(dict.fromkeys([*given, *optimizers], self))

    def _take_over(self, parts: list[Part], names: dict[torch.Tensor, str], ledger: Ledger) -> None:
        for part in parts:
            part.check()
        channels = connect(
            parts, names, self._tuned_for, self._compression, self._whole_model, ledger
        )
        self._block = min(self._tuned_for, len(parts[0].column))
        group = channels[0].group if channels[0] else parts[0].group
        self._backend = backend_of(group) if is_adasum(group) else None
        first_layers: dict[torch.nn.Module, int] = {}  # which number the models
        for part, channel in zip(parts, channels, strict=True):
            model = first_layers.setdefault(part.model, self._layer_count)
            layers = [
                Layer.of(each, number, names.get(each, f"parameter {number}"), model)
                for number, each in enumerate(part.parameters, self._layer_count)
            ]
            self._layer_count += len(layers)
            if channel is not None:
                self._gradients[part.owner] = part.install(channel, layers)
            if not world_can_change():  # a rank that joins later would have other buckets
                part.follow_thawing()
            _attached[part.owner] = self


def settings_of(optimizer: Optimizer) -> object:
    """What it was attached with, or None."""
    attachment = _attached.get(optimizer)
    return attachment and (attachment._tuned_for, attachment._compression)


def forget_reductions(optimizer: Optimizer) -> None:
    """They would count in the next stretch on the old ranks, and not on a new one."""
    if optimizer in _attached and (ledger := _attached[optimizer]._ledger()):
        ledger.forget()


def attach(
    model: Any,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    tuned_for: int = 1,
    compression: torch.dtype | None = None,
    *,
    whole_model: bool = False,
) -> Attachment:
    """Lets the settings that work on `tuned_for` ranks serve on many more. All ranks call it.

    On one rank, or with no process group, it changes nothing.

    Args:
        model: a model under DDP, `replicate` or `fully_shard`. Or Hugging Face's or Lightning's
            Trainer, before it trains, and then with no optimizer.
        optimizer: the model's optimizer, or a list of them.
        tuned_for: the number of data-parallel ranks on which the settings work. It must divide
            their number now.
        compression: torch.float16 or torch.bfloat16, to send 16 bits for each element.
        whole_model: says that the model's ranks hold all of it, where the job has other ranks too.
    """
    check_compression(compression)
    if not isinstance(whole_model, bool):
        raise TypeError(f"adasum: whole_model is {whole_model!r}, but must be True or False")
    attachment = Attachment(whole_number("tuned_for", tuned_for), compression, whole_model)
    if trainers.is_trainer(model):
        if optimizer is not None:
            raise TypeError("adasum: a trainer brings its own optimizer; call attach(trainer)")
        if _attached.setdefault(model, attachment) is not attachment:
            raise RuntimeError("adasum: this trainer is already attached. Call attach once.")
        trainers.call_before_training(model, attachment._bind)
        return attachment

    optimizers: list[object] = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    if optimizer is None or not optimizers:
        raise TypeError(
            "adasum: attach needs a model and its optimizer, or Hugging Face's or Lightning's "
            f"Trainer, but got only a {type(model).__name__}"
        )
    attachment._bind(model, optimizers)
    return attachment

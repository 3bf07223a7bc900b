"""`attach`: Adasum's gradient at one rank's length, and a step stretched to match."""

import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from torch_adasum._attach import trainers
from torch_adasum._attach.checks import (
    check_data_parallel,
    check_model,
    check_not_pipelined,
    check_ownership,
    plain_optimizer,
    warn_of_unowned,
)
from torch_adasum._attach.mesh import connect
from torch_adasum._attach.model import find_parts, names_of
from torch_adasum._attach.momentum import knows_momentum
from torch_adasum._attach.pending import Pending
from torch_adasum._attach.step import stretch_steps
from torch_adasum._attach.stretch import Layer, Measurement, Norms, measure
from torch_adasum._group.registry import backend_of, is_adasum, world_can_change
from torch_adasum._native import C
from torch_adasum._options import whole_number
from torch_adasum._reduction.compression import check_compression

_LATENESS = ["adasum/late_rank", "adasum/late_share", "adasum/late_seconds"]

# Each optimizer, DDP module and group of FSDP's parameters that has been attached.
_attached: "weakref.WeakKeyDictionary[Any, Attachment]" = weakref.WeakKeyDictionary()


class Attachment:
    """What `attach` returns. Training goes on whether or not it is kept."""

    def __init__(self, tuned_for: int, compression: torch.dtype | None) -> None:
        self._tuned_for = tuned_for
        self._compression = compression
        self._pending: list[Pending] = []  # for each optimizer
        self._layers = WeakTensorKeyDictionary()  # by parameter
        self._before_first_step: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._backend: C.Backend | None = None
        self._block = 1
        self._latest = Measurement()
        self._warned_of_repeats = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Lightning's ddp_spawn copies the trainer to its ranks, before anything is bound."""
        return Attachment, (self._tuned_for, self._compression)

    def stats(self) -> dict[str, float]:
        """Figures of the latest reduced step, the same on all ranks. It does not communicate.

        Keys:
            adasum/stretch: how many times longer the step was than the optimizer's own.
            adasum/effective_ranks: an estimate of how many ranks' worth of progress it made.
            adasum/agreement/NAME: 1 if the ranks' gradients of that parameter were equal, and 0 if
                they were orthogonal.
            adasum/late_rank: the rank that keeps the others waiting step after step, or -1.
            adasum/late_share: the share of the time that they have lately waited for it alone.
            adasum/late_seconds: what such ranks have cost so far.
        """
        lateness = self._backend.lateness() if self._backend else ()
        stretch, agreements = self._latest.stretch, self._latest.agreements()
        return {
            "adasum/stretch": stretch,
            "adasum/effective_ranks": self._block * stretch**2,
            **dict(zip(_LATENESS, map(float, lateness), strict=False)),
            **{f"adasum/agreement/{name}": value for name, value in agreements.items()},
        }

    def _bind(self, model: object, given: list[object]) -> None:
        """A trainer calls this each time it trains, with a model and optimizers new or old."""
        can_change = world_can_change()
        if not dist.is_initialized() or (dist.get_world_size() == 1 and not can_change):
            return
        model, optimizers = check_model(model), [plain_optimizer(each) for each in given]
        parts, names = find_parts(model), names_of(model)
        check_data_parallel(parts)
        if any(_attached.get(part.owner, self) is not self for part in parts):
            raise RuntimeError(
                "adasum: this model is already attached. Call attach once, with a list of all the "
                "optimizers."
            )
        check_ownership(optimizers, parts, names)
        self._before_first_step.update(model.modules())
        check_not_pipelined(self._before_first_step)

        if fresh := [part for part in parts if part.owner not in _attached]:
            for part in fresh:
                part.check()
            channels = connect(fresh, names, self._tuned_for, self._compression, self._record)
            self._block = min(self._tuned_for, len(parts[0].column))
            group = channels[0].group if channels[0] else parts[0].group
            self._backend = backend_of(group) if is_adasum(group) else None
            count = 0
            for part, channel in zip(fresh, channels, strict=True):
                layers = [Layer.of(p, count + i, names) for i, p in enumerate(part.parameters)]
                count += len(layers)
                self._layers.update(dict(zip(part.parameters, layers, strict=True)))
                if channel is not None:
                    part.install(channel, layers)
                _attached[part.owner] = self

        self._pending = []
        if self._block < len(parts[0].column) or can_change:
            warn_of_unowned(optimizers, parts, names)
            for wrapper, optimizer in zip(given, optimizers, strict=True):
                self._stretch_steps_of(optimizer)
                trainers.refresh_wrapper(wrapper)
        _attached.update(dict.fromkeys(optimizers, self))

    def _stretch_steps_of(self, optimizer: Optimizer) -> None:
        kind = type(optimizer).__name__
        if not knows_momentum(optimizer) and optimizer not in _attached:
            warnings.warn(
                f"adasum: attach does not know {kind}'s momentum, so it stretches only the "
                "learning rate",
                stacklevel=4,
            )
        self._pending.append(Pending(kind, self._layers_of(optimizer)))
        stretch_steps(optimizer, self._pending[-1], self._measure)

    def _layers_of(self, optimizer: Optimizer) -> set[Layer]:
        owned = (each for group in optimizer.param_groups for each in group["params"])
        return {self._layers[each] for each in owned if each in self._layers}

    def _record(self, norms: Norms) -> None:
        for pending in self._pending:
            pending.add(norms)

    def _measure(self, optimizer: Optimizer, pending: Pending) -> float:
        if not (reductions := pending.take()):
            return 1.0
        if self._before_first_step:  # a pipeline's stages may have been made after attach
            check_not_pipelined(self._before_first_step)
            self._before_first_step.clear()
        if others := [each for each in self._pending if each is not pending]:
            pending.layers = self._layers_of(optimizer)  # it may have got another group
        theirs = {layer for other in others for layer in other.layers - pending.layers}
        self._latest = measure(reductions, theirs)
        self._block = min(self._tuned_for, reductions[-1].backend.size())  # members may change
        for other in others:
            other.see_step_of_another()
        if self._latest.passes > 1 and not self._warned_of_repeats:
            self._warned_of_repeats = True
            warnings.warn(
                f"adasum: gradients were reduced {self._latest.passes} times for one step, which "
                "differs from accumulating them first. Run all backward passes but the last under "
                "DDP's no_sync(), or after FSDP2's set_requires_gradient_sync(False).",
                stacklevel=1,
            )
        return self._latest.stretch


def settings_of(optimizer: Optimizer) -> object:
    """What it was attached with, or None."""
    attachment = _attached.get(optimizer)
    return attachment and (attachment._tuned_for, attachment._compression)


def forget_reductions(optimizer: Optimizer) -> None:
    """They would count in the next stretch on the old ranks, and not on a new one."""
    for pending in _attached[optimizer]._pending if optimizer in _attached else []:
        pending.forget()


def attach(
    model: Any,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    tuned_for: int = 1,
    compression: torch.dtype | None = None,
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
    """
    check_compression(compression)
    attachment = Attachment(whole_number("tuned_for", tuned_for), compression)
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

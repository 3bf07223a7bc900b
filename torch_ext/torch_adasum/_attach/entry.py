"""Checks attach's arguments, and hands a model or a trainer on."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from torch_adasum._attach.attachment import Attachment
from torch_adasum._attach.binding import Binding
from torch_adasum._attach.trainers import dispatch as trainers
from torch_adasum._attach.wrappers.mesh import Settings
from torch_adasum._options import one_name, positive_number, true_or_false
from torch_adasum._reduction.reducer import check_compression

_trainers: weakref.WeakSet[Any] = weakref.WeakSet()


def attach(
    model: Any,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    tuned_for: float = 1,
    compression: torch.dtype | None = None,
    keep: str | None = None,
    *,
    whole_model: bool = False,
) -> Attachment:
    """Lets the settings of a tuned run serve on any number of ranks. All ranks call it.

    It changes the model and the optimizers in place. The wrapper's gradients are combined by Adasum
    in place of the mean, and shortened to the length that they had in the tuned run. Each `step()`
    is then stretched as far as the ranks' disagreement allows: while it runs, the rate is higher
    and the momentum shorter. Outside it, the optimizers' settings are the user's own. On one rank
    nothing changes, unless `keep` is given with a `tuned_for` other than 1.

    Args:
        model: a model under DDP, `replicate` or `fully_shard`. Or Hugging Face's or Lightning's
            Trainer, before it trains, and then with no optimizer.
        optimizer: the model's optimizer, or a list of them. The first one moves the clock.
        tuned_for: the tuned run's batch, in units of what one rank now brings to a step. That is
            its number of ranks, if each rank's batch is unchanged.
        compression: torch.float16 or torch.bfloat16, to send 16 bits for each element.
        keep: what to keep of the tuned run: "loss", or its number of "samples". The attachment
            then counts in the tuned run's steps. With None, each step counts as one.
        whole_model: says that the model's ranks hold all of it, where the job has other ranks too.

    Returns:
        The run's clock and figures.

    Raises:
        TypeError: for a model or an optimizer of a kind that cannot be attached.
        ValueError: for a bad setting, or one in which the ranks differ, and if the optimizer has
            parameters that the model does not reduce.
        RuntimeError: if the model is already attached, or has a communication hook.

    Example:
        >>> model = DistributedDataParallel(model)
        >>> scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        >>> attachment = adasum.attach(model, optimizer, tuned_for=1, keep="loss")
        >>> scheduler = attachment.follow(scheduler)
        >>> for step, batch in attachment.steps(STEPS, data=loader):
        ...     optimizer.zero_grad()
        ...     model(batch).backward()
        ...     optimizer.step()
        ...     scheduler.step()
    """
    check_compression(compression)
    keep = one_name("loss", "samples", "none")("keep", keep)
    settings = Settings(
        positive_number("tuned_for", tuned_for),
        compression,
        None if keep == "none" else keep,
        true_or_false("whole_model", whole_model),
    )
    binding = Binding(settings)
    if trainers.package_of(model):
        if optimizer is not None:
            raise TypeError("adasum: a trainer brings its own optimizer; call attach(trainer)")
        if model in _trainers:
            raise RuntimeError("adasum: this trainer is already attached. Call attach once.")
        trainers.attach(model, binding)
        _trainers.add(model)
        return Attachment(binding)

    optimizers: list[object] = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    if optimizer is None or not optimizers:
        raise TypeError(
            "adasum: attach needs a model and its optimizer, or Hugging Face's or Lightning's "
            f"Trainer, but got only a {type(model).__name__}"
        )
    binding.bind(model, optimizers)
    return Attachment(binding)

"""The optimizer's side of torch.amp.GradScaler.

A scaler skips `step()` on a rank that overflowed, which would leave the others waiting. For an
optimizer that says it handles the scale itself, it instead sets two attributes, always calls
`step()`, and deletes them.
"""

import contextlib
import inspect
from collections.abc import Iterator

import torch
from torch.optim import Optimizer

from torch_adasum import _compat
from torch_adasum._reduction.reducer import Tensors

ATTRIBUTES = ("grad_scale", "found_inf")


def unscale(optimizer: Optimizer, parameters: Tensors) -> bool:
    """Does what the scaler has left to `optimizer`. Returns False if the gradients overflowed."""
    if getattr(optimizer, "found_inf", False):
        return False
    if (scale := getattr(optimizer, "grad_scale", None)) is None:
        return True
    inverse = scale.double().reciprocal().float()
    dense: dict[torch.device, Tensors] = {}
    with torch.no_grad():
        for each in parameters:
            if each.grad is not None and each.grad.is_sparse:
                # Not in place: autograd lets sparse gradients share their values.
                each.grad = each.grad * inverse.to(each.device)
            elif each.grad is not None:
                dense.setdefault(each.device, []).append(each.grad)
        for device, gradients in dense.items():
            _compat.foreach_mul_(gradients, inverse.to(device))
    return True


def unscales_in_step(optimizer: Optimizer) -> bool:
    """Fused optimizers read the two attributes on the GPU, which spares the host a wait."""
    return (
        _compat.optim.handles_loss_scale(optimizer)
        and "grad_scaler" not in inspect.signature(optimizer.step).parameters
    )


@contextlib.contextmanager
def passed_on(wrapper: Optimizer, wrapped: Optimizer) -> Iterator[None]:
    vars(wrapped).update({name: vars(wrapper)[name] for name in ATTRIBUTES & vars(wrapper).keys()})
    try:
        yield
    finally:
        discard(wrapped)


def discard(optimizer: Optimizer) -> None:
    for name in ATTRIBUTES:
        vars(optimizer).pop(name, None)

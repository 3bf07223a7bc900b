"""Many ranks in one process: their gradients, and what attach's reduction makes of those."""

import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.attach.tasks import loss_of
from torch_adasum._attach.stretch import Held, Layer, Measurement, measure

STAGE, OUTLIER = 8, 32  # as in csrc/kernels
Tensors = list[torch.Tensor]


def trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def gradients(
    model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor, vmaps: bool
) -> Tensors:
    """For each parameter, a row for each rank. Rank 0's buffers are kept, as under DDP."""
    parameters, ranks = trained(model), len(inputs)
    if not vmaps:
        rows = [each.new_empty(ranks, each.numel()) for each in parameters.values()]
        for rank in range(ranks):
            loss = loss_of(model, inputs[rank], targets[rank])
            for all_ranks, own in zip(
                rows, torch.autograd.grad(loss, parameters.values()), strict=True
            ):
                all_ranks[rank] = own.flatten()
        return rows

    def loss(weights: dict, buffers: dict, *batch: torch.Tensor) -> torch.Tensor:
        return loss_of(lambda x: functional_call(model, (weights, buffers), x), *batch)

    buffers = {name: torch.stack(ranks * [each]) for name, each in model.named_buffers()}
    weights = {name: each.detach() for name, each in parameters.items()}
    with sdpa_kernel(SDPBackend.MATH):
        found = vmap(grad(loss), (None, 0, 0, 0))(weights, buffers, inputs, targets)
    for name, each in model.named_buffers():
        each.copy_(buffers[name][0])
    return [each.flatten(1) for each in found.values()]


def _set_gradient(parameter: nn.Parameter, flat: torch.Tensor) -> None:
    """A fused optimizer takes it to have its parameter's strides."""
    parameter.grad = torch.empty_like(parameter).copy_(flat.view(parameter.shape))


def _cuts(squares: torch.Tensor) -> torch.Tensor:
    """The guard's weight for each input of each parameter."""
    stages = squares.where(squares > 0, torch.nan).split(STAGE, 1)
    medians = [-(-each).nanmedian(1, keepdim=True).values.expand_as(each) for each in stages]
    ratio = (torch.cat(medians, 1) / squares).sqrt()
    return ratio.where(ratio < 1 / OUTLIER, 1)


def _tree(gram: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Each input's coefficient in Adasum's result. Zeros fill up to a power of two."""
    ranks = weights.shape[1]
    size = 1 << (ranks - 1).bit_length()
    gram, weights = (
        nn.functional.pad(gram, 2 * (0, size - ranks)),
        nn.functional.pad(weights, (0, size - ranks)),
    )
    for width in (1 << level for level in range(size.bit_length() - 1)):
        parts = torch.arange(size // width)
        products = weights[:, :, None] * gram * weights[:, None]
        products = products.view(-1, len(parts), width, len(parts), width).sum((2, 4))
        factors = 1 - products[:, parts, parts ^ 1] / (2 * products[:, parts, parts])
        factors = factors.where(products[:, parts, parts] > 1e-30, 1)  # float32's products vanish
        weights = weights * factors.repeat_interleave(width, 1)
    return weights[:, :ranks]


def reduce(model: nn.Module, rows: Tensors, scale: float) -> Measurement:
    """Leaves the result in `.grad`."""
    gram = torch.stack([each @ each.T for each in rows]).double()
    cuts, stage = _cuts(gram.diagonal(0, 1, 2)), torch.arange(len(rows[0])) // STAGE
    weights, squares = _tree(gram, cuts), cuts**2 * gram.diagonal(0, 1, 2)
    meet = (stage[:, None] == stage).fill_diagonal_(False) & (cuts[:, :, None] * cuts[:, None] == 1)
    of_inputs, nonzero = squares.sum(1), (squares > 0).sum(1)
    of_result = (weights[:, :, None] * gram * weights[:, None]).sum((1, 2))
    table = [of_inputs, of_result, of_inputs + (gram * meet).sum((1, 2)), nonzero, meet.sum((1, 2))]
    weights *= (
        scale / (of_result * nonzero / of_inputs).nan_to_num(1, 1, 1).clamp(min=1).sqrt()[:, None]
    )
    held = {}
    for number, (name, parameter) in enumerate(trained(model).items()):
        _set_gradient(parameter, weights[number].float() @ rows[number])
        row = [column[number].item() for column in table] + [0, 0]
        held[Layer.of(parameter, number, name, 0)] = Held().plus(row, parameter.numel())
    return measure(held, len(rows[0]))


class AdaScale:
    """The gain of Johnson et al., "AdaScale SGD" (2020), from moving averages."""

    def __init__(self, ranks: int, tuned_for: int) -> None:
        self.ranks, self.tuned_for = ranks, tuned_for
        self.decay, self.variance, self.signal = max(1 - ranks / 1000, 0), 0.0, 0.0

    def reduce(self, model: nn.Module, rows: Tensors) -> float:
        """Leaves the mean in `.grad`, and returns the gain over the tuned run."""
        for parameter, each in zip(trained(model).values(), rows, strict=True):
            _set_gradient(parameter, each.mean(0))
        of_mean = sum(each.grad.norm().item() ** 2 for each in trained(model).values())
        squares = sum(each.norm().item() ** 2 for each in rows)
        variance = max((squares - self.ranks * of_mean) / (self.ranks - 1), 1e-12)
        self.variance = self.decay * self.variance + variance
        self.signal = self.decay * self.signal + max(of_mean - variance / self.ranks, 0)
        now, tuned = (self.variance / each + self.signal for each in (self.ranks, self.tuned_for))
        return tuned / now

"""Every simulated rank's gradient, from one pass over all of their batches.

The result has a matrix for each trained parameter, with a row for each rank.
"""

import torch
from torch import nn
from torch.func import functional_call, grad, vmap

from benchmarks.common.tasks import loss_of

Tensors = list[torch.Tensor]


def trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def by_vmap(model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> Tensors:
    """Each rank has its own batch statistics. Rank 0's buffers are kept, as under DDP."""

    def loss(weights: dict, buffers: dict, *batch: torch.Tensor) -> torch.Tensor:
        return loss_of(lambda x: functional_call(model, (weights, buffers), x), *batch)

    buffers = {name: torch.stack(len(inputs) * [each]) for name, each in model.named_buffers()}
    weights = {name: each.detach() for name, each in trained(model).items()}
    found = vmap(grad(loss), (None, 0, 0, 0))(weights, buffers, inputs, targets)
    for name, each in model.named_buffers():
        each.copy_(buffers[name][0])
    return [each.flatten(1) for each in found.values()]


def by_layer(model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> Tensors:
    """For transformers. An ordinary backward pass gives the gradients of the layers' outputs."""
    ranks, parameters, calls = len(inputs), trained(model).values(), []
    layers = [m for m in model.modules() if any(p.requires_grad for p in m.parameters(False))]
    hooks = [each.register_forward_hook(lambda *call: calls.append(call)) for each in layers]
    loss = ranks * loss_of(model, inputs.flatten(0, 1), targets.flatten(0, 1))
    for each in hooks:
        each.remove()
    rows = {}
    of_outputs = torch.autograd.grad(loss, [output for *_, output in calls])
    for (layer, (x,), _), of_output in zip(calls, of_outputs, strict=True):
        of_output = of_output.reshape(ranks, -1, of_output.shape[-1])
        rows[layer.weight] = _of_weight(layer, x.detach(), of_output)
        if getattr(layer, "bias", None) is not None:
            rows[layer.bias] = of_output.sum(1)
    return [rows[each].flatten(1) for each in parameters]


def _of_weight(layer: nn.Module, x: torch.Tensor, of_output: torch.Tensor) -> torch.Tensor:
    x = x.reshape(*of_output.shape[:2], -1)
    match layer:
        case nn.Linear():
            return of_output.mT @ x
        case nn.LayerNorm():
            return (of_output * nn.functional.layer_norm(x, x.shape[-1:], eps=layer.eps)).sum(1)
        case nn.Embedding():
            zeros = of_output.new_zeros(len(x), *layer.weight.shape)
            return zeros.scatter_add_(1, x.expand_as(of_output), of_output)
    raise TypeError(f"no rule for {type(layer).__name__}")

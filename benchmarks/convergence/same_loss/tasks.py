"""The tuned runs. `batches` is their number of steps on one rank."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from benchmarks.common import tasks
from benchmarks.common.tasks import Task
from benchmarks.convergence.same_loss.gradients import Tensors, by_layer, by_vmap


@dataclass
class Recipe(Task):
    ranks: tuple[int, ...] = (4, 8, 16, 64)
    decay: float = 0.01
    sgd: bool = False  # else AdamW
    average: float = 0  # the decay of a moving average of the weights, which is then evaluated
    gradients: Callable[..., Tensors] = by_vmap


def _recipe(task: Task, **changes: object) -> Recipe:
    return Recipe(**vars(task) | changes)


def transformer() -> Recipe:
    settings = {"batches": 16384, "rate": 0.003, "clip": 1, "decay": 0.1, "gradients": by_layer}
    return _recipe(tasks.transformer(), **settings)


def lenet() -> Recipe:
    return _recipe(tasks.lenet())


def minilm(lora: bool) -> Recipe:
    return _recipe(tasks.minilm(lora), ranks=(4, 8, 16, 32), gradients=by_layer)


def _normalized_mlp() -> nn.Module:
    hidden = (
        layer
        for inputs in (784, 128)
        for layer in (nn.Linear(inputs, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU())
    )
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))


def mlp() -> Recipe:
    settings = {"batches": 14336, "rate": 0.03, "decay": 0.001, "sgd": True, "average": 0.999}
    return _recipe(tasks.lenet(), title="BatchNorm MLP, SGD", model=_normalized_mlp, **settings)


TASKS: dict[str, Callable[[], Recipe]] = {
    "transformer": transformer,
    "mlp": mlp,
    "lenet": lenet,
    "minilm-lora": partial(minilm, lora=True),
    "minilm": partial(minilm, lora=False),
}

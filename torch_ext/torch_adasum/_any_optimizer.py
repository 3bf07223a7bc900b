"""What the package asks of any optimizer: its parameters, and a say once it has its gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

Closure = Callable[[], Any]
# As a step's pre-hook gets and may return them. The first is the optimizer.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    groups = optimizer.param_groups
    return list({id(each): each for group in groups for each in group["params"]}.values())


def after_gradients(
    action: Callable[[], object],
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    before_closure: Callable[[], object] = lambda: None,
) -> Arguments | None:
    """Runs `action` now. If the step has a closure, returns arguments that run it after that."""

    def run(closure: Closure, /, *given: Any, **named: Any) -> Any:
        before_closure()
        loss = closure(*given, **named)
        action()
        return loss

    if len(arguments) > 1 and callable(arguments[1]):
        return (arguments[0], partial(run, arguments[1]), *arguments[2:]), keywords
    if keywords.get("closure") is not None:
        return arguments, keywords | {"closure": partial(run, keywords["closure"])}
    action()
    return None

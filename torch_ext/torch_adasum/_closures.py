"""Lets a hook before an optimizer's step act after that step's closure."""

from collections.abc import Callable
from functools import partial
from typing import Any

Closure = Callable[[], Any]
# As a step's pre-hook gets and may return them. The first is the optimizer.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def wrap_closure(
    arguments: tuple[Any, ...], keywords: dict[str, Any], run: Callable[[Closure], Any]
) -> Arguments | None:
    """Has the step call `run(closure)` in its place. None if there is no closure."""
    if len(arguments) > 1 and callable(arguments[1]):
        return (arguments[0], partial(run, arguments[1]), *arguments[2:]), keywords
    if keywords.get("closure") is not None:
        return arguments, keywords | {"closure": partial(run, keywords["closure"])}
    return None

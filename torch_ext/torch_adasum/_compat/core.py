"""Torch's ops on lists, its compiler, its autograd engine and its CUDA graphs."""

import functools
from collections.abc import Callable

import torch

from torch_adasum._compat import patches

foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
# Unlike torch.compiler.disable, it does not import the compiler.
disable_compiler = torch._disable_dynamo


def backward_task() -> int:
    """The number of the backward pass that runs on this thread, or -1. A nested one has its own."""
    return int(torch._C._current_graph_task_id())


def in_backward() -> bool:
    return backward_task() != -1


def call_before_replays(action: Callable[[], None]) -> None:
    """Of every CUDA graph from now on."""
    patches.check("graph_replay")
    plain = torch.cuda.CUDAGraph.replay
    if getattr(plain, "action", None) is action:
        return

    @functools.wraps(plain)
    def replay(graph: torch.cuda.CUDAGraph) -> None:
        action()
        plain(graph)

    vars(replay).update(action=action)
    torch.cuda.CUDAGraph.replay = replay  # type: ignore[method-assign, assignment]

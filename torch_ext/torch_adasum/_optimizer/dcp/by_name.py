"""`get_state_dict` and `set_state_dict`, which key an optimizer's state by parameters' names.

Torch gets the wrapped optimizer, so that its hidden step is not a collective. Our own fields travel
beside its result.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from torch_adasum._compat import tree_map_only
from torch_adasum._optimizer.checkpoint import (
    KEY,
    Checkpoint,
    Stored,
    key_beside,
    snapshot,
    without_own,
)
from torch_adasum._optimizer.dcp.by_rank import unpacked
from torch_adasum._optimizer.outer import parameters_of

# None for an optimizer that is not ours.
Find = Callable[[Optimizer], Checkpoint | None]


def get_state(
    find: Find, plain: Callable[..., Stored], model: Any, optimizers: Any, info: Any
) -> Stored:
    found = [find(each) for each in optimizers]
    with contextlib.ExitStack() as stack:
        for ours in filter(None, found):
            stack.enter_context(_weights_kept(ours.optimizer))
            if not ours.optimizer.state:
                stack.callback(snapshot(ours.optimizer))
        pairs = zip(found, optimizers, strict=True)
        result = plain(model, tuple(ours.optimizer if ours else each for ours, each in pairs), info)
    for ours in filter(None, found if result else []):
        result[_key_of(ours, info)] = _on_cpu(ours.save()) if info.cpu_offload else ours.save()
    return result


def set_state(
    find: Find, plain: Callable[..., None], model: Any, optimizers: Any, state: Stored, info: Any
) -> None:
    for each in optimizers:
        ours = find(each)
        whole = unpacked(state, per_rank=ours is not None and ours.takes_local_steps)
        if ours is None:
            plain(model, (each,), without_own(whole), info)
            continue
        box = [whole.get(_key_of(ours, info), whole.get(KEY))]
        if info.broadcast_from_rank0:
            box = _on_cpu(box)
            dist.broadcast_object_list(box)
        with ours.loading(box[0]), _weights_kept(ours.optimizer):
            plain(model, (ours.optimizer,), without_own(whole), info)


def _key_of(ours: Checkpoint, info: Any) -> str:
    return key_beside(min(info.fqn_param_mapping[parameters_of(ours.optimizer)[0]]))


def _on_cpu(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, tree)


@contextlib.contextmanager
def _weights_kept(optimizer: Optimizer) -> Iterator[None]:
    """The hidden step comes if there is no state. Its rate is 0, which not all optimizers heed."""
    trained = [each.detach() for each in parameters_of(optimizer) if each.requires_grad]
    kept = [] if optimizer.state else [(each, each.to("cpu", copy=True)) for each in trained]
    try:
        yield
    finally:
        for each, value in kept:
            each.data.copy_(value)

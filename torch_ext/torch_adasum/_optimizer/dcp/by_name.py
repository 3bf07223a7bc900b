"""`get_state_dict` and `set_state_dict`, which key an optimizer's state by parameters' names.

Torch gets the wrapped optimizer, so that its hidden step is not a collective. Our own fields travel
beside its result.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torch_adasum._any_optimizer import parameters_of
from torch_adasum._compat.checkpoint import tree_map_only
from torch_adasum._optimizer.checkpoint import Checkpoint, snapshot
from torch_adasum._optimizer.dcp.by_rank import unpacked
from torch_adasum._optimizer.stored_fields import Stored, key_beside, own_part, without_own
from torch_adasum._reduction import plain_data

# None for an optimizer that is not ours.
Find = Callable[[Optimizer], Checkpoint | None]


def get_state(
    find: Find, plain: Callable[..., Stored], model: Any, optimizers: Any, info: Any
) -> Stored:
    optimizers = _without_outer(find, optimizers)
    found = [find(each) for each in optimizers]
    with contextlib.ExitStack() as stack:
        for ours in filter(None, found):
            stack.enter_context(_weights_kept(ours.optimizer))
            if not ours.optimizer.state:
                stack.callback(snapshot(ours.optimizer))
        pairs = zip(found, optimizers, strict=True)
        result = plain(model, tuple(ours.optimizer if ours else each for ours, each in pairs), info)
    for ours in filter(None, found if result else []):
        fields = _named(ours, info).save()
        result[key_beside(fields["names"][0])] = _on_cpu(fields) if info.cpu_offload else fields
    return result


def set_state(
    find: Find, plain: Callable[..., None], model: Any, optimizers: Any, state: Stored, info: Any
) -> None:
    for each in _without_outer(find, optimizers):
        ours = find(each)
        whole = unpacked(state, per_rank=ours is not None and ours.steps_alone)
        if ours is None:
            plain(model, (each,), without_own(whole), info)
            continue
        ours, optimizer = _named(ours, info), ours.optimizer
        fields = own_part(whole, ours.description()["names"])
        if info.broadcast_from_rank0:
            fields = plain_data.broadcast(fields, 0, None)
        with ours.loading(fields) as stored:
            # Torch loads only the kinds of state that it finds, or that its hidden step makes.
            if not all(optimizer.state.get(p) for p in parameters_of(optimizer) if p.requires_grad):
                optimizer.state.clear()
            names = [info.fqn_param_mapping[p] for p in parameters_of(optimizer)]
            filled = _filled(without_own(whole), names, set(stored["stateless"]))
            with _weights_kept(optimizer):
                plain(model, (optimizer,), filled, info)
        if info.handle_model and stored["agreed"]:
            _after_next_load(model, functools.partial(ours.load_steps, stored))


def _without_outer(find: Find, optimizers: Any) -> list[Optimizer]:
    """An outer optimizer's state is in our fields, and by name would replace the inner one's."""
    outers = [ours.outer for ours in map(find, optimizers) if ours]
    return [each for each in optimizers if each not in outers]


def _after_next_load(model: nn.Module, action: Callable[[], None]) -> None:
    """`set_state_dict` loads the model last, which would give every rank rank 0's pending steps."""

    def once(*_: object) -> None:
        handle.remove()
        action()

    handle = model.register_load_state_dict_post_hook(once)


def _filled(state: Stored, names: list[set[str]], stateless: set[int]) -> Stored:
    """Torch wants a state for a layer that this rank has not used yet. It is dropped afterwards."""
    missing = [name for index in stateless for name in names[index]]
    if "state" in state:
        by_index = any(isinstance(key, int) for key in state["state"])
        empty: Stored = {} if by_index else {name: {} for name in missing}
        return state | {"state": empty | state["state"]}
    prefixes = tuple(f"state.{name}." for aliases in names for name in aliases)
    kinds = {
        key.rpartition(".")[2]: each for key, each in state.items() if key.startswith(prefixes)
    }
    return {f"state.{name}.{kind}": kinds[kind] for name in missing for kind in kinds} | state


def _named(ours: Checkpoint, info: Any) -> Checkpoint:
    # A tied parameter has several names.
    ours.name_of = lambda each: str(min(info.fqn_param_mapping[each]))
    return ours


def _on_cpu(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, tree)


@contextlib.contextmanager
def _weights_kept(optimizer: Optimizer) -> Iterator[None]:
    """The hidden step comes if there is no state, and no gradient. Not all heed its rate of 0."""
    parameters = [] if optimizer.state else parameters_of(optimizer)
    gradients = [each.grad for each in parameters]
    kept = {each: each.detach().to("cpu", copy=True) for each in parameters if each.requires_grad}
    try:
        for each in parameters:
            each.grad = None
        yield
    finally:
        for each, gradient in zip(parameters, gradients, strict=True):
            each.grad = gradient
        for each, value in kept.items():
            each.data.copy_(value)

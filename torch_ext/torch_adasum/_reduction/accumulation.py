"""Keeps the result of an earlier backward pass out of DDP's next reduction.

DDP hands a hook all that `.grad` holds. Without no_sync(), that is the earlier result plus this
rank's new gradient. A mean leaves the earlier result as it is, but Adasum would weigh it again. So
`.grad` is copied before the next pass adds to it. If all ranks have the same copy, it is a result,
perhaps a clipped one. Any other holds a rank's own values, and is reduced with the rest.
"""

import threading
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from torch_adasum import _compat
from torch_adasum._native import C
from torch_adasum._reduction import agreement
from torch_adasum._reduction.nonzero import nonzero
from torch_adasum._reduction.reducer import Reducer, Tensors
from torch_adasum._reduction.thawing import thawed

ByParameter = dict[torch.Tensor, torch.Tensor]


class Accumulation:
    """Follows the gradients of the parameters that a hook has reduced. They are known by id."""

    def __init__(self, parameters: Tensors) -> None:
        self._nodes: dict[int, object] = {}  # autograd's, which would else forget their hooks
        self._parameters = {id(each): each for each in parameters}
        self._watch = C.GradientWatch()
        self._copies: ByParameter = {}
        self._task = -1
        self.is_compared = True  # whether compare() has seen the latest copies
        self._lock = threading.Lock()  # autograd has a thread for each device

    def is_watched(self, parameter: torch.Tensor) -> bool:
        """False after a change of its device or dtype, whose new node has no hook, nor DDP's."""
        return self._nodes.get(id(parameter)) is _node_of(parameter)

    def unreduced(self, keys: Iterable[int]) -> list[int]:
        """Those that have had no reduction, or whose gradient a pass has added to since."""
        return self._watch.unreduced(keys)

    def compare(self, reducer: Reducer, parameters: Tensors, always: bool) -> None:
        """Before these are reduced: drops the copies that differ between the ranks.

        Ordinary runs have none, and make no call. If only some ranks have any, the call fails,
        unless all make it `always`.
        """
        takes_part = _compat.in_backward()  # or this rank has left through Join
        with self._lock:
            if takes_part and self._watch.is_any_uncopied(parameters):
                self._copy()
            self.is_compared = True
            copies = [*map(self._copies.get, parameters)] if self._copies or always else []
        if always or any(each is not None for each in copies):
            for index in agreement.differing(reducer, copies, takes_part):
                self._copies.pop(parameters[index], None)

    def take(self, parameters: Tensors) -> ByParameter:
        """The earlier results of parameters that are about to be reduced."""
        if not _compat.in_backward():
            return {}
        with self._lock:
            for each in self._watch.note_reduced(parameters):
                self._nodes[id(each)] = _node_of(each)
                with thawed(each):
                    self._watch.watch(
                        each, partial(self._before_adding, weakref.ref(self), id(each))
                    )
            earlier = [each for each in parameters if each in self._copies] if self._copies else []
            return {each: self._copies.pop(each) for each in earlier}

    @staticmethod
    def _before_adding(owner: "weakref.ref[Accumulation]", key: int, _: object) -> None:
        if (self := owner()) is None:
            return
        self._watch.note_adding(key)
        with self._lock:
            task, self._task = self._task, _compat.backward_task()
            if self._copies and task != self._task:  # after a pass under no_sync()
                kept = _kept_gradients([*self._copies])
                self._copies = {each: self._copies[each] for each in kept}
            if self._watch.is_any_uncopied([self._parameters[key]]):
                self._copy()
            self._watch.review_all(bool(self._copies))

    def _copy(self) -> None:
        """The first parameter of a new pass does this for all, to wait for a GPU only once."""
        self._watch.review_all(True)  # which has other devices' threads wait for the copies
        uncopied = map(self._parameters.__getitem__, self._watch.take_uncopied())
        gradients = _kept_gradients([*uncopied])
        self.is_compared = False
        self._copies |= {each: gradient.detach().clone() for each, gradient in gradients.items()}


@torch.inference_mode(False)
def _node_of(parameter: torch.Tensor) -> Any:
    """Also of one that is frozen, which keeps its node for when it is thawed."""
    with thawed(parameter):
        return torch.autograd.graph.get_gradient_edge(parameter).node


def _kept_gradients(parameters: Tensors) -> ByParameter:
    """Those that have not been discarded."""
    gradients = {each: each.grad for each in parameters if each.grad is not None}
    flags = nonzero([*gradients.values()]).tolist() if gradients else []
    return {each: gradients[each] for each, flag in zip(gradients, flags, strict=True) if flag}

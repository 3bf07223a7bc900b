"""Keeps the result of an earlier backward pass out of DDP's next reduction.

DDP hands a hook all that `.grad` holds. Without no_sync(), that is the earlier result plus this
rank's new gradient. A mean leaves the earlier result as it is, but Adasum would weigh it again. So
it is copied before the next pass adds to it, taken out of the bucket, and put back afterwards.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from torch_adasum import _compat
from torch_adasum._native import C
from torch_adasum._reduction import contents, kept
from torch_adasum._reduction.channel import Tensors
from torch_adasum._reduction.results import Result, ResultInGradient, ResultInViews, places_in
from torch_adasum._reduction.thawing import thawed

Future = torch.futures.Future[torch.Tensor]


@dataclass
class Earlier:
    """What has been taken out of one bucket, by parameter."""

    copies: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)
    places: Tensors = field(default_factory=list)  # in the bucket, if that is dense
    keep_sample: Callable[[torch.Tensor], None] | None = None  # of the whole result

    def put_back_after(self, reduced: Future) -> Future:
        if not self.copies and self.keep_sample is None:
            return reduced
        return reduced.then(lambda done: self.put_back(done.value()))

    def put_back(self, result: torch.Tensor) -> torch.Tensor:
        if result.is_sparse:
            result = sum(self.copies.values(), result)
        for place, copy in zip(self.places, self.copies.values(), strict=not result.is_sparse):
            place.add_(copy)
            if copy.is_cuda:  # a future's callback has a stream of its own
                copy.record_stream(torch.cuda.current_stream(copy.device))
        if self.keep_sample is not None:
            self.keep_sample(result)
        return result


class Accumulation:
    """Follows the gradients of the parameters that a hook has reduced. They are known by id."""

    def __init__(self, ddp: Any) -> None:
        self._ddp = weakref.ref(ddp)
        self._nodes: dict[int, object] = {}  # autograd's, which would else forget their hooks
        self._untouched: dict[int, tuple[torch.Tensor, Any]] = {}  # with its result
        self._copies: dict[torch.Tensor, torch.Tensor] = {}
        self._reduced: set[int] = set()
        self._kept = kept.InOnePass()
        self._task = -1
        self._lock = threading.Lock()  # autograd has a thread for each device

    def is_reduced(self, parameter: torch.Tensor) -> bool:
        """False if it never was, or if a backward pass has added to its gradient since."""
        return id(parameter) in self._reduced

    def is_watched(self, parameter: torch.Tensor) -> bool:
        """False after a change of its device or dtype, whose new node has no hook, nor DDP's."""
        return self._nodes.get(id(parameter)) is _node_of(parameter)

    def take_out(
        self, bucket: Any, parameters: Tensors, backend: C.Backend, is_split: bool = False
    ) -> Earlier:
        """For a hook to call before it reduces. With the Python reducer, `bucket` is a pair.

        `is_split` says that some of the backend's ranks have other shards of the parameters.
        """
        copies, keep_sample = {}, None
        if _compat.in_backward():  # else this rank has left through Join, and gives zeros
            result = self._result_in(bucket, parameters[0])
            keep_sample = getattr(result, "keep_sample", None)
            with self._lock:
                copies = self._note_reduction(result, parameters)
        ddp: Any = self._ddp()
        if not isinstance(bucket, tuple) and (is_split or _compat.ddp.is_in_join(ddp)):
            self._kept.note(each in copies for each in parameters)
            if bucket.is_last():
                self._kept.compare(backend, ddp.process_group)
        elif copies:
            kept.mark(backend, len(copies), parameters[0].device)
        if not copies:
            return Earlier(keep_sample=keep_sample)
        buffer = bucket[0] if isinstance(bucket, tuple) else bucket.buffer()
        if buffer.is_sparse:
            buffer.sub_(*copies.values())
            return Earlier(copies, [], keep_sample)
        places = {parameters[0]: buffer} if isinstance(bucket, tuple) else places_in(bucket)
        for each, copy in copies.items():
            places[each].sub_(copy)
        return Earlier(copies, [places[each] for each in copies], keep_sample)

    def _result_in(self, bucket: Any, first: torch.Tensor) -> Result | ResultInGradient:
        if isinstance(bucket, tuple) or (first.grad is not None and first.grad.is_sparse):
            return ResultInGradient(first)
        ddp = self._ddp()
        return ResultInViews(bucket) if ddp and ddp.gradient_as_bucket_view else Result(bucket)

    def _note_reduction(self, result: Any, parameters: Tensors) -> dict[torch.Tensor, torch.Tensor]:
        self._forget_after_join()
        keys = [*map(id, parameters)]
        if unused := self._untouched.keys() & keys:
            self._copy_results([self._untouched.pop(key) for key in unused])
        for key, each in zip(keys, parameters, strict=True):
            self._untouched[key] = each, result
            if key not in self._nodes:
                self._watch(each)
        self._reduced.update(keys)
        earlier = [each for each in parameters if each in self._copies] if self._copies else []
        return {each: self._copies.pop(each) for each in earlier}

    def _watch(self, parameter: torch.Tensor) -> None:
        node = _node_of(parameter)
        node.register_prehook(partial(self._before_adding, weakref.ref(self), id(parameter)))
        self._nodes[id(parameter)] = node

    @staticmethod
    def _before_adding(owner: "weakref.ref[Accumulation]", key: int, _: object) -> None:
        if (self := owner()) is None:
            return
        self._reduced.discard(key)
        with self._lock:
            if self._copies or key in self._untouched:
                self._review(key)

    def _review(self, key: int) -> None:
        self._forget_after_join()
        task, self._task = self._task, _compat.backward_task()
        if self._copies and task != self._task:  # after a pass under no_sync()
            self._copies = {each: self._copies[each] for each in _with_gradients([*self._copies])}
        if key in self._untouched:  # the first of a new pass does this for all, to wait only once
            results, self._untouched = [*self._untouched.values()], {}
            self._copy_results(results)

    def _forget_after_join(self) -> None:
        """Ranks that left early lack the last results, so what the others hold must be reduced."""
        if (ddp := self._ddp()) is not None and _compat.ddp.take_end_of_join(ddp):
            self._untouched, self._copies = {}, {}

    def _copy_results(self, results: list[tuple[torch.Tensor, Any]]) -> None:
        if not (kept := _with_gradients([parameter for parameter, _ in results])):
            return
        copies = {each: each.grad.detach().clone() for each in kept if each.grad is not None}
        # Clipping only scales a result. Anything else may differ by rank, and must be reduced.
        distinct = dict.fromkeys(result for _, result in results)
        if evidence := [each for result in distinct for each in result.evidence(copies)]:
            owners, now, then = zip(*evidence, strict=True)
            for each, is_result in zip(owners, contents.are_multiples(now, then), strict=True):
                if not is_result:
                    copies.pop(each, None)
        self._copies |= copies


@torch.inference_mode(False)
def _node_of(parameter: torch.Tensor) -> Any:
    """Also of one that is frozen, which keeps its node for when it is thawed."""
    with thawed(parameter):
        return torch.autograd.graph.get_gradient_edge(parameter).node


def _with_gradients(parameters: Tensors) -> Tensors:
    """Those whose gradient has not been discarded."""
    gradients = {each: each.grad for each in parameters if each.grad is not None}
    flags = contents.nonzero([*gradients.values()]).tolist() if gradients else []
    return [each for each, flag in zip(gradients, flags, strict=True) if flag]

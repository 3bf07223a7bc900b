"""Takes what DDP hands a communication hook to a Reducer, for `adasum_hook` and `attach` alike."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum._compat import ddps
from torch_adasum._native import C
from torch_adasum._reduction.accumulation import Accumulation, ByParameter
from torch_adasum._reduction.reducer import Reducer, Tensors

Future = torch.futures.Future[torch.Tensor]

# Under tensor parallelism, about this many elements go in one call, which bounds its scratch.
_CALL_ELEMENTS = 1 << 22


class Buckets:
    """Reduces the buckets of one DDP, and keeps earlier results out of them."""

    def __init__(self, ddp: Any, layers: Sequence[int] | None = None) -> None:
        """`layers` has a number for each of its parameters."""
        self.ddp = weakref.ref(ddp)
        self.parameters = ddps.parameters(ddp)
        numbers = range(len(self.parameters)) if layers is None else layers
        self.layer_of = dict(zip(map(id, self.parameters), numbers, strict=True))
        self.accumulation = Accumulation(self.parameters)
        self._held: ByParameter = {}

    def reduce(self, reducer: Reducer, bucket: dist.GradBucket) -> Future:
        if isinstance(bucket, tuple):
            return self._reduce_unbucketed(reducer, *bucket)
        parameters, is_sparse, is_first = C.describe_bucket(bucket)
        if is_first:
            # Under Join and tensor parallelism, some ranks may rightly have no earlier results.
            always = reducer.dp_groups > 1 or _compat.ddp.is_in_join(self.ddp())
            self.accumulation.compare(reducer, self.parameters, always)
        elif not self.accumulation.is_compared:  # DDP may skip a bucket of unused parameters
            self.accumulation.compare(reducer, self.parameters, always=False)
        if reducer.dp_groups > 1:
            return self._reduce_with_last(reducer, bucket)

        earlier = self.accumulation.take(parameters)
        layers, added = self._layers(parameters), self._layers(earlier)
        if is_sparse:
            own = bucket.buffer().sub_(*earlier.values()) if earlier else bucket.buffer()
            return _completed(sum(earlier.values(), reducer.reduce_sparse(layers[0], own, added)))
        if not earlier:
            return reducer.start(layers, bucket).get_future()
        places = _take_out(earlier, _places_in(bucket))

        def put_back(reduced: Any) -> torch.Tensor:
            buffer: torch.Tensor = reduced.value()  # raises if the reduction has failed
            _put_back(earlier, places)
            return buffer

        return reducer.start(layers, bucket, added).get_future().then(put_back)

    def _layers(self, parameters: Iterable[torch.Tensor]) -> list[int]:
        return [self.layer_of[id(each)] for each in parameters]

    @_compat.disable_compiler
    def _reduce_unbucketed(
        self, reducer: Reducer, gradient: torch.Tensor, parameter: torch.Tensor
    ) -> Future:
        """With optimize_ddp="python_reducer", DDP has no buckets and waits for no future."""
        self.accumulation.compare(reducer, [parameter], always=False)
        earlier = self.accumulation.take([parameter])
        places = _take_out(earlier, {parameter: gradient})
        reducer.start(self._layers([parameter]), [gradient], self._layers(earlier)).wait()
        _put_back(earlier, places)
        return _completed(gradient)

    def _reduce_with_last(self, reducer: Reducer, bucket: dist.GradBucket) -> Future:
        """DDP fills buckets by local sizes, so uneven shards give the groups unlike buckets.

        It reads none before the last one's hook has returned. So all are reduced then, in calls
        that go by the sizes of whole parameters.
        """
        if bucket.buffer().is_sparse:
            raise TypeError("adasum: beside tensor parallelism, attach takes no sparse gradients")
        self._held |= _places_in(bucket)
        if bucket.is_last():
            places, self._held = self._held, {}
            earlier = self.accumulation.take([*places])
            _take_out(earlier, places)
            for parameters in _calls_for([each for each in self.parameters if each in places]):
                # A group whose own shard was zero must count the earlier result all the same.
                flags = torch.tensor([each in earlier for each in parameters], dtype=torch.float64)
                flat = [places[each].as_strided([each.numel()], [1]) for each in parameters]
                layers = self._layers(parameters)
                reducer.start(layers, flat, layers, flags).wait()
            _put_back(earlier, places)
        return _completed(bucket.buffer())


def _calls_for(parameters: Tensors) -> Iterable[Tensors]:
    calls: dict[tuple[torch.dtype, int], Tensors] = {}
    offset = 0
    for each in parameters:
        calls.setdefault((each.dtype, offset // _CALL_ELEMENTS), []).append(each)
        offset += _compat.model.whole_numel(each)
    return calls.values()


def _completed(result: torch.Tensor) -> Future:
    future: Future = torch.futures.Future(devices=None if result.is_cpu else [result.device])
    future.set_result(result)
    return future


def _take_out(earlier: ByParameter, places: ByParameter) -> ByParameter:
    for parameter, result in earlier.items():
        places[parameter].sub_(result)
    return places


def _put_back(earlier: ByParameter, places: ByParameter) -> None:
    for parameter, result in earlier.items():
        places[parameter].add_(result)
        if result.is_cuda:  # a future's callback has a stream of its own
            result.record_stream(torch.cuda.current_stream(result.device))


def _places_in(bucket: dist.GradBucket) -> ByParameter:
    """Where a dense bucket has each gradient, in its parameter's memory format."""
    buffer, parameters = bucket.buffer(), bucket.parameters()
    if parameters[0].is_complex() and not buffer.is_complex():
        buffer = torch.view_as_complex(buffer.view(-1, 2))
    pieces = buffer.split([each.numel() for each in parameters])
    return {
        each: piece.as_strided(each.shape, _strides_in_bucket(each))
        for each, piece in zip(parameters, pieces, strict=True)
    }


def _strides_in_bucket(parameter: torch.Tensor) -> tuple[int, ...]:
    dense = torch.empty_like(parameter, device="meta")
    return (dense if dense.stride() == parameter.stride() else dense.contiguous()).stride()

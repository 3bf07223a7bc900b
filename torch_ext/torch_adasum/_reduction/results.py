"""Where DDP leaves a reduction's result, and what can later show that `.grad` still holds it."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from torch_adasum._reduction import contents

ByParameter = dict[torch.Tensor, torch.Tensor]
# A parameter, something that it holds now, and what the reduction left in that place.
Evidence = Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]


class Result:
    """In a bucket, which keeps it until the next backward pass."""

    def __init__(self, bucket: Any) -> None:
        self._bucket = bucket

    def evidence(self, gradients: ByParameter) -> Evidence:
        for each, place in places_in(self._bucket).items():
            if each in gradients:
                yield each, gradients[each], place


class ResultInViews(Result):
    """With gradient_as_bucket_view, an edit of `.grad` changes the bucket too."""

    _sample: torch.Tensor | None = None

    def keep_sample(self, _: torch.Tensor) -> None:
        self._sample = self._sample_now()[0]

    def evidence(self, gradients: ByParameter) -> Evidence:
        yield from super().evidence(gradients)
        if self._sample is not None:
            sample, counts = self._sample_now()
            pieces = self._bucket.parameters(), sample.split(counts), self._sample.split(counts)
            yield from (each for each in zip(*pieces, strict=True) if each[0] in gradients)

    def _sample_now(self) -> tuple[torch.Tensor, list[int]]:
        buffer, parameters = self._bucket.buffer().detach(), self._bucket.parameters()
        width = 2 if parameters[0].is_complex() and not buffer.is_complex() else 1
        sizes = tuple(width * each.numel() for each in parameters)
        positions, counts = _sample_positions(sizes, buffer.device)
        return buffer.index_select(0, positions), counts


class ResultInGradient:
    """The Python reducer's and sparse ones have no buffer, and must not be kept alive."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self._parameter = parameter
        self._sample: torch.Tensor | None = None

    def keep_sample(self, gradient: torch.Tensor) -> None:
        self._sample = contents.sample(gradient).clone()

    def evidence(self, gradients: ByParameter) -> Evidence:
        if self._sample is not None and self._parameter in gradients:
            yield self._parameter, gradients[self._parameter], self._sample


@functools.lru_cache(maxsize=1024)
def _sample_positions(
    sizes: tuple[int, ...], device: torch.device
) -> tuple[torch.Tensor, list[int]]:
    """In a bucket whose gradients have these sizes, and how many fall in each."""
    pieces, begin = [], 0
    for size in sizes:
        pieces.append(torch.arange(begin, begin + size, contents.sample_step(size), device="cpu"))
        begin += size
    return torch.cat(pieces).to(device), [len(each) for each in pieces]


def places_in(bucket: Any) -> ByParameter:
    """Where a dense bucket has each gradient, in its parameter's memory format."""
    buffer, parameters = bucket.buffer(), bucket.parameters()
    if buffer.is_sparse:
        return {}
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

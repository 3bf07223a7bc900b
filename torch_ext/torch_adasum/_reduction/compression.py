"""Narrows layers to 16 bits for the wire, and widens the result."""

import contextlib
import functools
from collections.abc import Iterator

import torch
import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum._collectives import reduce_now
from torch_adasum._native import C

CHOICES = (None, torch.float16, torch.bfloat16)
_TOP_EXPONENT = 15  # of the largest power of two in float16


def check_compression(compression: object) -> None:
    if not any(compression is choice for choice in CHOICES):
        raise ValueError(
            f"adasum: compression is {compression!r}, but must be None, torch.float16 or "
            "torch.bfloat16"
        )


def is_narrower(wire: torch.dtype, dtype: torch.dtype) -> bool:
    return torch.finfo(wire).bits < torch.finfo(dtype).bits


@functools.cache
def _stream_for_scaling(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


class Compressed:
    """16-bit copies of layers that have one dtype and one device."""

    def __init__(self, layers: list[torch.Tensor], dtype: torch.dtype) -> None:
        self._layers = [torch.view_as_real(each) if each.is_complex() else each for each in layers]
        sizes = [layer.numel() for layer in self._layers]
        pieces = layers[0].new_empty(sum(sizes), dtype=dtype).split(sizes)
        self.wire = [piece.view_as(each) for piece, each in zip(pieces, self._layers, strict=True)]
        self._scales: torch.Tensor | None = None

    @contextlib.contextmanager
    def narrowed(self, backend: C.Backend) -> Iterator[list[torch.Tensor]]:
        """A collective. It gives the wire copies, whose reduction must start inside the block."""
        if (self._layers[0].dtype, self.wire[0].dtype) == (torch.float32, torch.bfloat16):
            _compat.foreach_copy_(self.wire, self._layers)  # the two have the same range
            yield self.wire
            return
        with contextlib.ExitStack() as stack:
            # Agreeing waits for the peers, which the caller's stream must not.
            if (device := self._layers[0].device).type == "cuda":
                stream = _stream_for_scaling(device)
                stream.wait_stream(torch.cuda.current_stream(device))
                stack.enter_context(torch.cuda.stream(stream))
            self._scales = _agree_on_scales(backend, self._layers)
            for layer, scale, wire in zip(self._layers, self._scales, self.wire, strict=True):
                torch.mul(layer, scale, out=wire)
            yield self.wire

    def widen(self) -> None:
        """Writes what the wire copies now hold into the layers."""
        _compat.foreach_copy_(self._layers, self.wire)
        if self._scales is not None:
            if self._scales.is_cuda:
                # Another stream has made them.
                self._scales.record_stream(torch.cuda.current_stream(self._scales.device))
            _compat.foreach_div_(self._layers, self._scales.unbind())

    def unscale_squares(self, squares: torch.Tensor) -> None:
        """Turns a row of squares of each wire copy's values into those of its layer's."""
        if self._scales is not None:
            squares /= self._scales.double().square()[:, None]


def _agree_on_scales(backend: C.Backend, layers: list[torch.Tensor]) -> torch.Tensor:
    """A power of two for each layer, as large as is safe.

    Adasum lets a factor through only if all ranks use the same one. No element of a sum, mean or
    Adasum exceeds the sum of the inputs' norms, whereas Adasum can exceed their largest elements.
    """
    bounds = torch.stack([torch.linalg.vector_norm(each, dtype=torch.float64) for each in layers])
    reduce_now(backend, bounds, dist.ReduceOp.SUM)
    exponents = _TOP_EXPONENT - bounds.nan_to_num(0, 0).frexp().exponent
    dtype = layers[0].dtype
    return exponents.to(dtype).exp2().clamp(max=1 / torch.finfo(dtype).tiny)

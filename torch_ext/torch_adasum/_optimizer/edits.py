"""Notices that parameters were changed between local steps, which SUM would multiply."""

import torch

from torch_adasum._reduction.checksum import checksums_in_place
from torch_adasum._reduction.reducer import Tensors


class Edits:
    """It keeps no copy of the parameters, and only `found()` waits for a GPU."""

    def __init__(self) -> None:
        self._parameters: Tensors = []
        self._sums: Tensors = []
        self._differences: Tensors = []

    def watch(self, parameters: Tensors) -> None:
        self.stop()
        self._parameters, self._sums = parameters, checksums_in_place(parameters)

    def stop(self) -> None:
        if not self._parameters:
            return
        pairs = zip(self._sums, checksums_in_place(self._parameters), strict=False)
        self._differences += [(before != now.to(before.device)).any() for before, now in pairs]
        self._parameters, self._sums = [], []

    def found(self) -> bool:
        self.stop()
        return any(map(torch.Tensor.item, self._differences))

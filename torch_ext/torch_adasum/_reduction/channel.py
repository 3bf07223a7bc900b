"""Reducing layers over a process group, alone or in a pipeline."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum._collectives import ADASUM, ReduceOp, reduce_now
from torch_adasum._group.registry import backend_of
from torch_adasum._native import C
from torch_adasum._reduction.compression import Compressed, check_compression, is_narrower
from torch_adasum._reduction.insight import Insight
from torch_adasum._stored import pickled_in

Tensors = list[torch.Tensor]

GROUPS_IN_FLIGHT = 2


@dataclass
class Reduction:
    """Once `work` has succeeded, `finish()` leaves the result in the layers."""

    work: dist.Work
    finish: Callable[[], None]

    def wait(self) -> None:
        self.work.wait()
        self.finish()


@functools.cache
def one_column(
    rank: int, size: int, block: int = 1, rule: C.MeshRule = C.MeshRule.ADASUM
) -> C.Mesh:
    """Only a reduction on a mesh normalizes."""
    return C.Mesh(rank, [list(range(size))], 1, block, rule)


@pickled_in("torch_adasum._channel")
class Channel:
    """Reduces layers over one process group, with the compression and insight asked for."""

    normalize = False  # for pickles from before it existed

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        op: ReduceOp,
        compression: torch.dtype | None,
        insight: bool,
        normalize: bool = False,
    ) -> None:
        check_compression(compression)
        for name, value in ("insight", insight), ("normalize", normalize):
            if not isinstance(value, bool):
                raise TypeError(f"adasum: {name} is {value!r}, but must be True or False")
            if value and op is not ADASUM:
                raise ValueError(f"adasum: {name}=True needs op=torch_adasum.ADASUM, not {op}")
        if group is not None:
            if _compat.c10d.is_not_member(group):
                raise ValueError("adasum: this rank is not a member of process_group")
            backend_of(group)  # raises now, not in the middle of the first step
        # None can be pickled, and still means the world after that has been made anew.
        self.group = None if group is dist.group.WORLD else group
        self.op = op
        self.compression = compression
        self.insight = Insight() if insight else None
        self.normalize = normalize

    @property
    def backend(self) -> C.Backend:
        return backend_of(self.group)

    def read_insight(self) -> dict[torch.Tensor, float]:
        if self.insight is None:
            raise RuntimeError("adasum: insight() needs insight=True in the constructor")
        return self.insight.read(self.backend, in_tree_order=self.normalize)

    def count(self, numbers: list[int]) -> list[int]:
        """Adds up each number over the ranks, on the CPU, so that no GPU is waited for."""
        totals = torch.tensor(numbers, dtype=torch.int32, device="cpu")
        reduce_now(self.backend, totals, dist.ReduceOp.SUM)
        return totals.tolist()

    def postscale(self, contributors: int) -> float:
        """Makes AVG a mean over the ranks that have something to contribute."""
        is_mean = self.op == dist.ReduceOp.AVG
        return dist.get_world_size(self.group) / contributors if is_mean else 1.0

    def start(self, parameters: Tensors, layers: Tensors, postscale: float = 1.0) -> Reduction:
        """Starts to reduce one layer for each parameter. They have one dtype and one device."""
        backend, insight = self.backend, self.insight
        compressed = norms = None
        if self.compression is not None and is_narrower(self.compression, layers[0].dtype):
            compressed = Compressed(layers, self.compression)
        if self.normalize or insight is not None:
            columns = C.NORM_COLUMNS if self.normalize else 2
            norms = layers[0].new_zeros(len(layers), columns, dtype=torch.float64)
        with compressed.narrowed(backend) if compressed else contextlib.nullcontext(layers) as wire:
            if self.normalize and norms is not None:
                mesh = one_column(backend.rank(), backend.size())
                work = backend.reduce_on_mesh(mesh, wire, range(len(wire)), norms, False)
            else:
                work = backend.grouped_all_reduce(wire, self.op, postscale=postscale, norms=norms)

        def finish() -> None:
            if compressed:
                compressed.widen()
            if insight is not None and norms is not None:
                insight.record(parameters, norms)

        return Reduction(work, finish)

    def pipeline(
        self,
        groups: Iterable[Tensors],
        layers_of: Callable[[Tensors], Tensors],
        postscale: float,
        on_result: Callable[[Tensors, Tensors], None] = lambda group, layers: None,
    ) -> None:
        """Reduces each group of parameters' layers while the next group's are being prepared."""
        in_flight: deque[tuple[Tensors, Tensors, Reduction]] = deque()

        def land() -> None:
            group, layers, reduction = in_flight[0]
            reduction.wait()
            in_flight.popleft()
            on_result(group, layers)

        try:
            for group in groups:
                layers = layers_of(group)
                in_flight.append((group, layers, self.start(group, layers, postscale)))
                if len(in_flight) == GROUPS_IN_FLIGHT:
                    land()
            while in_flight:
                land()
        finally:
            # After a failure, the backend must be done with the layers before they are used again.
            for *_, reduction in in_flight:
                with contextlib.suppress(dist.DistBackendError):
                    reduction.work.wait()

"""Torch's standard calls. The root is rank 0, and reductions are sums."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum.bench import _check
from torch_adasum.bench._case import Allocate, Case

COLLECTIVES = [
    *("all_reduce", "reduce", "broadcast", "all_gather", "gather", "scatter"),
    *("reduce_scatter", "all_to_all", "send_recv", "barrier"),
]


def case(name: str, count: int, empty: Allocate) -> Case:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    part = max(count // ranks, 1)
    count = part * ranks
    source = empty(part if name in ("all_gather", "gather") else count)
    in_place = name in ("all_reduce", "reduce", "broadcast", "barrier")
    target = source if in_place else empty(part if name.endswith("scatter") else count)
    own = _check.inputs_of(rank, len(source), source.dtype).to(source.device)

    def restore() -> None:
        target.zero_()
        source.copy_(own)

    def count_wrong(_: dist.ProcessGroup) -> int:
        inputs = [_check.inputs_of(each, len(own), own.dtype).double() for each in range(ranks)]
        wanted = _expected(name, inputs, rank)
        return 0 if wanted is None else _check.count_wrong(target, wanted, ranks)

    restore()
    share = (ranks - 1) / ranks
    bus_factors = {
        "all_reduce": 2 * share,
        "reduce": 1,
        "broadcast": 1,
        "send_recv": 2,
        "barrier": 0,
    }
    call = _call(name, source, target, rank, ranks)
    return Case(count, call, restore, count_wrong, bus_factors.get(name, share))


def _call(
    name: str, source: torch.Tensor, target: torch.Tensor, rank: int, ranks: int
) -> Callable[[dist.ProcessGroup], object]:
    whole = target if name == "gather" else source
    parts = list(whole.chunk(ranks)) if rank == 0 else None

    def there_and_back(group: dist.ProcessGroup) -> None:
        if rank % 2:
            dist.recv(target, rank - 1, group)
            dist.send(source, rank - 1, group)
        elif rank + 1 < ranks:
            dist.send(source, rank + 1, group)
            dist.recv(target, rank + 1, group)

    calls: dict[str, Callable[[dist.ProcessGroup], object]] = {
        "all_reduce": lambda group: dist.all_reduce(source, group=group),
        "reduce": lambda group: dist.reduce(source, 0, group=group),
        "broadcast": lambda group: dist.broadcast(source, 0, group),
        "all_gather": lambda group: _compat.c10d.all_gather_single(target, source, group),
        "gather": lambda group: dist.gather(source, parts, 0, group),
        "scatter": lambda group: dist.scatter(target, parts, 0, group),
        "reduce_scatter": lambda group: _compat.c10d.reduce_scatter_single(
            target, source, group=group
        ),
        "all_to_all": lambda group: dist.all_to_all_single(target, source, group=group),
        "send_recv": there_and_back,
        "barrier": dist.barrier,
    }
    return calls[name]


def _expected(name: str, inputs: list[torch.Tensor], rank: int) -> torch.Tensor | None:
    """None where this rank gets nothing."""
    ranks = len(inputs)
    match name:
        case "all_reduce" | "reduce" if name == "all_reduce" or rank == 0:
            return torch.stack(inputs).sum(0)
        case "all_gather" | "gather" if name == "all_gather" or rank == 0:
            return torch.cat(inputs)
        case "broadcast":
            return inputs[0]
        case "scatter":
            return inputs[0].chunk(ranks)[rank]
        case "reduce_scatter":
            return torch.stack(inputs).sum(0).chunk(ranks)[rank]
        case "all_to_all":
            return torch.cat([each.chunk(ranks)[rank] for each in inputs])
        case "send_recv" if rank ^ 1 < ranks:
            return inputs[rank ^ 1]
    return None

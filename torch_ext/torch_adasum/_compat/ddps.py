"""Every live DistributedDataParallel, also inside `replicate`.

Neither a parameter nor a bucket has a link to its DDP, and gc.freeze() hides a DDP from a search.
So each is noted whenever it gets a reducer, which unpickling gives it too.
"""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from torch_adasum._compat import ddp as of_ddp
from torch_adasum._compat import model


@dataclass(frozen=True)
class _Parameters:
    by_id: dict[int, torch.Tensor]
    left_out: list[torch.Tensor]


_live: weakref.WeakKeyDictionary[Any, _Parameters] = weakref.WeakKeyDictionary()


def holding(parameters: list[torch.Tensor]) -> list[Any]:
    """Those that have any of the parameters, the oldest first."""
    return [
        ddp for ddp, its in _live.items() if not its.by_id.keys().isdisjoint(map(id, parameters))
    ]


def left_out(ddp: Any) -> list[torch.Tensor]:
    """The parameters that were frozen when it got its reducer, and so are in no bucket."""
    return _live[ddp].left_out


def can_replace_reducer(ddp: Any) -> bool:
    return not (ddp.static_graph or ddp._use_python_reducer)


def _note(ddp: Any, reduced: list[torch.Tensor]) -> None:
    in_buckets = {id(each): each for each in reduced}
    others = {id(each): each for each in of_ddp.parameters(ddp) if id(each) not in in_buckets}
    _live[ddp] = _Parameters(in_buckets | others, list(others.values()))


def _note_new_ones() -> None:
    plain: Any = DistributedDataParallel._ddp_init_helper

    @functools.wraps(plain)
    def make_reducer(ddp: Any, parameters: list[torch.Tensor], *rest: Any, **keywords: Any) -> None:
        plain(ddp, parameters, *rest, **keywords)
        _note(ddp, parameters)

    DistributedDataParallel._ddp_init_helper = make_reducer  # type: ignore[assignment]


def _note_earlier_ones() -> None:
    """Such a DDP tells only how many parameters it reduces."""
    for ddp in model.live_ddps() if dist.is_initialized() else []:
        if hasattr(ddp, "reducer"):
            everything = of_ddp.parameters(ddp)
            guesses = everything, [each for each in everything if each.requires_grad]
            _note(ddp, next((g for g in guesses if len(g) == of_ddp.count_reduced(ddp)), []))


_note_new_ones()
_note_earlier_ones()

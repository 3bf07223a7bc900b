"""Every live DistributedDataParallel, also inside `replicate`.

Neither a parameter nor a bucket has a link to its DDP. So each is noted whenever it gets a reducer,
which a copy does too.
"""

import functools
import gc
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from torch_adasum._compat import ddp as of_ddp
from torch_adasum._compat import patches


class _Parameters(NamedTuple):
    by_id: dict[int, torch.Tensor]
    left_out: list[torch.Tensor]


_live: weakref.WeakKeyDictionary[Any, _Parameters] = weakref.WeakKeyDictionary()


def holding(parameters: list[torch.Tensor]) -> list[Any]:
    """Those that have any of the parameters, the oldest first."""
    patches.check("ddp_list")
    return [
        ddp for ddp, its in _live.items() if not its.by_id.keys().isdisjoint(map(id, parameters))
    ]


def parameters(ddp: Any) -> list[torch.Tensor]:
    """Also an ignored parameter of the root module, which DDP puts in a bucket all the same."""
    patches.check("ddp_list")
    return [*({id(each): each for each in of_ddp.parameters(ddp)} | _live[ddp].by_id).values()]


def left_out(ddp: Any) -> list[torch.Tensor]:
    """The parameters that were frozen when it got its reducer, and so are in no bucket."""
    patches.check("ddp_list")
    return _live[ddp].left_out


def _note(ddp: Any, reduced: list[torch.Tensor]) -> None:
    in_buckets = {id(each): each for each in reduced}
    others = {id(each): each for each in of_ddp.parameters(ddp) if id(each) not in in_buckets}
    _live[ddp] = _Parameters(in_buckets | others, list(others.values()))


def _note_new_ones() -> None:
    plain: Any = getattr(DistributedDataParallel, "_ddp_init_helper", None)

    @functools.wraps(plain)
    def make_reducer(ddp: Any, parameters: list[torch.Tensor], *rest: Any, **keywords: Any) -> None:
        plain(ddp, parameters, *rest, **keywords)
        _note(ddp, parameters)

    DistributedDataParallel._ddp_init_helper = make_reducer  # type: ignore[assignment]


def _note_earlier_ones() -> None:
    kinds: list[type] = [DistributedDataParallel]
    for kind in kinds:
        kinds.extend(type.__subclasses__(kind))
    # What gc.freeze() hides is not found. A DDP can be hidden only if its class is.
    is_frozen = not any(each is kinds[0] for each in gc.get_referrers(kinds[0].__mro__))
    if is_frozen:
        gc.unfreeze()
    found = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
    if is_frozen:
        gc.freeze()
    for ddp in found:
        if "reducer" in vars(ddp):  # which tells only how many parameters it has
            everything = of_ddp.parameters(ddp)
            guesses = everything, [each for each in everything if each.requires_grad]
            _note(ddp, next((g for g in guesses if len(g) == of_ddp.count_reduced(ddp)), []))


_note_new_ones()
if dist.is_initialized():
    _note_earlier_ones()

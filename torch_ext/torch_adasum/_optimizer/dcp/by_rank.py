"""A distributed checkpoint keeps one rank's value for each name.

So each rank *packs* an optimizer's state under a name of its own: the tensors one by one, and the
*layout*, which is all the rest. Rank 0 also keeps the usual names, for a plain optimizer to read.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum._optimizer.stored_fields import Stored, own_keys, without_own

_PREFIX = "adasum rank "


def packed(tree: Any) -> Any:
    """With each state that differs between ranks packed. It leaves `tree` as it is."""
    if isinstance(tree, Mapping) and is_per_rank(tree):
        tensors = {name: each for name, each in tensors_in(tree).items() if not _is_sharded(each)}
        # A tuple is stored whole.
        layout = (_compat.checkpoint.tree_map_only(torch.Tensor, lambda _: None, dict(tree)),)
        usual = without_own(dict(tree)) if _rank() == 0 else sharded_part(tree)
        return usual | {f"{_PREFIX}{_rank()}": {"layout": layout, "tensors": tensors}}
    old_children = dict(children(tree))
    changed = {key: new for key, old in old_children.items() if (new := packed(old)) is not old}
    if not changed:
        return tree
    merged = old_children | changed
    return list(merged.values()) if isinstance(tree, list) else merged


def unpacked(state: Stored, per_rank: bool) -> Stored:
    name = name_to_read(state, per_rank)
    if name is None:
        return state
    tensors = tensors_in(sharded_part(state)) | state[name].get("tensors", {})
    return _compat.checkpoint.map_named_leaves(tensors.get, state[name]["layout"][0])  # type: ignore[no-any-return]


def name_to_read(names: Any, per_rank: bool) -> str | None:
    numbers = (str(each).removeprefix(_PREFIX) for each in names if str(each).startswith(_PREFIX))
    if not (ranks := sorted(map(int, numbers))):
        return None
    rank = _rank() if per_rank else 0
    return f"{_PREFIX}{rank if per_rank and rank in ranks else ranks[rank % len(ranks)]}"


def children(tree: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(tree, Mapping | list):
        yield from enumerate(tree) if isinstance(tree, list) else tree.items()


def is_per_rank(state: Mapping[str, Any]) -> bool:
    return any(state[key].get("per_rank", True) for key in own_keys(state))


def tensors_in(tree: Any) -> dict[Any, torch.Tensor]:
    leaves = _compat.checkpoint.named_leaves(dict(tree))
    return {name: each for name, each in leaves.items() if isinstance(each, torch.Tensor)}


def _is_sharded(value: Any) -> bool:
    return hasattr(value, "__create_write_items__")


def sharded_part(tree: Mapping[Any, Any]) -> Stored:
    """Another optimizer's, from the same `get_state_dict`. All ranks save it under one name."""
    parts = {
        key: sharded_part(value) if isinstance(value, Mapping) else value
        for key, value in tree.items()
        if isinstance(value, Mapping) or _is_sharded(value)
    }
    return {key: value for key, value in parts.items() if _is_sharded(value) or value}


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0

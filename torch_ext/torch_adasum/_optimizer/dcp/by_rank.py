"""`dcp.save` and `dcp.load`, which keep one rank's value for each name.

So each rank *packs* an optimizer's state under a name of its own: the tensors one by one, and the
*layout*, which is all the rest. Rank 0 also keeps the usual names, for a plain optimizer to read.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from torch_adasum import _compat
from torch_adasum._optimizer.checkpoint import Stored, check_fits, own_keys, without_own

_PREFIX = "adasum rank "

Path = tuple[str | int, ...]


def packed(tree: Any) -> Any:
    """With each state that differs between ranks packed. It leaves `tree` as it is."""
    if isinstance(tree, Mapping) and _is_per_rank(tree):
        tensors = {name: each for name, each in _tensors_in(tree).items() if not _is_sharded(each)}
        # A tuple is stored whole.
        layout = (_compat.tree_map_only(torch.Tensor, lambda _: None, dict(tree)),)
        usual = without_own(dict(tree)) if _rank() == 0 else _sharded_part(tree)
        return usual | {f"{_PREFIX}{_rank()}": {"layout": layout, "tensors": tensors}}
    children = dict(_children(tree))
    changed = {key: new for key, old in children.items() if (new := packed(old)) is not old}
    if not changed:
        return tree
    return list((children | changed).values()) if isinstance(tree, list) else children | changed


def unpacked(state: Stored, per_rank: bool) -> Stored:
    name = _name_to_read(state, per_rank)
    if name is None:
        return state
    tensors = _tensors_in(_sharded_part(state)) | state[name].get("tensors", {})
    return _compat.map_named_leaves(tensors.get, state[name]["layout"][0])  # type: ignore[no-any-return]


def load(plain: Callable[..., None], state_dict: Stored, planner: Any) -> None:
    """Has `plain` read what the checkpoint holds for this rank."""
    states = [(path, state, dict(state)) for path, state in _states_in(state_dict, ())]
    if not states:
        return plain(state_dict, planner=planner)
    from torch.distributed.checkpoint import DefaultLoadPlanner

    planner = planner or DefaultLoadPlanner()

    def set_up_planner(state_dict: Stored, metadata: Any, *rest: Any) -> None:
        for path, state, template in states:
            saved = _saved_under(path, metadata)
            _check(template, saved, functools.partial(_read, plain, path))
            _replace(state, _request(template, saved))
        type(planner).set_up_planner(planner, state_dict, metadata, *rest)

    planner.set_up_planner = set_up_planner
    try:
        plain(state_dict, planner=planner)
    except BaseException:
        for _, state, template in states:
            _replace(state, template)
        raise
    finally:
        del planner.set_up_planner
    for _, state, template in states:
        loaded = unpacked(state, _is_per_rank(template))
        _replace(state, dict.fromkeys(own_keys(template)) | loaded)


def _check(template: Stored, saved: dict[Path, Any], read: Callable[[Path], Any]) -> None:
    """Before the load, which overwrites the model's and the optimizer's own tensors."""
    keys = own_keys(template)
    if name := _name_to_read({path[0] for path in saved}, _is_per_rank(template)):
        (stored,) = read((name, "layout"))
    else:
        stored = {}
        for path in saved:
            if path[0] in keys and path[1:] in (("version",), ("local_steps",)):
                stored.setdefault(path[0], {})[path[1]] = read(path)
    for key in set(keys).intersection(stored):
        own = template[key]
        check_fits(stored[key], own.get("per_rank", True), own.get("outer") is not None)


def _read(plain: Callable[..., None], prefix: Path, path: Path) -> Any:
    name = ".".join(map(str, prefix + path))
    box = {name: None}
    plain(box, process_group=None, coordinator_rank=0, no_dist=True)
    return box[name]


def _request(template: Stored, saved: dict[Path, Any]) -> Stored:
    """What to load into. The template's own tensors are among it, and so are filled in place."""
    if not saved:
        return template  # torch says what is missing
    name = _name_to_read({path[0] for path in saved}, _is_per_rank(template))
    if name is None:
        return _request_unpacked(template, saved)
    own = _tensors_in(template)
    tensors = {
        path[2]: own[path[2]] if path[2] in own else _room_for(entry)
        for path, entry in saved.items()
        if path[:2] == (name, "tensors")
    }
    return _sharded_part(template) | {name: {"layout": None, "tensors": tensors}}


def _request_unpacked(template: Stored, saved: dict[Path, Any]) -> Stored:
    """For a state that is equal on all ranks, or of format 1. The template may be empty."""
    request = without_own(template)
    by_index = "state" in request and not any(isinstance(key, str) for key in request["state"])
    fresh = by_index and not request["state"]
    if fresh:
        request["state"] = {}
    keys = own_keys(template)
    for path, entry in saved.items():
        if path[0] in keys:
            request.setdefault(str(path[0]), {"agreed": {}, "local": {}})
        if path[0] in keys or (fresh and path[0] == "state"):
            *parents, last = (int(key) if str(key).isdecimal() else key for key in path)
            parent: Any = request
            for key in parents:
                parent = parent.setdefault(key, {})
            parent[last] = _room_for(entry)
    has_moments = any(str(path[0]).split(".")[0] == "state" for path in saved)
    is_current = any(path[1:] == ("per_rank",) for path in saved)
    if _is_per_rank(template) and has_moments and not is_current and dist.get_world_size() > 1:
        warnings.warn(
            "adasum: this checkpoint holds one optimizer state for all ranks. That is sound if a "
            "plain optimizer wrote it. If a DistributedOptimizer with local steps wrote it in "
            "format 1, it mixes the moments of different ranks, which can give huge steps: load "
            "only the model then.",
            stacklevel=1,
        )
    return request


def _saved_under(prefix: Path, metadata: Any) -> dict[Path, Any]:
    return {
        tuple(path[len(prefix) :]): metadata.state_dict_metadata[name]
        for name, path in (metadata.planner_data or {}).items()
        if tuple(path[: len(prefix)]) == prefix and len(path) > len(prefix)
    }


def _room_for(entry: Any) -> torch.Tensor | None:
    """Anything but a tensor is replaced by what is loaded."""
    if not hasattr(entry, "size"):
        return None
    return torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")


def _name_to_read(names: Any, per_rank: bool) -> str | None:
    numbers = (str(each).removeprefix(_PREFIX) for each in names if str(each).startswith(_PREFIX))
    if not (ranks := sorted(map(int, numbers))):
        return None
    rank = _rank() if per_rank else 0
    return f"{_PREFIX}{rank if per_rank and rank in ranks else ranks[rank % len(ranks)]}"


def _states_in(tree: Any, path: Path) -> Iterator[tuple[Path, Stored]]:
    if isinstance(tree, dict) and own_keys(tree):
        yield path, tree
        return
    for key, child in _children(tree):
        yield from _states_in(child, (*path, key if isinstance(tree, list) else str(key)))


def _children(tree: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(tree, Mapping | list):
        yield from enumerate(tree) if isinstance(tree, list) else tree.items()


def _is_per_rank(state: Mapping[str, Any]) -> bool:
    return any(state[key].get("per_rank", True) for key in own_keys(state))


def _tensors_in(tree: Any) -> dict[Any, torch.Tensor]:
    leaves = _compat.named_leaves(dict(tree))
    return {name: each for name, each in leaves.items() if isinstance(each, torch.Tensor)}


def _is_sharded(value: Any) -> bool:
    return hasattr(value, "__create_write_items__")


def _sharded_part(tree: Mapping[Any, Any]) -> Stored:
    """Another optimizer's, from the same `get_state_dict`. All ranks save it under one name."""
    parts = {
        key: _sharded_part(value) if isinstance(value, Mapping) else value
        for key, value in tree.items()
        if isinstance(value, Mapping) or _is_sharded(value)
    }
    return {key: value for key, value in parts.items() if _is_sharded(value) or value}


def _replace(state: Stored, content: Stored) -> None:
    content = dict(content)
    state.clear()
    state.update(content)


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0

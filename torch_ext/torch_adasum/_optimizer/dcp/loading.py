"""`dcp.load`, which reads into a *template*: the optimizer's present state, which may lack much.

The template gives way to a *request* for what the checkpoint holds for this rank.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_adasum._optimizer.dcp.by_rank import (
    children,
    is_per_rank,
    name_to_read,
    sharded_part,
    tensors_in,
    unpacked,
)
from torch_adasum._optimizer.stored_fields import (
    FROM_ANY_RANK,
    KEY,
    Stored,
    check_groups,
    fitted,
    own_keys,
    own_part,
    without_own,
)

# Keys of dicts are strings in it, and places in lists are numbers.
Path = tuple[str | int, ...]


def load(plain: Callable[..., None], state_dict: Stored, reader: Any, planner: Any) -> None:
    loads = [_Load(path, each) for path, each in _walk(state_dict) if _is_ours(each)]
    if not loads:
        return plain(state_dict, reader, planner=planner)
    from torch.distributed.checkpoint import DefaultLoadPlanner

    planner = planner or DefaultLoadPlanner()

    def set_up_planner(state_dict: Stored, metadata: Any, *rest: Any) -> None:
        for each in loads:
            each.request(reader, metadata)
        type(planner).set_up_planner(planner, state_dict, metadata, *rest)

    planner.set_up_planner = set_up_planner
    try:
        plain(state_dict, reader, planner=planner)
    except BaseException:
        for each in loads:
            each.become(each.template)
        raise
    finally:
        del planner.set_up_planner
    for each in loads:
        each.finish()


class _Load:
    """Of one optimizer's state. The template's own tensors are filled in place, as users expect."""

    def __init__(self, prefix: Path, state: Stored) -> None:
        self._prefix, self._state, self.template = prefix, state, dict(state)
        self._flat: list[Path] = []

    def become(self, content: Stored) -> None:
        content = dict(content)
        self._state.clear()
        self._state.update(content)

    def request(self, reader: Any, metadata: Any) -> None:
        depth = len(self._prefix)
        saved = {
            tuple(path[depth:]): metadata.state_dict_metadata[name]
            for name, path in (metadata.planner_data or {}).items()
            if tuple(path[:depth]) == self._prefix and len(path) > depth
        }

        def read(path: Path) -> Any:
            return _read(reader, metadata, _joined(self._prefix + path))

        if name := name_to_read({path[0] for path in saved}, is_per_rank(self.template)):
            self._check(read((name, "layout"))[0])
            self.become(self._packed_request(name, saved))
        elif saved:  # otherwise torch says what is missing
            fields = [(KEY, "version"), (KEY, "local_steps")]
            self._check(_nested({path: read(path) for path in fields if path in saved}))
            self.become(self._unpacked_request(saved))

    def finish(self) -> None:
        state = unpacked(self._state, is_per_rank(self.template))
        loaded = _nested({path: state.pop(_joined(path)) for path in self._flat})
        for key in own_keys(loaded):
            for field in "agreed", "local":
                loaded[key][field] = {int(i): v for i, v in loaded[key].get(field, {}).items()}
            if loaded[key].get("version") == 1:
                loaded[key][FROM_ANY_RANK] = True
        if "state" in loaded:
            ids = {str(each): each for group in state["param_groups"] for each in group["params"]}
            loaded["state"] = {ids.get(key, key): each for key, each in loaded["state"].items()}
        # Torch may look for each of the template's keys.
        self.become(dict.fromkeys(own_keys(self.template)) | state | loaded)

    def _check(self, stored: Stored) -> None:
        """Before torch overwrites the model's and the optimizer's tensors."""
        for key in own_keys(self.template):
            if (fields := own_part(stored, self.template[key].get("names"))) is not None:
                fitted(fields, self.template[key])
        if KEY in self.template and "param_groups" in stored:
            check_groups(stored, self.template, "optimizer")

    def _packed_request(self, name: str, saved: dict[Path, Any]) -> Stored:
        own = tensors_in(self.template)
        tensors = {
            path[2]: own[path[2]] if path[2] in own else _room_for(entry)
            for path, entry in saved.items()
            if path[:2] == (name, "tensors")
        }
        return sharded_part(self.template) | {name: {"layout": None, "tensors": tensors}}

    def _unpacked_request(self, saved: dict[Path, Any]) -> Stored:
        """For a state that is equal on all ranks, or of format 1."""
        request, keys = without_own(self.template), own_keys(self.template)
        if KEY in keys:  # keyed by index, and with no hidden step to fill it
            request["state"] = {}
            keys.append("state")
        own = dict(_walk(self.template.get("state"), ("state",)))
        self._flat = [path for path in saved if path[0] in keys]
        for path in self._flat:
            is_there = torch.is_tensor(own.get(path))
            request[_joined(path)] = own[path] if is_there else _room_for(saved[path])
        return request


def _is_ours(value: Any) -> bool:
    return isinstance(value, dict) and bool(own_keys(value))


def _walk(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, tree
    for key, child in children(tree):
        yield from _walk(child, (*path, key if isinstance(tree, list) else str(key)))


def _joined(path: Path) -> str:
    return ".".join(map(str, path))


def _nested(values: dict[Path, Any]) -> Any:
    if () in values:
        return values[()]
    below: dict[str | int, dict[Path, Any]] = {}
    for path, value in values.items():
        below.setdefault(path[0], {})[path[1:]] = value
    if 0 in below:
        return [_nested(below[index]) for index in sorted(below)]
    return {key: _nested(each) for key, each in below.items()}


def _read(reader: Any, metadata: Any, name: str) -> Any:
    """One value that is not a tensor, without the other ranks."""
    from torch.distributed.checkpoint import DefaultLoadPlanner

    planner, box = DefaultLoadPlanner(), {name: None}
    planner.set_up_planner(box, metadata, False)
    reader.set_up_storage_reader(metadata, False)
    (plan,) = reader.prepare_global_plan([reader.prepare_local_plan(planner.create_local_plan())])
    reader.read_data(plan, planner).wait()
    return box[name]


def _room_for(entry: Any) -> torch.Tensor | None:
    """Anything but a tensor is replaced by what is loaded."""
    if not hasattr(entry, "size"):
        return None
    return torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")

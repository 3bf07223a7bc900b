"""The fields that DistributedOptimizer adds to a stored state: finding them, and fitting them."""

from collections.abc import Mapping
from typing import Any

from torch_adasum._stored import check_version

KEY = "adasum"
VERSION = 2
# Never stored. `dcp.load` sets it for format 1, which took each tensor from any one rank.
FROM_ANY_RANK = "from_any_rank"

Stored = dict[str, Any]


def key_beside(name: str) -> str:
    """Where several optimizers share a dict, each goes by the name of its first parameter."""
    return f"{KEY}:{name}"


def own_keys(state_dict: Mapping[Any, Any]) -> list[str]:
    return [
        key
        for key, value in state_dict.items()
        if str(key).split(":")[0] == KEY and isinstance(value, dict) and "local_steps" in value
    ]


def own_part(state_dict: Stored, names: list[str] | None = None) -> Stored | None:
    """That of the optimizer whose parameters have these names, or else of the only one."""
    parts = [state_dict[key] for key in own_keys(state_dict) if key != KEY]
    if names is not None:
        parts = [each for each in parts if not set(names).isdisjoint(each["names"])]
    if len(parts) > 1:
        raise ValueError(
            "adasum: this state is that of several optimizers; give set_state_dict the same ones"
        )
    return parts[0] if parts else state_dict.get(KEY)


def without_own(state_dict: Stored) -> Stored:
    keys = own_keys(state_dict)
    return {key: value for key, value in state_dict.items() if key not in keys}


def fitted(stored: Stored, own: Stored) -> Stored:
    """For the optimizer whose fields are `own`. It raises for all that shows without tensors."""
    check_version(stored, VERSION)
    count = stored.get("local_steps")
    if type(count) is not int or count < 0:
        raise ValueError(
            f"adasum: in this state, local_steps is {count!r}, but must be a whole number from 0 up"
        )
    if (count or stored.get("agreed")) and not own.get("per_rank", True):
        raise ValueError(
            "adasum: this state holds local steps that were never reduced, but this optimizer "
            "reduces gradients; call synchronize() before saving it"
        )
    if stored.get("outer") is not None:
        if own.get("outer") is None:
            raise ValueError(
                "adasum: this state holds an outer optimizer's; pass outer_optimizer, or set the "
                "state's field 'outer' to None to go on without it"
            )
        if stored.get("outer_class") != own["outer_class"]:
            raise ValueError(
                f"adasum: in this state the outer optimizer is {stored.get('outer_class')}, but "
                f"here it is {own['outer_class']}"
            )
        check_groups(stored["outer"], own["outer"], "outer optimizer")
    return _renumbered(stored, own) if "names" in stored and "names" in own else stored


def check_groups(stored: Stored, own: Stored, kind: str) -> None:
    theirs, ours = ([len(g["params"]) for g in each["param_groups"]] for each in (stored, own))
    if theirs != ours:
        raise ValueError(
            f"adasum: in this state the {kind} has parameter groups of sizes {theirs}, but here "
            f"of {ours}"
        )


def _renumbered(stored: Stored, own: Stored) -> Stored:
    """By name, the optimizers may list their parameters in another order."""
    here = {name: index for index, name in enumerate(own["names"])}
    new = {old: here[name] for old, name in enumerate(stored["names"]) if name in here}
    result = stored | {"stateless": [new[old] for old in stored["stateless"] if old in new]}
    if lost := [stored["names"][old] for old in stored["agreed"] if old not in new]:
        raise ValueError(f"adasum: this state has pending steps for {lost[0]!r}, which is not here")
    for field in "agreed", "local":
        result[field] = {new[old]: value for old, value in stored[field].items()}
    if stored["outer"] is not None:
        groups, there = [], {name: index for index, name in enumerate(stored["outer_names"])}
        pairs = zip(stored["outer"]["param_groups"], own["outer"]["param_groups"], strict=True)
        for theirs, ours in pairs:
            indices = [there.get(own["outer_names"][each], -1) for each in ours["params"]]
            if sorted(indices) != sorted(theirs["params"]):
                raise ValueError("adasum: in this state the outer optimizer has other parameters")
            groups.append(theirs | {"params": indices})
        result["outer"] = stored["outer"] | {"param_groups": groups}
    return result

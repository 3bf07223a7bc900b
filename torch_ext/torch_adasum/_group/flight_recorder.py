"""Adds our collectives to the dumps of torch's flight recorder, in a form that its analyser takes.

The analyser knows only the stock backends' names, and expects sizes that fit them.
"""

import functools
import json
import pickle
from collections.abc import Callable
from typing import Any

from torch_adasum import _compat
from torch_adasum._native import C

Record = dict[str, Any]

_DESCRIPTION = "adasum"
_STOCK_NAMES = {
    "all_reduce(ADASUM)": "all_reduce",
    "grouped_all_reduce": "all_reduce",
    "reduce_scatter(ADASUM)": "reduce_scatter",
    "barrier": "all_reduce_barrier",
    "monitored_barrier": "all_reduce_barrier",
    "the check after a refused call": "all_reduce_barrier",
}


@functools.cache
def install() -> None:
    _compat.c10d.wrap_flight_recorder(_as_pickle, _as_json)


def _as_pickle(
    plain: Callable[..., bytes],
    includeCollectives: bool | None = None,
    includeStackTraces: bool | None = None,
    onlyActive: bool | None = None,
) -> bytes:
    dump = pickle.loads(plain(includeCollectives, includeStackTraces, onlyActive))
    return pickle.dumps(_with_ours(dump, includeCollectives, onlyActive))


def _as_json(
    plain: Callable[..., bytes],
    includeCollectives: bool | None = None,
    onlyActive: bool | None = None,
) -> bytes:
    dump = json.loads(plain(includeCollectives, onlyActive))
    return json.dumps(_with_ours(dump, includeCollectives, onlyActive)).encode()


def _with_ours(dump: Record, with_entries: bool | None, only_active: bool | None) -> Record:
    dropped, calls = C.recorded_calls()
    groups = dict(call["group"] for call in calls)
    for name, ranks in groups.items():
        dump["pg_config"][name] = {"name": name, "desc": _DESCRIPTION, "ranks": str(ranks)}
    if calls and with_entries is not False:
        numbers = {name: number for number, name in enumerate(groups)}
        ours = [
            _entry(call, dropped + index, numbers[call["group"][0]])
            for index, call in enumerate(calls)
            if not (only_active and call["ended"])
        ]
        dump["entries"] = _merged(dump.get("entries", []), ours, cut=not only_active)
    return dump


def _merged(theirs: list[Record], ours: list[Record], cut: bool) -> list[Record]:
    """In order and numbered anew, from where neither recorder has dropped anything."""
    firsts = [entries[0] for entries in (theirs, ours) if entries]
    start = max((each["time_created_ns"] for each in firsts if each["record_id"]), default=0)
    entries = sorted(theirs + ours, key=lambda each: each["time_created_ns"])
    for number, entry in enumerate(entries, sum(each["record_id"] for each in firsts)):
        entry["record_id"] = number
    return [each for each in entries if each["time_created_ns"] >= start or not cut]


def _entry(call: Record, number: int, group_number: int) -> Record:
    group, ranks = call["group"]
    name, inputs, outputs = _stock_call(call, len(ranks))
    return {
        "record_id": number,
        "pg_id": group_number,
        "process_group": (group, _DESCRIPTION),
        "collective_seq_id": call["sequence"],
        "p2p_seq_id": 0,
        "op_id": call["sequence"],
        "is_p2p": False,
        "profiling_name": f"nccl:{name}",  # older analysers know no other prefix
        "adasum_call": call["call"],
        "input_sizes": [[inputs]],
        "output_sizes": [[outputs]],
        "input_dtypes": [call["dtype"]],
        "output_dtypes": [call["dtype"]],
        "state": "completed" if call["succeeded"] else "scheduled",
        "retired": call["ended"],
        "time_created_ns": call["started_ns"],
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": None,
        "timeout_ms": call["timeout_ms"],
        "frames": [],
    }


def _stock_call(call: Record, size: int) -> tuple[str, int, int]:
    """Its name, and the elements in and out."""
    name, inputs, outputs = str(call["call"]), call["inputs"], call["outputs"]
    name = _STOCK_NAMES.get(name, name)
    whole = max(inputs, outputs)
    match name:
        case "all_to_all":
            return name, inputs, outputs
        case "gather" | "scatter":  # only the root has the other side
            part = inputs if name == "gather" else outputs
            return name, part, part
        # NCCL has these names for uneven parts.
        case "all_gather":
            return ("_broadcast_oop" if whole % size else name), whole // size, whole
        case "reduce_scatter":
            return ("_reduce_oop" if whole % size else name), whole, whole // size
    return name, whole, whole

"""A group's settings, from fields and environment variables."""

import difflib
import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

Parser = Callable[[str, object], Any]


def _one_of(choices: Mapping[str, Any]) -> Parser:
    def parse(setting: str, value: object) -> Any:
        try:
            return choices[str(value).strip().lower()]
        except KeyError:
            raise ValueError(
                f"adasum: {setting} is {value!r}, but must be one of {', '.join(choices)}"
            ) from None

    return parse


def one_name(*names: str) -> Parser:
    return _one_of({name: name for name in names})


def whole_number(setting: str, value: object, least: int = 1) -> int:
    """Also from NumPy's integers, and from the text of a variable or a command line."""
    text = str(value).strip()
    if not text.isdecimal() or int(text) < least:
        raise ValueError(
            f"adasum: {setting} is {value!r}, but must be a whole number from {least} up"
        )
    return int(text)


def true_or_false(setting: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"adasum: {setting} is {value!r}, but must be True or False")
    return value


def positive_number(setting: str, value: object, or_zero: bool = False) -> float:
    """Likewise. A whole one is returned as an int."""
    try:
        number = float(value.item() if hasattr(value, "item") else str(value))
    except ValueError:
        number = math.nan
    if not (0 < number < math.inf or (or_zero and number == 0)):
        least = "from 0 up" if or_zero else "above 0"
        raise ValueError(f"adasum: {setting} is {value!r}, but must be a number {least}")
    return int(number) if number.is_integer() else number


_boolean = _one_of(
    {
        word: truth
        for pair in (("1", "0"), ("true", "false"), ("on", "off"), ("yes", "no"))
        for word, truth in zip(pair, (True, False), strict=True)
    }
)

# Each setting's parser and default.
_SETTINGS: dict[str, tuple[Parser, Any]] = {
    "algorithm": (one_name("tree", "ring", "hierarchical"), "tree"),
    "transport": (one_name("auto", "gloo", "nccl", "mpi"), "auto"),
    "shared_memory": (_boolean, True),
    "ranks_per_node": (whole_number, None),
    "blocking_wait": (_boolean, False),
    "watchdog": (_boolean, True),
}

# The build's, and Elastic's.
_OTHER_VARIABLES = ["ADASUM_CUDA", "ADASUM_BUILD_DIR", "ADASUM_JOB", "ADASUM_JOB_KEY"]


def _parse(name: str, spelled: str, value: object) -> Any:
    unset = value is None or not str(value).strip()
    return None if unset else _SETTINGS[name][0](spelled, value)


@dataclass(kw_only=True, slots=True)
class Options:
    """A group's settings, for `pg_options=`.

    A field that is left at None is read from the variable ADASUM_<FIELD>, and has its default if
    that is not set either. A subgroup that gets no options takes the default group's.

    Args:
        algorithm: "tree" (the default), "ring" or "hierarchical".
        transport: "auto" (the default: NCCL for CUDA tensors, Gloo for CPU tensors), "gloo",
            "nccl" or "mpi".
        shared_memory: lets ranks of one host bypass Gloo's sockets. On by default.
        ranks_per_node: puts global rank r on node r // ranks_per_node. By default, nodes are
            found by host name.
        blocking_wait: makes `Work.wait()` block the CPU for CUDA tensors too. Off by default.
        watchdog: warns of stalls, and fails CUDA calls that never end. On by default.

    Raises:
        ValueError: for a value that a field does not take. Making the group raises it too, if the
            ranks differ in one of the first four fields.

    Example:
        >>> dist.init_process_group("adasum", pg_options=adasum.Options(algorithm="ring"))
    """

    algorithm: str | None = None
    transport: str | None = None
    shared_memory: bool | None = None
    ranks_per_node: int | None = None
    blocking_wait: bool | None = None
    watchdog: bool | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            setattr(self, field.name, _parse(field.name, field.name, getattr(self, field.name)))


def _near(typed: str, names: Iterable[str]) -> list[str]:
    """Those that look like it, or else that it may be short for."""
    letters = re.compile(".*".join(map(re.escape, typed)))
    return difflib.get_close_matches(typed, names, cutoff=0.5) or [*filter(letters.match, names)]


def misspelt_variables() -> list[str]:
    """A complaint for each variable that seems meant for us, and is not ours."""
    known = [f"ADASUM_{name.upper()}" for name in _SETTINGS] + _OTHER_VARIABLES
    endings = {name.removeprefix("ADASUM_"): name for name in known}
    complaints = []
    for name in sorted(os.environ.keys() - known):
        first, _, rest = name.upper().replace("-", "_").removeprefix("TORCH_").partition("_")
        if first.startswith("ADASUM") or difflib.get_close_matches(first, ["ADASUM"], cutoff=0.82):
            near = _near(first[6:] + rest, endings)
            hint = f"did you mean {endings[near[0]]}?" if near else f"ours are {', '.join(known)}"
            complaints.append(f"the variable {name!r} is ignored; {hint}")
    return complaints


def resolve(options: Options) -> Options:
    """Fills in each unset field from its variable or its default."""
    for complaint in misspelt_variables():
        warnings.warn(f"adasum: {complaint}", stacklevel=1)
    values = {}
    for name, (_, default) in _SETTINGS.items():
        variable = f"ADASUM_{name.upper()}"
        value = getattr(options, name)
        if value is None:
            value = _parse(name, variable, os.environ.get(variable))
        values[name] = default if value is None else value
    return Options(**values)

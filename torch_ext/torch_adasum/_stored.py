"""What keeps users' stored state readable: its formats' versions, and the names in pickles."""

import sys
from types import ModuleType
from typing import Any


def check_version(stored: dict[str, Any], newest: int) -> None:
    known = range(1, newest + 1)
    if stored.get("version") not in known:
        raise ValueError(
            f"adasum: this state has format version {stored.get('version')!r}, but this release of "
            f"torch-adasum reads version {' and '.join(map(str, known))}"
        )


# A pickled DistributedOptimizer of version 1 holds objects of these classes. They unpickle as bare
# attributes, which _optimizer/pickling.py reads.
for _module, _name in {
    "torch_adasum._channel": "Channel",
    "torch_adasum._grouping": "Grouping",
    "torch_adasum._insight": "Insight",
    "torch_adasum._local_steps": "LocalSteps",
}.items():
    sys.modules[_module] = ModuleType(_module)
    setattr(sys.modules[_module], _name, type(_name, (), {"__module__": _module}))

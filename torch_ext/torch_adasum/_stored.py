"""What keeps users' stored state readable: its formats' versions, and the names in pickles."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)


def check_version(stored: dict[str, Any], newest: int) -> None:
    known = range(1, newest + 1)
    if stored.get("version") not in known:
        raise ValueError(
            f"adasum: this state has format version {stored.get('version')!r}, but this release of "
            f"torch-adasum reads version {' and '.join(map(str, known))}"
        )


def pickled_in(module: str) -> Callable[[Class], Class]:
    """For a class that was released in `module`, and has moved.

    Users' files hold that name, and so do the lists of classes that they allow torch.load.
    """

    def keep_name(moved: Class) -> Class:
        sys.modules[module] = sys.modules[moved.__module__]
        moved.__module__ = module
        return moved

    return keep_name

"""Loads the compiled module, once it is known to fit the installed torch."""

import json
from pathlib import Path
from typing import Any

import torch

REBUILD = "in its source folder, run: pip install --force-reinstall --no-deps --no-cache-dir ."


def _read_build() -> dict[str, Any]:
    try:
        build: dict[str, Any] = json.loads(Path(__file__).with_name("_build.json").read_bytes())
    except FileNotFoundError:
        raise ImportError(f"torch-adasum has not been built; {REBUILD}") from None
    # c10d has no stable ABI, and a mismatch could load and then misbehave.
    if build["torch"] != str(torch.__version__):
        raise ImportError(
            f"torch-adasum was built for torch {build['torch']}, but torch {torch.__version__} "
            f"is installed; {REBUILD}"
        )
    return build


BUILD = _read_build()

try:
    import torch_adasum._C as C
except ImportError as error:
    raise ImportError(f"torch-adasum's build does not load ({error}); {REBUILD}") from error

__all__ = ["BUILD", "C"]

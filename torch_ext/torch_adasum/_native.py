"""Loads the compiled module, once it is known to fit the installed torch."""

import functools
import json
from pathlib import Path
from typing import Any

import torch

from torch_adasum import _rebuild


def _read_build() -> dict[str, Any]:
    try:
        build: dict[str, Any] = json.loads(Path(__file__).with_name("_build.json").read_bytes())
    except FileNotFoundError:
        raise ImportError(f"torch-adasum has not been built; {_rebuild.advice()}") from None
    # c10d has no stable ABI, and a mismatch could load and then misbehave.
    if build["torch"] != str(torch.__version__):
        raise ImportError(
            f"torch-adasum was built for torch {build['torch']}, but torch {torch.__version__} "
            f"is installed; {_rebuild.advice()}"
        )
    return build


BUILD = _read_build()

try:
    import torch_adasum._C as C
except ImportError as error:
    raise ImportError(
        f"torch-adasum's build does not load ({error}); {_rebuild.advice()}"
    ) from error


@functools.cache
def why_no_cuda() -> str:
    """With the cure, if there is one. Empty for a build that has its CUDA code."""
    reason: str = BUILD["why_no_cuda"]
    return (
        f"{reason}. Mend that, and {_rebuild.advice()}" if reason and not BUILD["rocm"] else reason
    )


__all__ = ["BUILD", "C", "why_no_cuda"]

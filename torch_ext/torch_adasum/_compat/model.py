"""What torch's wrappers have made of a model and its parameters."""

from typing import Any

import torch

# The names under which wrappers keep a module.
WRAPPED_MODULES = {"_orig_mod", "_checkpoint_wrapped_module"}


def _sharding_of(parameter: torch.Tensor) -> Any:
    # DDP turns a DTensor into its local shard, and notes on that what it was.
    return getattr(parameter, "_spec", None) or getattr(parameter, "_st_info", None)


def whole_numel(parameter: torch.Tensor) -> int:
    return int((_sharding_of(parameter) or parameter).shape.numel())


def is_distributed(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor, whose module is slow to import."""
    return hasattr(tensor, "_local_tensor")


def local_values(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own shard, a sparse tensor's values, or the tensor itself."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor._values() if tensor.is_sparse else tensor


def ranks_holding(parameter: torch.Tensor) -> list[int]:
    """Empty for a plain tensor."""
    sharding = _sharding_of(parameter)
    return sharding.mesh.mesh.flatten().tolist() if sharding else []

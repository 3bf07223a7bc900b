"""Whether a `.grad` has been discarded. Only its values tell, since a loop has many ways to."""

from collections.abc import Sequence

import torch

from torch_adasum import _compat
from torch_adasum._native import C


def nonzero(gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    """1.0 for each that is not all zeros, else 0.0. It is on a GPU if any of them is."""
    local = [_compat.model.local_values(each) for each in gradients]
    device = next((each.device for each in local if not each.is_cpu), None)
    if device is None:
        return torch.tensor(C.are_nonzero(local), dtype=torch.float64, device="cpu")
    alike: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for each in local:
        alike.setdefault((each.device, each.dtype), []).append(each)
    sums = {kind: iter(_compat.foreach_norm(some, 1)) for kind, some in alike.items()}
    found = (next(sums[each.device, each.dtype]) for each in local)
    return torch.stack([each.to(device, non_blocking=True) for each in found]).ne(0).double()

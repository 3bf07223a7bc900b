"""What a `.grad` holds. Only its values tell, since a loop may discard it in many ways."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from torch_adasum import _compat
from torch_adasum._native import C

_SAMPLE = 256


def nonzero(gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    """1.0 for each that is not all zeros, else 0.0. It is on a GPU if any of them is."""
    local = [_compat.model.local_values(each) for each in gradients]
    device = next((each.device for each in local if not each.is_cpu), None)
    if device is None:
        glances = zip(local, C.starts_nonzero(local), strict=True)
        flags = [is_sure or _is_nonzero(each) for each, is_sure in glances]
        return torch.tensor(flags, dtype=torch.float64, device="cpu")
    alike: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for each in local:
        alike.setdefault((each.device, each.dtype), []).append(each)
    sums = {kind: iter(_compat.foreach_norm(some, 1)) for kind, some in alike.items()}
    found = (next(sums[each.device, each.dtype]) for each in local)
    return torch.stack([each.to(device, non_blocking=True) for each in found]).ne(0).double()


def _is_nonzero(tensor: torch.Tensor) -> bool:
    """A sample nearly always answers, which saves a pass over memory."""
    if tensor.numel() == 0:
        return False
    if sample(tensor).any():
        return True
    return any(map(bool, _reals(tensor).aminmax()))


def are_multiples(these: Sequence[torch.Tensor], those: Sequence[torch.Tensor]) -> list[bool]:
    """Whether each of these is its counterpart times a positive factor, as far as a sample says."""
    device = these[0].device
    rows = [sample(each).to(device, torch.float64) for each in (*these, *those)]
    samples = pad_sequence(rows, batch_first=True).cpu().unflatten(0, (2, -1))
    peaks = samples.abs().amax(2)
    ours, theirs = (samples / peaks[..., None]).nan_to_num()
    slack = peaks.new_tensor([8 * torch.finfo(each.dtype).eps for each in these])
    is_parallel = (ours - theirs).abs().amax(1) <= slack
    # A single number is a multiple of any other, so its factor must be 1 or another tensor's.
    is_sure, factors = ours.count_nonzero(1) > 1, (peaks[0] / peaks[1]).nan_to_num(1.0)
    known = torch.cat([factors[is_parallel & is_sure], factors.new_ones(1)])
    is_known = ((factors[:, None] / known - 1).abs() <= slack[:, None]).any(1)
    return [*map(bool, is_parallel & (is_sure | is_known))]


def _reals(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def sample(tensor: torch.Tensor) -> torch.Tensor:
    flat = _reals((tensor.coalesce().values() if tensor.is_sparse else tensor).detach()).flatten()
    return flat[:: sample_step(len(flat))]


def sample_step(elements: int) -> int:
    return elements // _SAMPLE | 1  # an odd step reaches every column

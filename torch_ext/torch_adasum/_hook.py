"""Adasum as a communication hook of DistributedDataParallel."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from torch_adasum import _compat, _stored
from torch_adasum._collectives import ADASUM
from torch_adasum._group.registry import is_adasum
from torch_adasum._hooked.ddp import caller_of_hook, check_same_ranks
from torch_adasum._hooked.failures import guard_state_dict
from torch_adasum._native import C
from torch_adasum._reduction import buckets
from torch_adasum._reduction.accumulation import Accumulation, Earlier
from torch_adasum._reduction.channel import Channel, Tensors
from torch_adasum._reduction.thawing import follow_thawing, refuse_thawed

_VERSION = 1

_accumulations: weakref.WeakKeyDictionary[Any, Accumulation] = weakref.WeakKeyDictionary()  # by DDP


class HookState:
    """The state for `adasum_hook`. It can be pickled, all but a group other than the default one.

    Args:
        process_group: a group of DDP's ranks whose backend is "adasum"; DDP's own if None.
        compression: torch.float16 or torch.bfloat16, to send 16 bits for each element.
        insight: makes `insight()` available.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        compression: torch.dtype | None = None,
        *,
        insight: bool = False,
    ) -> None:
        self._channel = Channel(process_group, ADASUM, compression, insight)
        self._follows_ddp = process_group is None
        self._lost_its_group = False

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        return self._channel.group

    @process_group.setter
    def process_group(self, group: dist.ProcessGroup | None) -> None:
        old = self._channel
        self._channel = Channel(group, ADASUM, old.compression, old.insight is not None)
        self._follows_ddp = group is None
        self._lost_its_group = False

    def insight(self) -> dict[torch.Tensor, float]:
        """For each parameter, where its latest result fell: 0 is the mean and 1 is the sum."""
        return self._channel.read_insight()

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": _VERSION,
            "default_group": (self._follows_ddp or self.process_group is None)
            and not self._lost_its_group,
            "compression": self._channel.compression,
            "insight": self._channel.insight is not None,
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        _stored.check_version(stored, _VERSION)
        self._channel = Channel(None, ADASUM, stored["compression"], stored["insight"])
        self._follows_ddp = True
        self._lost_its_group = not stored["default_group"]


def _channel_of(state: HookState | dist.ProcessGroup | None, ddp: Any) -> Channel:
    if state is None or isinstance(state, dist.ProcessGroup):
        state = HookState(state)
    if not isinstance(state, HookState):
        raise TypeError(
            "adasum: the hook's state must be a HookState, a process group or None, not "
            f"{type(state).__name__}"
        )
    if state._lost_its_group:
        raise RuntimeError(
            "adasum: this HookState had a process group of its own, which pickling cannot keep; "
            "set its process_group again"
        )
    if state._follows_ddp:
        own = ddp.process_group
        state._channel.group = own if own is not dist.group.WORLD and is_adasum(own) else None
    check_same_ranks(ddp, state._channel.group)
    return state._channel


def adasum_hook(
    state: HookState | dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Combines a bucket's gradients with Adasum, each parameter as its own layer.

    Use it as `ddp.register_comm_hook(None, adasum_hook)`, or with a HookState in place of None.

    Raises:
        ValueError: if the state's group has other ranks than DDP's.
        RuntimeError: if a parameter was thawed after DDP was made, and DDP cannot take it in.
    """
    if isinstance(bucket, tuple):
        return _reduce_gradient(state, *bucket)
    plain = C.plain_parameters(bucket)
    parameters = plain or bucket.parameters()
    ddp, channel, earlier = _prepare(state, bucket, parameters)
    if channel.compression is None and channel.insight is None and plain:
        future = channel.backend.reduce_bucket(bucket).get_future()
    else:
        future = buckets.reduce_bucket(bucket, channel.backend, channel.start)
    if parameters[0].is_cuda:
        guard_state_dict(ddp.module, channel.backend)
    return earlier.put_back_after(future)


@_compat.disable_compiler
def _reduce_gradient(
    state: HookState | dist.ProcessGroup | None, gradient: torch.Tensor, parameter: torch.Tensor
) -> torch.futures.Future[torch.Tensor]:
    """For optimize_ddp="python_reducer", which has no buckets."""
    ddp, channel, earlier = _prepare(state, (gradient, parameter), [parameter])
    future = buckets.reduce_gradient(gradient, parameter, channel.start)
    earlier.put_back(gradient)
    if parameter.is_cuda:
        guard_state_dict(ddp.module, channel.backend)
    return future


def _prepare(
    state: HookState | dist.ProcessGroup | None, bucket: Any, parameters: Tensors
) -> tuple[Any, Channel, Earlier]:
    ddp = caller_of_hook(parameters[0], state)
    channel = _channel_of(state, ddp)
    refuse_thawed(ddp)
    if ddp not in _accumulations:
        _accumulations[ddp] = Accumulation(ddp)
        follow_thawing(ddp, ddp)
    return ddp, channel, _accumulations[ddp].take_out(bucket, parameters, channel.backend)

"""One of torch's data-parallel wrappers, with the parameters that it reduces.

csrc/collectives/mesh.h defines data-parallel groups and shard groups.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from torch_adasum._attach.unreduced import Gradients
from torch_adasum._reduction.reducer import Reducer


@dataclass
class Wrapper(ABC):
    owner: object  # torch's object for it
    module: nn.Module  # whose forward pass uses it
    model: nn.Module  # the outermost data-parallel module around it
    parameters: list[torch.Tensor]  # as an optimizer holds them
    group: dist.ProcessGroup  # one of its own
    dp_group: frozenset[int]  # global ranks
    position: int  # among those
    shards: int

    def check(self) -> None:  # noqa: B027
        """Raises if `install` would not work."""

    @abstractmethod
    def ranks(self) -> set[int]:
        """Of all data-parallel groups. It may communicate."""

    def follow_thawing(self) -> None:  # noqa: B027
        """Sees that parameters which get a gradient only later are reduced too."""

    @abstractmethod
    def install(self, reducer: Reducer, layers: list[int], is_join_safe: bool) -> Gradients:
        """Takes its reductions over. `layers` has a number for each parameter."""

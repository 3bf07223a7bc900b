"""A part of a model that one of torch's data-parallel wrappers reduces.

csrc/collectives/mesh.h defines columns and shard groups.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from torch_adasum._attach.channel import MeshChannel
from torch_adasum._attach.ledger import Gradients
from torch_adasum._attach.stretch import Layer


@dataclass
class Part(ABC):
    owner: object  # torch's object for it
    module: nn.Module  # whose forward pass uses it
    model: nn.Module  # the outermost data-parallel module around it
    parameters: list[torch.Tensor]  # as an optimizer holds them
    group: dist.ProcessGroup  # one of the wrapper's
    column: frozenset[int]  # global ranks
    position: int
    shards: int

    @abstractmethod
    def check(self) -> None:
        """Raises if `install` would not work."""

    @abstractmethod
    def ranks(self) -> set[int]:
        """Of all columns. It may communicate."""

    def follow_thawing(self) -> None:  # noqa: B027
        """Sees that parameters which get a gradient only later are reduced too."""

    @abstractmethod
    def install(self, channel: MeshChannel, layers: list[Layer]) -> Gradients:
        """Takes the wrapper's reductions over. There is a layer for each parameter."""

"""How a DistributedOptimizer steps: ReduceGradients, ReduceChanges or TakeLocalSteps."""

from abc import ABC, abstractmethod
from typing import Any

from torch_adasum._any_optimizer import Closure
from torch_adasum._optimizer.pending import PendingSteps
from torch_adasum._optimizer.replicas import Replicas


class Strategy(ABC):
    """Each method returns whether a reduction has just made the replicas equal."""

    steps_alone: bool  # so that each rank's optimizer has a state of its own

    def __init__(self, replicas: Replicas) -> None:
        self.replicas = replicas
        self.pending = PendingSteps()

    @abstractmethod
    def step(self, owner: Any, closure: Closure | None) -> tuple[bool, Any]:
        """Also returns the loss. `owner` is the optimizer that Join and GradScaler know."""

    def synchronize(self) -> bool:
        return False

    @abstractmethod
    def shadow_step(self) -> bool:
        """Makes the calls of a step, on a rank that has run out of batches under Join."""

    @abstractmethod
    def end_join(self, is_last: list[int]) -> bool:
        """`is_last` says of each rank whether it has stepped to the end."""

"""DistributedOptimizer: data-parallel training without DistributedDataParallel."""

from torch_adasum._optimizer.optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer"]

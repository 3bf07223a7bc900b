"""The one path from gradients to the backend, for the hook, attach and DistributedOptimizer."""

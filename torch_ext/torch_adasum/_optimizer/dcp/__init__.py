"""Makes torch.distributed.checkpoint safe for DistributedOptimizer."""

"""Takes over the reductions of DDP and FSDP2."""

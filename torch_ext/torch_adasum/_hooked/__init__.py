"""What `adasum_hook` does for the DDP that calls it, besides reducing its buckets."""

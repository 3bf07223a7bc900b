"""One grouped SUM beside many calls, and beside stock Gloo's coalesced call. Use torchrun."""

import warnings
from functools import partial

import torch
import torch.distributed as dist

from torch_adasum import grouped_all_reduce
from torch_adasum.bench._timing import median_seconds


def report(name, calls, rounds):
    seconds = median_seconds(calls, rounds, warmup=5)
    (stock_name, stock), (_, ours) = seconds.items()
    if dist.get_rank() == 0:
        print(
            f"{name:<24}{stock_name:>16}{stock * 1e6:12.0f}{ours * 1e6:12.0f}"
            f"{(ours - stock) * 1e6:+12.0f}{ours / stock:8.3f}",
            flush=True,
        )


def main():
    warnings.simplefilter("ignore", FutureWarning)
    dist.init_process_group("gloo")
    groups = {name: dist.new_group(backend=name) for name in ("gloo", "adasum")}
    if dist.get_rank() == 0:
        print(f"{'# call':<24}{'beside':>16}{'its us':>12}{'our us':>12}{'more':>12}{'ratio':>8}")

    tensors = [torch.zeros(1024) for _ in range(200)]
    grouped = partial(grouped_all_reduce, tensors, group=groups["adasum"])

    def one_by_one():
        for tensor in tensors:
            dist.all_reduce(tensor, group=groups["adasum"])

    coalesced = partial(dist.all_reduce_coalesced, tensors, group=groups["gloo"])
    report("grouped 200 x 4K", {"200 calls": one_by_one, "grouped": grouped}, 10)
    report("grouped 200 x 4K", {"gloo coalesced": coalesced, "grouped": grouped}, 200)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

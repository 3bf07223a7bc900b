"""Adasum over each CPU transport, beside stock Gloo's SUM and Open MPI's, in one run.

mpirun -n 2 python -m benchmarks.collectives.adasum --json peers.json
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from mpi4py import MPI

from torch_adasum import ADASUM, Options, grouped_all_reduce
from torch_adasum.bench import _arguments, _check, _layers
from torch_adasum.bench._timing import median_seconds

OURS = {
    "default": Options(),
    "sockets": Options(shared_memory=False),
    "over_mpi": Options(transport="mpi"),
}


def measure(groups, size, dtype, layers, rounds):
    own = _check.inputs_of(dist.get_rank(), size // dtype.itemsize, dtype)
    bucket = own.clone()
    tensors = list(bucket.split(_layers.cut(len(own), layers)))
    calls = {name: partial(grouped_all_reduce, tensors, ADASUM, groups[name]) for name in OURS}
    calls["gloo_sum"] = partial(dist.all_reduce, bucket)
    if dtype == torch.float32:  # MPI has no bfloat16
        calls["mpi_sum"] = partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, bucket.numpy())
    repeats = max(1, min(32, (2 << 20) // size))
    # Ranks leave Gloo's barrier further apart than a small call takes.
    seconds = median_seconds(
        calls, rounds, 2, repeats, partial(bucket.copy_, own), MPI.COMM_WORLD.Barrier
    )
    return {"size": size, "type": str(dtype)[6:], "layers": layers, **seconds}


def describe(row):
    ratios = [
        ("default", "gloo_sum"),
        ("default", "mpi_sum"),
        ("sockets", "gloo_sum"),
        ("over_mpi", "mpi_sum"),
    ]
    times = [
        f"{row[name] * 1e6:10.0f}" if name in row else " " * 10
        for name in [*OURS, "gloo_sum", "mpi_sum"]
    ]
    shares = [f"{row[a] / row[b]:9.2f}" if b in row else " " * 9 for a, b in ratios]
    return f"{row['size']:10d}{row['type']:>10}{row['layers']:>10}{''.join(times + shares)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sizes",
        type=_arguments.size_in_bytes,
        nargs="+",
        default=[4 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 25 << 20, 64 << 20],
    )
    parser.add_argument(
        "--types", nargs="+", choices=_arguments.DTYPES, default=["float32", "bfloat16"]
    )
    parser.add_argument("--layers", nargs="+", default=["1", "resnet50"])
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method="mpi://")
    groups = {name: dist.new_group(backend="adasum", pg_options=OURS[name]) for name in OURS}
    say = partial(print, flush=True) if dist.get_rank() == 0 else lambda text: None
    say(
        "#     size      type    layers   default   sockets  over_mpi  gloo_sum   mpi_sum"
        " def/gloo  def/mpi  soc/gloo  mpi/mpi"
    )
    rows = []
    for name in arguments.types:
        for layers in arguments.layers:
            for size in arguments.sizes:
                rows.append(
                    measure(groups, size, _arguments.DTYPES[name], layers, arguments.rounds)
                )
                say(describe(rows[-1]))
    if arguments.json and dist.get_rank() == 0:
        arguments.json.write_text(json.dumps(rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""`python -m torch_adasum.bench`: Adasum beside the stock backend's SUM, in the same run."""

import argparse
import json
import os
import sys
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from torch_adasum import ADASUM, Options, _compat, grouped_all_reduce
from torch_adasum._group import mpi, registry
from torch_adasum._native import C
from torch_adasum.bench import _arguments, _check, _layers
from torch_adasum.bench._timing import median_seconds

HEADER = (
    "#       size       count      type     algorithm    time(us)  algbw(GB/s)  busbw(GB/s)"
    "  #wrong   /stock  scratch"
)
ROW = (
    "{size:12d}{count:12d}{type:>10}{algorithm:>14}{time_us:12.1f}{algbw:13.3f}{busbw:13.3f}"
    "{wrong:8d}{over_stock:9.2f}{scratch:9.2f}"
)


def measure(
    arguments: argparse.Namespace, size: int, groups: dict[str, Any], device: torch.device
) -> list[dict[str, Any]]:
    ranks, count = dist.get_world_size(), size // arguments.dtype.itemsize
    lengths = _layers.cut(count, arguments.layers)
    own = _check.inputs_of(dist.get_rank(), count, arguments.dtype).to(device)
    bucket = own.clone()
    layers: list[torch.Tensor] = [
        each.clone() if arguments.separate else each for each in bucket.split(lengths)
    ]

    def restore() -> None:
        bucket.copy_(own)
        if arguments.separate:
            _compat.foreach_copy_(layers, own.split(lengths))

    def call(name: str) -> None:
        if name == "sum":
            dist.all_reduce(bucket, group=groups[name])  # always its best case, one flat tensor
        elif len(layers) == 1:
            dist.all_reduce(layers[0], ADASUM, groups[name])
        else:
            grouped_all_reduce(layers, ADASUM, groups[name])

    calls = {name: partial(call, name) for name in groups}
    repeats = max(1, min(10, (1 << 20) // size))
    seconds = median_seconds(calls, arguments.iters, arguments.warmup_iters, repeats, restore)

    inputs = [
        _check.inputs_of(rank, count, arguments.dtype).split(lengths) for rank in range(ranks)
    ]
    rows = []
    for name, group in groups.items():
        restore()
        calls[name]()
        backend = None if name == "sum" else registry.backend_of(group)
        nodes = registry.spec_of(backend).nodes if backend else []
        wrong = torch.tensor(0)
        for result, *each in zip(
            layers if backend else bucket.split(lengths), *inputs, strict=True
        ):
            wrong += _check.count_wrong(result, _check.expected(name, each, nodes), ranks)
        dist.all_reduce(wrong)
        scratch = torch.tensor(backend.scratch_bytes() if backend else 0)
        dist.all_reduce(scratch, dist.ReduceOp.MAX)
        bandwidth = bucket.nbytes / seconds[name] / 1e9
        rows.append(
            {
                "size": bucket.nbytes,
                "count": count,
                "type": str(arguments.dtype).removeprefix("torch."),
                "layers": len(lengths),
                "algorithm": name if backend else f"{dist.get_backend(group)}-sum",
                "time_us": seconds[name] * 1e6,
                "algbw": bandwidth,
                "busbw": bandwidth * 2 * (ranks - 1) / ranks,
                "wrong": int(wrong),
                "over_stock": seconds[name] / seconds["sum"],
                "scratch": int(scratch) / bucket.nbytes,
            }
        )
    return rows


def main() -> None:
    arguments = _arguments.parse()
    try:
        options = [Options(algorithm=a, transport=arguments.transport) for a in arguments.algorithm]
    except ValueError as error:
        sys.exit(str(error))
    by_torchrun = "RANK" in os.environ
    if not by_torchrun and not mpi.is_launched():
        sys.exit("Start it with mpirun, or as: torchrun --nproc-per-node 2 -m torch_adasum.bench")
    dist.init_process_group("gloo", init_method="env://" if by_torchrun else "mpi://")
    device = torch.device("cpu")
    if arguments.device == "cuda":
        if not torch.cuda.is_available():
            sys.exit("--device cuda: torch finds no GPU")
        local_rank = int(os.environ.get("LOCAL_RANK", dist.get_rank()))
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)

    groups = {"sum": dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")}
    for each in options:
        group: Any = dist.new_group(backend="adasum", pg_options=each)
        groups[str(registry.spec_of(registry.backend_of(group)).options.algorithm)] = group

    leader = dist.get_rank() == 0
    if leader:
        print(
            f"# {dist.get_world_size()} ranks, {device.type}, {C.instruction_set()}, "
            f"torch {torch.__version__}, layers: {arguments.layers}, medians of {arguments.iters}"
        )
        print(HEADER, flush=True)
    rows = []
    for size in arguments.sizes:
        for row in measure(arguments, size, groups, device):
            rows.append(row)
            if leader:
                print(ROW.format(**row), flush=True)
    if leader and arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1))
    dist.destroy_process_group()
    if any(row["wrong"] for row in rows):
        sys.exit("Some results were wrong.")


if __name__ == "__main__":
    main()

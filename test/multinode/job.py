"""Checks each algorithm across run.sh's nodes, and weighs what each node's interface sends."""

import os
import sys
from pathlib import Path

import torch.distributed as dist

from torch_adasum import ADASUM, Options, grouped_all_reduce

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
import reference

NODES = [3, 2, 1]


def bytes_sent():
    dist.barrier()
    (line,) = [
        each for each in Path("/proc/self/net/dev").read_text().splitlines() if "eth0" in each
    ]
    dist.barrier()
    return int(line.split(":")[1].split()[8])


def main():
    dist.init_process_group("adasum")
    rank, size = dist.get_rank(), dist.get_world_size()
    inputs = [
        reference.gradients(size, length, seed=length) for length in (7, 1_000_000, 3_000_001)
    ]
    for algorithm, expected in [
        ("tree", reference.tree),
        ("ring", reference.ring),
        ("hierarchical", lambda each: reference.hierarchical(each, NODES)),
    ]:
        group = dist.new_group(pg_options=Options(algorithm=algorithm))
        tensors = [each[rank].clone() for each in inputs]
        before = bytes_sent()
        grouped_all_reduce(tensors, ADASUM, group)
        payloads = (bytes_sent() - before) / sum(tensor.nbytes for tensor in tensors)

        for tensor, each in zip(tensors, inputs, strict=True):
            reference.assert_adasum(tensor, each, expected(each))
        reference.assert_same_on_all_ranks(*tensors)
        by_node = list(dict(reference.everyones((os.environ["GROUP_RANK"], payloads))).values())
        if rank == 0:
            sent = ", ".join(f"{each:.2f}" for each in by_node)
            print(f"{algorithm}: correct; nodes of {NODES} ranks sent {sent} payloads", flush=True)
        if algorithm == "hierarchical":
            assert max(by_node) <= 1.05 * 2 * (len(NODES) - 1) / len(NODES)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Checks our calls across run.sh's nodes, and weighs what each node's interface sends."""

import os
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from torch_adasum import ADASUM, Options, grouped_all_reduce
from torch_adasum.bench import _standard

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
from support import reference

NODES = [3, 2, 1]


def bytes_sent():
    dist.barrier()
    (line,) = [
        each for each in Path("/proc/self/net/dev").read_text().splitlines() if "eth0" in each
    ]
    dist.barrier()
    return int(line.split(":")[1].split()[8])


def weigh(call, payload_bytes):
    """The payloads that each node sends during `call`."""
    before = bytes_sent()
    call()
    payloads = (bytes_sent() - before) / payload_bytes
    return list(dict(reference.everyones((os.environ["GROUP_RANK"], payloads))).values())


def report(name, by_node):
    if dist.get_rank() == 0:
        sent = ", ".join(f"{each:.2f}" for each in by_node)
        print(f"{name}: correct; nodes of {NODES} ranks sent {sent} payloads", flush=True)


def check_standard_calls(size):
    others = len(NODES) - 1
    for name, least in {
        "all_reduce": [2 * others / len(NODES)] * len(NODES),
        "all_gather": [others * ranks / size for ranks in NODES],
        "reduce_scatter": [1 - ranks / size for ranks in NODES],
    }.items():
        case = _standard.case(name, 6_000_000, torch.empty)
        by_node = weigh(partial(case.call, None), 4 * case.count)
        assert case.count_wrong(None) == 0
        report(name, by_node)
        assert all(sent <= 1.05 * bound for sent, bound in zip(by_node, least, strict=True))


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
        call = partial(grouped_all_reduce, tensors, ADASUM, group)
        by_node = weigh(call, sum(tensor.nbytes for tensor in tensors))

        for tensor, each in zip(tensors, inputs, strict=True):
            reference.assert_adasum(tensor, each, expected(each))
        reference.assert_same_on_all_ranks(*tensors)
        report(algorithm, by_node)
        if algorithm == "hierarchical":
            assert max(by_node) <= 1.05 * 2 * (len(NODES) - 1) / len(NODES)
    check_standard_calls(size)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

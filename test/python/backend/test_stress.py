"""A seeded mix of calls, all checked. `make soak` runs the tests marked `soak` too."""

import ctypes
import gc
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support import reference
from support.reference import FLOATING, assert_adasum, gradients
from torch_adasum import ADASUM, Options, grouped_all_reduce

GROUPS = [
    ([0, 1, 2], "tree", reference.tree),
    ([0, 1, 2], "ring", reference.ring),
    ([0, 1, 2], "hierarchical", lambda inputs: reference.hierarchical(inputs, 2)),
    ([0, 2], "tree", reference.tree),
    ([1, 2], "tree", reference.tree),
]


def start_call(shared, group, adasum, async_op):
    """Returns the call's Work, and a function that checks its result."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    kind = shared.choice(["adasum", "adasum", "max", "sum", "broadcast", "gather", "barrier"])
    layers = [
        gradients(
            size,
            int(2 ** shared.uniform(0, 17 if shared.random() < 0.1 else 9)) - 1,
            shared.choice(FLOATING),
            shared.getrandbits(30),
        )
        for _ in range(shared.randint(1, 3) if kind in ("adasum", "max") else 1)
    ]
    tensors = [each[rank].clone() for each in layers]
    if shared.random() < 0.2:
        tensors[0] = torch.stack([tensors[0]] * 2, -1)[:, 0]
    common = {"group": group, "async_op": async_op}
    if kind in ("adasum", "max"):
        work = grouped_all_reduce(
            tensors, ADASUM if kind == "adasum" else dist.ReduceOp.MAX, **common
        )
        expected = adasum if kind == "adasum" else lambda each: torch.stack(each).amax(0)
    elif kind == "sum":
        work, expected = (
            dist.all_reduce(tensors[0], **common),
            lambda each: sum(reference.widen(each)),
        )
    elif kind == "broadcast":
        work, expected = dist.broadcast(tensors[0], group_src=1, **common), lambda each: each[1]
    elif kind == "gather":
        own, tensors = tensors[0], [tensors[0].new_empty(size, len(tensors[0]))]
        work, expected = dist.all_gather_into_tensor(tensors[0], own, **common), torch.stack
    else:
        work, expected = dist.barrier(**common), lambda each: each[rank]

    def check():
        for tensor, each in zip(tensors, layers, strict=True):
            assert_adasum(tensor, each, expected(each).double(), slack=3)

    return work, check


def drive(group, adasum, seed, calls):
    shared, own = random.Random(seed), random.Random(f"{seed} {dist.get_rank()}")
    pending = []
    for left in reversed(range(calls)):
        if own.random() < 0.02:
            time.sleep(own.random() / 200)
        pending.append(start_call(shared, group, adasum, async_op=own.random() < 0.7))
        while pending and (left == 0 or own.random() < 0.45):
            work, check = pending.pop(own.randrange(len(pending)))
            assert work is None or work.wait()
            check()


class HeapFacts(ctypes.Structure):
    _fields_ = [("values", ctypes.c_size_t * 10)]  # glibc's mallinfo2


def mebibytes():
    """Resident, and allocated. The first also holds what the allocator has kept for reuse."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = HeapFacts
    *_, mapped, _, _, in_arenas, _, _ = mallinfo().values
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return round(pages * os.sysconf("SC_PAGESIZE") / 2**20), round((mapped + in_arenas) / 2**20, 1)


def mix(rank, calls, rounds):
    """A thread for each group. Returns this rank's memory after each round."""
    groups = [
        dist.new_group(members, pg_options=Options(algorithm=algorithm, ranks_per_node=2))
        for members, algorithm, _ in GROUPS
    ]
    memory = []
    with ThreadPoolExecutor(len(GROUPS)) as threads:
        for turn in range(rounds):
            running = [
                threads.submit(
                    drive, groups[i], adasum, f"{turn} {i}", calls // rounds // len(GROUPS)
                )
                for i, (members, _, adasum) in enumerate(GROUPS)
                if rank in members
            ]
            for each in running:
                each.result()
            memory.append(mebibytes())
    return memory


def test_a_short_mix(workers):
    assert len(workers.run(3, mix, {"rank": None, "calls": 1000, "rounds": 1})) == 3


@pytest.mark.soak
@pytest.mark.transports("shared")
def test_100_000_calls_in_flat_memory(workers):
    memory = workers.run(3, mix, {"rank": None, "calls": 100_000, "rounds": 10}, limit=3000)
    print(f"MiB resident and allocated after each tenth, by rank: {memory}")
    for each in memory.values():
        resident, allocated = zip(*each, strict=True)
        assert max(resident[5:]) <= 1.05 * max(resident[:5])
        assert allocated[-1] <= allocated[4] + 2  # scratch still grows with the largest call


@pytest.mark.soak
@pytest.mark.ranks(2, timeout=600, limit=900)
def test_more_than_2_to_the_31_elements(rank):
    # Each rank's slice, and so each message, is longer than 2 GiB too.
    tensor = torch.zeros(2**31 + 128, dtype=torch.bfloat16)
    tensor[0], tensor[-1] = 1, rank
    dist.all_reduce(tensor, op=ADASUM)
    assert (tensor[0].item(), tensor[-1].item()) == (1.25, 0.75)
    assert sum(int(part.count_nonzero()) for part in tensor.split(1 << 26)) == 2

    if os.environ.get("ADASUM_TRANSPORT") == "mpi":
        tensor[-1] = 5 + rank
        dist.broadcast(tensor, 1)
        assert tensor[-1].item() == 6

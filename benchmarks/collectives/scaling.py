"""How a call's cost grows with the payload, and what an idle group costs. Use torchrun."""

import time
from collections import Counter
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from torch_adasum import ADASUM, grouped_all_reduce
from torch_adasum._group.registry import backend_of
from torch_adasum.bench import _standard
from torch_adasum.bench._timing import median_seconds

IDLE_SECONDS = 5


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def adasum_of(*shape):
    return partial(grouped_all_reduce, torch.randn(shape).unbind(), ADASUM)


def standard(name, mebibytes):
    return partial(_standard.case(name, mebibytes << 18, torch.empty).call, None)


def compare(calls):
    (small, few), (large, many) = median_seconds(calls, rounds=7, warmup=1).items()
    say(f"{small}: {few * 1e3:.1f} ms, {large}: {many * 1e3:.1f} ms, {many / few:.1f} times")


def nanoseconds_by_thread():
    used = Counter()
    for thread in Path("/proc/self/task").iterdir():
        name = (thread / "comm").read_text().strip()
        used[name] += int((thread / "schedstat").read_text().split()[0])
    return used


def main():
    dist.init_process_group("adasum")
    compare({"64 MiB": adasum_of(1, 16 << 20), "640 MiB": adasum_of(1, 160 << 20)})
    compare({"1,000 layers": adasum_of(1_000, 1024), "10,000 layers": adasum_of(10_000, 1024)})
    for name in _standard.COLLECTIVES[:-1]:
        compare({f"{name} of {size} MiB": standard(name, size) for size in (64, 640)})
    say(f"scratch: {backend_of(None).scratch_bytes() / 2**20:.1f} MiB")

    dist.all_reduce(torch.ones(1), ADASUM, async_op=True).wait()  # starts the progress thread
    before = nanoseconds_by_thread()
    time.sleep(IDLE_SECONDS)
    for name, used in (nanoseconds_by_thread() - before).items():
        say(f"idle: {name} uses {used / IDLE_SECONDS / 1e9:.3%} of a core")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Shared memory over our own sockets, where ranks lack cores.

OMP_NUM_THREADS=1 tools/on-loopback python -m benchmarks.collectives.crowded
"""

import argparse
import os
import subprocess
import sys
from functools import partial

import torch
import torch.distributed as dist

from torch_adasum import Options
from torch_adasum.bench import _adasum, _standard
from torch_adasum.bench._timing import median_seconds

SIZES = [4 << 10, 256 << 10, 4 << 20]
# Ranks, cores, and busy processes beside them.
SETTINGS = {"one-core": (2, 1, 0), "busy": (2, 2, 2), "half-busy": (2, 2, 1), "8-ranks": (8, 2, 0)}


def measure():
    dist.init_process_group("adasum")
    groups = {"shared": None, "sockets": dist.new_group(pg_options=Options(shared_memory=False))}
    say = partial(print, flush=True) if dist.get_rank() == 0 else lambda text: None
    for name in ["adasum", *_standard.COLLECTIVES]:
        line = f"{name:<16}"
        for size in SIZES[: 1 if name == "barrier" else None]:
            make = _adasum.case if name == "adasum" else partial(_standard.case, name)
            call = make(size // 4, torch.empty).call
            calls = {key: partial(call, group or dist.group.WORLD) for key, group in groups.items()}
            # A sample lasts several time slices, or its median would hide the ones that are lost.
            repeats = max(4, min(100, (16 << 20) // size)) * 2 // dist.get_world_size()
            seconds = median_seconds(calls, rounds=5, warmup=1, repeats=repeats)
            line += f"{seconds['shared'] * 1e6:10.0f}{seconds['shared'] / seconds['sockets']:6.2f}"
        say(line)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS)
    available = sorted(os.sched_getaffinity(0))
    for setting in parser.parse_args().settings:
        ranks, cores, busy = SETTINGS[setting]
        print(f"# {setting}: µs, and over sockets, at {SIZES} bytes", flush=True)
        os.sched_setaffinity(0, available[:cores])
        others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy)]
        try:
            launcher = ["torchrun", "--standalone", "--local-addr=127.0.0.1"]
            subprocess.run([*launcher, f"--nproc-per-node={ranks}", __file__], check=True)
        finally:
            for process in others:
                process.kill()
                process.wait()


if __name__ == "__main__":
    measure() if "RANK" in os.environ else main()

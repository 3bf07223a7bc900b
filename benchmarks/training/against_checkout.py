"""Compares attach's samples per second in this checkout with those in another, built one.

python -m benchmarks.training.against_checkout OTHER

Each has a job of two ranks. The jobs take turns, one step each, so that whatever else the machine
does slows them alike.
"""

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

RANKS, WARM_UP = 2, 3


def serve(rank: int, store: str, method: str) -> None:
    import torch.distributed as dist

    from benchmarks.training.speed import make_step, seconds_for

    dist.init_process_group("adasum", f"file://{store}", rank=rank, world_size=RANKS)
    step = make_step(method, batch=32)
    for _ in sys.stdin:
        print(seconds_for(step), flush=True)
    dist.destroy_process_group()


def start(checkout: Path, method: str, stack: contextlib.ExitStack) -> list[subprocess.Popen]:
    store = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store")
    paths = os.pathsep.join(map(str, [checkout / "torch_ext", Path(__file__).parents[2]]))
    settings = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    settings["env"] = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    code = f"import sys, {__spec__.name} as a; a.serve(int(sys.argv[1]), *sys.argv[2:])"
    commands = ([sys.executable, "-c", code, str(rank), store, method] for rank in range(RANKS))
    return [stack.enter_context(subprocess.Popen(each, **settings)) for each in commands]


def take_step(job: list[subprocess.Popen]) -> float:
    for rank in job:
        rank.stdin.write("\n")
    return max(float(rank.stdout.readline()) for rank in job)


def main() -> None:
    from benchmarks.training.speed import ATTACH, ATTACH_FSDP

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, help="a checkout whose extension is built in place")
    parser.add_argument("--steps", type=int, default=40, help="timed steps of each job")
    parser.add_argument("--jobs", type=int, default=3, help="pairs of jobs for each method")
    arguments = parser.parse_args()

    checkouts = Path(__file__).parents[2].resolve(), arguments.other.resolve()
    for method in (ATTACH, ATTACH_FSDP):
        ratios = []
        for _ in range(arguments.jobs):  # where a job's memory lands moves its speed too
            with contextlib.ExitStack() as stack:
                jobs = [start(each, method, stack) for each in checkouts]
                turns = []
                for turn in range(WARM_UP + arguments.steps):
                    seconds = {i: take_step(jobs[i]) for i in random.Random(turn).sample((0, 1), 2)}
                    turns.append(seconds[1] / seconds[0])
                for rank in (*jobs[0], *jobs[1]):
                    rank.stdin.close()
            ratios.append(statistics.median(turns[WARM_UP:]))
        spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
        print(f"{method}: {statistics.median(ratios):.3f}× the other's samples a second ({spread})")


if __name__ == "__main__":
    main()

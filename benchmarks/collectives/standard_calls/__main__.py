"""Each standard call on 2 ranks, beside Open MPI, MPICH and DeepSpeed's allreduce: `make peers`.

Two MPIs cannot share a process, so each library has a job of its own. They take turns, and sleep
between them.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from multiprocessing.connection import Listener
from pathlib import Path

from torch_adasum.bench import _arguments
from torch_adasum.bench._standard import COLLECTIVES

PEERS = ["openmpi", "mpich", "deepspeed"]
SIZES = [4 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20]


def start(stack, command, environment):
    """Returns a connection to each of its two ranks."""
    listener = stack.enter_context(Listener(family="AF_UNIX", backlog=2))
    job = subprocess.Popen([*command, listener.address], env=os.environ | environment)
    stack.callback(job.wait)
    return lambda: [stack.enter_context(listener.accept()) for _ in range(2)]


def start_all(stack, arguments):
    here = Path(__file__).parent
    mpi, mpich = [sys.executable, here / "mpi_ranks.py"], arguments.mpich.resolve()
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    single = {"OMP_NUM_THREADS": "1", "TMPDIR": stack.enter_context(tempfile.TemporaryDirectory())}
    starting = {
        "torch": start(stack, [*torchrun, here / "torch_ranks.py", arguments.deepspeed], single),
        "openmpi": start(stack, ["mpirun", "--allow-run-as-root", "-n", "2", *mpi], single),
        "mpich": start(
            stack,
            [mpich / "bin/mpiexec", "-n", "2", "-bind-to", "core", *mpi],
            single | {"MPI4PY_LIBMPI": str(mpich / "lib/libmpi.so")},
        ),
    }
    return {name: connect() for name, connect in starting.items()}


def measure(jobs, contenders, collective, size, dtype, rounds):
    """Median seconds for a call. A sample is several calls back to back, on the slower rank."""
    repeats = max(2, min(100, (8 << 20) // size))
    samples = {name: [] for name in contenders}
    for turn in range(rounds):
        first = turn % len(contenders)
        for name in contenders[first:] + contenders[:first]:
            ranks = jobs.get(name, jobs["torch"])
            for rank in ranks:
                rank.send((name, collective, size, dtype, repeats))
            samples[name].append(max(rank.recv() for rank in ranks))
    return {name: statistics.median(each) for name, each in samples.items()}


def describe(row):
    fastest = min(row[name] for name in PEERS if name in row)
    limit = fastest + row.get("fake", 0)
    names = ["ours", *PEERS, "fake"]
    times = "".join(f"{row[name] * 1e6:10.1f}" if name in row else " " * 10 for name in names)
    shared = "".join(f"{row[n] / fastest:8.2f}" for n in ("shared", "shared_adasum") if n in row)
    return (
        f"{row['collective']:<15}{row['type']:>9}{row['size']:10d}{times}"
        f"{row['ours'] / limit:8.2f}{shared}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--mpich", type=Path, required=True, help="the prefix that it is installed in")
    add("--deepspeed", required=True, help="the folder of its Python package")
    add("--collectives", nargs="+", choices=COLLECTIVES, default=COLLECTIVES)
    add("--sizes", type=_arguments.size_in_bytes, nargs="+", default=SIZES)
    add("--types", nargs="+", choices=["float32", "bfloat16"], default=["float32", "bfloat16"])
    add("--rounds", type=int, default=15)
    add("--json", type=Path)
    arguments = parser.parse_args()

    rows = []
    with contextlib.ExitStack() as stack:
        jobs = start_all(stack, arguments)
        print("# Times in µs. The limit is the fastest peer, plus a fake call below 1 MiB.")
        print("# Shared tensors, with the call itself and with Adasum, are over the fastest peer.")
        print(
            f"#{'type':>23}{'size':>10}{'ours':>10}{''.join(f'{each:>10}' for each in PEERS)}"
            f"{'fake':>10}  /limit  shared  adasum"
        )
        for collective in arguments.collectives:
            # Other calls only move bytes.
            for dtype in arguments.types[: None if "reduce" in collective else 1]:
                for size in [4096] if collective == "barrier" else arguments.sizes:
                    contenders = [
                        "ours",
                        "openmpi",
                        "mpich",
                        "fake" if size < 1 << 20 else "shared",
                    ]
                    if collective == "all_reduce":
                        contenders += ["deepspeed", *["shared_adasum"] * (size >= 1 << 20)]
                    seconds = measure(jobs, contenders, collective, size, dtype, arguments.rounds)
                    rows.append({"collective": collective, "type": dtype, "size": size, **seconds})
                    print(describe(rows[-1]), flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()

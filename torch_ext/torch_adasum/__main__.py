"""Prints what this build of torch-adasum has."""

import argparse
import contextlib
import sys
from datetime import timedelta

from torch_adasum._cli import check


def seconds(text: str) -> timedelta:
    with contextlib.suppress(ValueError):
        if 1 <= (number := float(text.strip().lower().removesuffix("s"))) <= 86400:
            return timedelta(seconds=number)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 1 to 86400")


parser = argparse.ArgumentParser("python -m torch_adasum", description=__doc__)
parser.add_argument(
    "--check",
    action="store_true",
    help="also connects the ranks, and checks and times an Adasum. Run it as you run your job, "
    "under torchrun, srun or mpirun. Alone, it starts ranks on this host.",
)
parser.add_argument("--timeout", type=seconds, default="60", help="seconds to wait for a rank")
arguments = parser.parse_args()
if arguments.check:
    sys.exit(check.check(arguments.timeout))
print("\n".join(check.describe_build()))

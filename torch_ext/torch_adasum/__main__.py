"""Prints what this build of torch-adasum has."""

import argparse
import sys
from datetime import timedelta

from torch_adasum import _diagnosis


def seconds(text: str) -> timedelta:
    if not 0 < (number := float(text.strip().lower().removesuffix("s"))) < 1e9:
        raise ValueError
    return timedelta(seconds=number)


parser = argparse.ArgumentParser("python -m torch_adasum", description=__doc__)
parser.add_argument(
    "--check",
    action="store_true",
    help="also connects the ranks, and checks and times an Adasum. Run it as you run your job, "
    "under torchrun, srun or mpirun. Alone, it starts ranks on this host.",
)
parser.add_argument("--timeout", type=seconds, default="60", help="seconds to wait for a rank")
# Other arguments have always been ignored, so they only bring a warning.
arguments, others = parser.parse_known_args()
if others:
    print(f"Ignoring {others}; see --help.", file=sys.stderr)
if arguments.check:
    sys.exit(_diagnosis.check(arguments.timeout))
print("\n".join(_diagnosis.describe_build()))

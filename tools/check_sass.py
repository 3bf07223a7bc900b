"""Reads the kernels' machine code: 128-bit accesses, no local memory, and how much float64.

`make check-sass` compiles the files that this takes. It fails if a kernel breaks a rule.
"""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

PASSES = ("gramOfTiles", "combineTiles", "copyTiles")
FLOAT64 = re.compile(r"^(DFMA|DADD|DMUL|DSETP|F2F\S*F64)")


def kernels_in(path: str) -> dict[str, tuple[int, Counter[str]]]:
    """Each kernel's registers, and its instructions by name."""
    listing = subprocess.check_output(["cuobjdump", "-res-usage", "-sass", path], text=True)
    listing = subprocess.check_output(["c++filt", "-p"], input=listing, text=True)
    listing = listing.replace("adasum::", "")
    registers = dict(re.findall(r"Function ([^\n:]+):\s+REG:(\d+)", listing))
    kernels = {}
    for code in listing.split("Function : ")[1:]:
        name = code.partition("\n")[0]
        instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([A-Z][\w.]+)", code)
        kernels[name] = int(registers[name]), Counter(instructions)
    return kernels


def faults_of(name: str, instructions: Counter[str]) -> list[str]:
    def count(pattern: str) -> int:
        return sum(number for each, number in instructions.items() if re.match(pattern, each))

    faults = ["uses local memory"] if count(r"LDL|STL") else []
    if name.startswith(PASSES):
        inputs = int(found[1]) if (found := re.search(r", (\d)", name)) else 1
        if count(r"LDG\S*\.128") < inputs:
            faults.append("lacks a 128-bit load for each input")
        if not name.startswith("gram") and not count(r"STG\S*\.128"):
            faults.append("lacks a 128-bit store")
    return faults


def main() -> None:
    failed = False
    for path in sys.argv[1:]:
        kernels = kernels_in(path)
        print(f"{Path(path).stem}: {len(kernels)} kernels")
        for name, (registers, instructions) in sorted(kernels.items()):
            faults = faults_of(name, instructions)
            wide = sum(number for each, number in instructions.items() if FLOAT64.match(each))
            print(f"  {name:42}{registers:4} registers {wide:5} float64  {'; '.join(faults)}")
            failed |= bool(faults)
        failed |= not kernels
    sys.exit(failed)


if __name__ == "__main__":
    main()

"""Runs clang-tidy on every C++ file of a configured build, and so on the headers too.

CUDA code is covered through the tests, which compile it for the host.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def check(file: str) -> bool:
    command = ["clang-tidy", "--quiet", "--config-file=.clang-tidy", "-p", sys.argv[1], file]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


commands = json.loads(Path(sys.argv[1], "compile_commands.json").read_bytes())
files = sorted({entry["file"] for entry in commands if not entry["file"].endswith(".cu")})
with ThreadPoolExecutor(os.cpu_count()) as threads:
    results = list(threads.map(check, files))
print(f"clang-tidy: {sum(results)} of {len(results)} units are clean")
sys.exit(not all(results))

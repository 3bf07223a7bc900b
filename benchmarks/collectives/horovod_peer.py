"""Horovod's Adasum on the sizes and layers of adasum.py, timed the same way, in float32.

It needs an environment of its own; docs/reference/performance.md has the commands.
"""

import json
import runpy
import statistics
import sys
import time
from pathlib import Path

import horovod.torch as hvd
import torch

# By path, since this environment's torch is too old for the package.
cut = runpy.run_path(str(Path(__file__).parents[2] / "torch_ext/torch_adasum/bench/_layers.py"))[
    "cut"
]


def median_seconds(size, layers):
    own = torch.randn(size // 4)
    bucket = own.clone()
    tensors = [each for each in bucket.split(cut(len(own), layers)) if len(each)]
    repeats = max(1, min(32, (2 << 20) // size))
    samples = []
    for _ in range(43):
        bucket.copy_(own)
        hvd.barrier()
        begin = time.perf_counter()
        for _ in range(repeats):
            hvd.grouped_allreduce_(tensors, op=hvd.Adasum, name=f"{size}/{layers}")
        samples.append((time.perf_counter() - begin) / repeats)
    return statistics.median(samples[2:])


hvd.init()
torch.set_num_threads(1)
path = Path(sys.argv[1])
rows = json.loads(path.read_bytes())
for row in rows:
    if row["type"] == "float32":
        row["horovod"] = median_seconds(row["size"], row["layers"])
        if hvd.rank() == 0:
            print(
                f"{row['size']:10d}{row['layers']:>10}{row['horovod'] * 1e6:10.0f} us"
                f"{row['horovod'] / row['default']:8.1f} times ours"
            )
hvd.barrier()
if hvd.rank() == 0:
    path.write_text(json.dumps(rows))

"""Draws what adasum.py and horovod_peer.py measured: plot.py peers.json peers.png"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

LINES = {
    "horovod": ("Horovod 0.28.1 Adasum", "tab:red", "--"),
    "gloo_sum": ("stock Gloo SUM", "tab:gray", "--"),
    "mpi_sum": ("Open MPI SUM", "black", "--"),
    "sockets": ("Adasum, shared_memory=False", "tab:cyan", "-"),
    "over_mpi": ("Adasum over MPI", "tab:green", "-"),
    "default": ("Adasum, default settings", "tab:blue", "-"),
}

rows = [row for row in json.loads(Path(sys.argv[1]).read_bytes()) if row["type"] == "float32"]
figure, panels = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for panel, (layers, title) in zip(
    panels, [("1", "one tensor"), ("resnet50", "ResNet-50's 161 layers")], strict=True
):
    for key, (label, colour, style) in LINES.items():
        points = [
            (row["size"] / 2**20, row[key] * 1e3)
            for row in rows
            if row["layers"] == layers and key in row
        ]
        if points:
            panel.loglog(*zip(*points, strict=True), style, marker=".", color=colour, label=label)
    panel.set(title=f"2 ranks, float32, {title}", xlabel="MiB")
    panel.grid(alpha=0.3)
panels[0].set_ylabel("milliseconds")
panels[0].legend(fontsize=8)
figure.savefig(sys.argv[2], dpi=90)

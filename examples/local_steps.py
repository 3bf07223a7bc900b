"""Training over a slow link: 16 steps between reductions, with a checkpoint that resumes exactly.

torchrun --standalone --nproc-per-node 2 examples/local_steps.py

Add `--checkpoint FOLDER` to save after each reduction, and to resume from the latest save there.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import torch_adasum as adasum

parser = argparse.ArgumentParser()
parser.add_argument("--checkpoint", type=Path)
parser.add_argument("--steps", type=int, default=320)
arguments = parser.parse_args()
dist.init_process_group("adasum")
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
optimizer = adasum.DistributedOptimizer(
    torch.optim.AdamW(model.parameters(), lr=0.003),  # what works on one rank
    sync_every=16,
    normalize=True,
    outer_optimizer=torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.5, nesterov=True),
    buffers=model,
)
state = {"model": model, "optimizer": optimizer, "steps": 0}
if arguments.checkpoint:
    if finished := sorted(arguments.checkpoint.glob("*/.metadata")):  # which is written last
        dcp.load(state, checkpoint_id=finished[-1].parent)
    optimizer.register_reduction_hook(
        lambda _: dcp.save(state, checkpoint_id=arguments.checkpoint / f"{state['steps']:09}")
    )


def loss_on(x: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))


held_out = torch.randn(1000, 8)
for step in range(state["steps"], arguments.steps):
    torch.manual_seed(1 + step * dist.get_world_size() + dist.get_rank())
    optimizer.zero_grad()
    loss_on(torch.randn(128, 8)).backward()
    state["steps"] = step + 1
    optimizer.step()
optimizer.synchronize()

if dist.get_rank() == 0:
    model.eval()
    print(f"loss {loss_on(held_out).item():.6f}")
dist.destroy_process_group()

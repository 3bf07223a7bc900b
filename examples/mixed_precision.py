"""DistributedOptimizer around Adam, with float16 autocast, loss scaling and clipping.

torchrun --standalone --nproc-per-node 2 examples/mixed_precision.py

Add `--device cuda` to give each rank a GPU.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

import torch_adasum as adasum

parser = argparse.ArgumentParser()
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
device = parser.parse_args().device
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("adasum")
torch.manual_seed(dist.get_rank())

model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)).to(device)
adam = torch.optim.Adam(model.parameters(), lr=0.01)
optimizer = adasum.DistributedOptimizer(adam, compression=torch.float16)
scaler = torch.amp.GradScaler(device)

for x in torch.randn(100, 32, 8, device=device):
    optimizer.zero_grad()
    with torch.autocast(device, torch.float16):
        loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()

if dist.get_rank() == 0:
    print(f"loss {loss.item():.3f}")
dist.destroy_process_group()

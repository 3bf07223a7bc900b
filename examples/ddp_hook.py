"""DistributedDataParallel with Adasum in place of the mean, and what it did for each layer.

torchrun --standalone --nproc-per-node 2 examples/ddp_hook.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_adasum as adasum

dist.init_process_group("adasum")
torch.manual_seed(dist.get_rank())

model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
ddp = DistributedDataParallel(model)
state = adasum.HookState(insight=True)
ddp.register_comm_hook(state, adasum.adasum_hook)
optimizer = torch.optim.SGD(ddp.parameters(), lr=0.01, momentum=0.9)

for x in torch.randn(100, 32, 8):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(ddp(x), x.sum(1, keepdim=True))
    loss.backward()
    optimizer.step()

if dist.get_rank() == 0:
    print(f"loss {loss.item():.3f}")
    insight = state.insight()
    for name, parameter in model.named_parameters():
        print(f"{name:<9} {insight[parameter]:5.2f}  (0 is the mean, 1 the sum)")
dist.destroy_process_group()

"""Hugging Face Accelerate with the Adasum hook.

torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py
"""

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

import torch_adasum as adasum

# Accelerate uses the process group that it finds.
dist.init_process_group("adasum")
accelerator = Accelerator(cpu=True)
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
ddp, optimizer, batches = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9),
    DataLoader(torch.randn(6400, 8), batch_size=32),
)
state = adasum.HookState(insight=True)
ddp.register_comm_hook(state, adasum.adasum_hook)

for x in batches:
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(ddp(x), x.sum(1, keepdim=True))
    accelerator.backward(loss)
    optimizer.step()

accelerator.print(f"loss {loss.item():.3f}")
accelerator.print(f"insight {state.insight()[model[0].weight]:.2f}")
accelerator.end_training()

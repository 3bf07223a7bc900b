"""What install.sh runs on an installed package. Its argument is the init_method."""

import sys

import torch
import torch.distributed as dist

dist.init_process_group("adasum", *sys.argv[1:])  # which must find the backend with no import

import torch_adasum  # noqa: E402

assert "site-packages" in torch_adasum.__file__
assert dist.get_world_size() == 2
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0)
torch_adasum.attach(model, optimizer)
expected = model.module.weight.detach() - 3 * 0.1 * 2**0.5  # two orthogonal gradients stretch by √2
for _ in range(3):
    optimizer.zero_grad()
    model(torch.eye(2)[dist.get_rank()]).backward()
    optimizer.step()
torch.testing.assert_close(model.module.weight.detach(), expected)
dist.destroy_process_group()

"""PyTorch Lightning with the Adasum hook.

torchrun --standalone --nproc-per-node 2 examples/with_lightning.py
"""

import os

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

import torch_adasum as adasum


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
        self.hook_state = adasum.HookState(insight=True)

    def on_fit_start(self) -> None:
        # DDPStrategy's own ddp_comm_hook is ignored, without a warning, unless the device is a GPU.
        self.trainer.strategy.model.register_comm_hook(self.hook_state, adasum.adasum_hook)

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        loss = nn.functional.mse_loss(self.network(x), x.sum(1, keepdim=True))
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


torch.manual_seed(0)
model = Regression()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    strategy=DDPStrategy(process_group_backend="adasum"),
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(model, DataLoader(torch.randn(6400, 8), batch_size=32))

if trainer.is_global_zero:
    print(f"loss {trainer.callback_metrics['loss']:.3f}")
    print(f"insight {model.hook_state.insight()[model.network[0].weight]:.2f}")

"""Takes AdamW settings that work on one rank to many: as they are, with attach, and retuned.

torchrun --standalone --nproc-per-node 8 examples/adamw.py

It needs scikit-learn, for its data.
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_adasum as adasum

EPOCHS, BATCH, HELD_OUT = 2, 4, 357
LEARNING_RATE = 0.02  # the best on one rank, of six from 0.005 to 0.08
FACTORS = (1, 1.5, 2, 3, 4, 8)  # that the mean may try


def train(images: torch.Tensor, labels: torch.Tensor, rate: float, attach: bool) -> float:
    """Returns the loss on the held-out images."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    ddp = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(ddp.parameters(), rate)
    if attach:
        adasum.attach(ddp, optimizer)

    test, rest = torch.randperm(len(images)).split([HELD_OUT, len(images) - HELD_OUT])
    samples = torch.cat([rest[torch.randperm(len(rest))] for _ in range(EPOCHS)])
    ranks = dist.get_world_size()
    batches = samples[: len(samples) // ranks * ranks][dist.get_rank() :: ranks].split(BATCH)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(ddp(images[batch]), labels[batch]).backward()
        optimizer.step()
        decay.step()
    return nn.functional.cross_entropy(model(images[test]), labels[test]).item()


def main() -> None:
    dist.init_process_group("adasum")
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)
    attached = train(images, labels, LEARNING_RATE, attach=True)
    means = {n: train(images, labels, n * LEARNING_RATE, attach=False) for n in FACTORS}
    best = min(means, key=means.__getitem__)
    if dist.get_rank() == 0:
        print(f"AdamW on {dist.get_world_size()} ranks      test loss")
        print(f"attach, untuned       {attached:.3f}")
        print(f"mean, untuned         {means[1]:.3f}")
        print(
            f"mean, tuned rate      {means[best]:.3f}  ({best}×, the best of {len(means)} runs)\n"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Trains one small network twice, at a single worker's learning rate: averaged, then with Adasum.

torchrun --standalone --nproc-per-node 8 examples/digits.py

It needs scikit-learn, for its data.
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_adasum as adasum

EPOCHS, BATCH, LEARNING_RATE, HELD_OUT = 6, 8, 0.01, 357


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(name: str, images: torch.Tensor, labels: torch.Tensor) -> float:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    ddp = DistributedDataParallel(model)
    if name == "Adasum":
        ddp.register_comm_hook(None, adasum.adasum_hook)
    optimizer = torch.optim.SGD(ddp.parameters(), LEARNING_RATE, momentum=0.9)

    test, rest = torch.randperm(len(images)).split([HELD_OUT, len(images) - HELD_OUT])
    ranks = dist.get_world_size()
    for epoch in range(1, EPOCHS + 1):
        shuffled = rest[torch.randperm(len(rest))][: len(rest) // ranks * ranks]
        for batch in shuffled[dist.get_rank() :: ranks].split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(ddp(images[batch]), labels[batch]).backward()
            optimizer.step()
        accuracy = (model(images[test]).argmax(1) == labels[test]).float().mean().item()
        say(f"{name:<9}  epoch {epoch}/{EPOCHS}  accuracy {accuracy:6.1%}")
    return accuracy


def main() -> None:
    dist.init_process_group("adasum")
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)
    averaging, adaptive = (train(name, images, labels) for name in ("averaging", "Adasum"))
    say(f"\n{dist.get_world_size()} ranks: averaging {averaging:.1%}, Adasum {adaptive:.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

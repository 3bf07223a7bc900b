"""What the guard costs healthy runs whose gradients have heavy tails, for several bounds.

python -m benchmarks.convergence.same_loss.guard
"""

import math
import statistics

import torch
from sklearn.datasets import load_digits
from torch import nn

from benchmarks.convergence.same_loss import simulation
from benchmarks.convergence.same_loss.tasks import Recipe
from benchmarks.convergence.same_loss.training import Run, perform

RANKS, STEPS, HELD_OUT, SEEDS = 8, 720, 357, 6


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


class Experts(nn.Module):
    """Each sample goes to two of eight."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(64, 8)
        self.experts = nn.ModuleList(nn.Linear(64, 32) for _ in range(8))
        self.head = nn.Linear(32, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gates = self.router(x).softmax(-1)
        gates = gates * (gates >= gates.topk(2).values[..., 1:])
        return self.head(
            sum(gates[..., [i]] * each(x).relu() for i, each in enumerate(self.experts))
        )


def main() -> None:
    torch.set_num_threads(1)
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    test, train = ((images[each], labels[each]) for each in (order[:HELD_OUT], order[HELD_OUT:]))
    for model in (mlp, Experts):
        task = Recipe(model.__name__, model, train, test, test, batch=4, batches=STEPS, rate=0.02)
        for bound in (math.inf, 32, 8):
            simulation.OUTLIER = bound
            losses = [perform(task, Run("attach", RANKS, STEPS, seed=s)).test for s in range(SEEDS)]
            figures = statistics.mean(losses), statistics.stdev(losses)
            print("{}, bound {}: {:.3f}, deviation {:.3f}".format(task.title, bound, *figures))


if __name__ == "__main__":
    main()

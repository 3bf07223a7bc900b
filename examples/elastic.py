"""Trains on however many processes are alive. Start a few, kill any of them, and start more.

torchft_lighthouse --bind 127.0.0.1:29510 --min_replicas 1 --heartbeat_timeout_ms 1000 &
python examples/elastic.py --lighthouse 127.0.0.1:29510

To run it again at the same lighthouse, give the new job a name: ADASUM_JOB=second.
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_adasum as adasum


class RanksByStep(list[int]):
    """Whatever has these two methods can be handed on to a new rank."""

    def state_dict(self) -> list[int]:
        return list(self)

    def load_state_dict(self, ranks: list[int]) -> None:
        self[:] = ranks


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))


def loss_of(model: nn.Module, step: int, rank: int) -> torch.Tensor:
    inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(1000 * step + rank))
    return nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lighthouse")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--pause", type=float, default=0.1, help="seconds in each step")
    parser.add_argument("--save", help="a file for the weights")
    arguments = parser.parse_args()

    # Each process starts as a world of its own.
    dist.init_process_group(
        "adasum", store=dist.HashStore(), rank=0, world_size=1, enable_reconfigure=True
    )
    model = DistributedDataParallel(make_model())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    adasum.attach(model, optimizer)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, arguments.steps)
    ranks = RanksByStep()
    state = {"schedule": schedule, "ranks": ranks}
    try:
        elastic = adasum.Elastic(model, optimizer, state=state, lighthouse=arguments.lighthouse)
    except adasum.JobFinished as finished:  # a supervisor would take an error for a crash
        print(finished)
        return

    while elastic.step < arguments.steps:
        with elastic:
            optimizer.zero_grad()
            loss = loss_of(model, elastic.step, dist.get_rank())
            loss.backward()
            optimizer.step()
            schedule.step()
            ranks.append(dist.get_world_size())
            print(f"step {elastic.step}: {ranks[-1]} ranks, loss {loss.item():.3f}")
            time.sleep(arguments.pause)

    if arguments.save:
        torch.save({"weights": model.module.state_dict(), "ranks": list(ranks)}, arguments.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

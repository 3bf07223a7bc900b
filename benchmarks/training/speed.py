"""Compares the samples per second of attach, the hook and the optimizer with stock Gloo's.

OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 -m benchmarks.training.speed

They take turns, one step each, so that whatever else the machine does slows them alike.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torch_adasum as adasum

WIDTH, DEPTH, WARM_UP = 1024, 24, 3
STOCK, HOOK, OPTIMIZER = "stock DDP on Gloo", "DDP with the hook", "DistributedOptimizer"
ATTACH, STOCK_FSDP, ATTACH_FSDP = "DDP with attach", "stock FSDP2 on Gloo", "FSDP2 with attach"
# Each method, and the one that it is measured against.
BASELINES = {
    **dict.fromkeys([STOCK, ATTACH, HOOK, OPTIMIZER], STOCK),
    **dict.fromkeys([STOCK_FSDP, ATTACH_FSDP], STOCK_FSDP),
}


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU())
            for _ in range(DEPTH)
        )
    )


def make_step(name: str, batch: int) -> Callable[[], None]:
    model = make_model()
    group = dist.new_group(backend="gloo") if name in BASELINES.values() else dist.group.WORLD
    if BASELINES[name] == STOCK_FSDP:
        for module in [*model, model]:
            fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))
    elif name != OPTIMIZER:
        model = DistributedDataParallel(model, process_group=group)
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    if name in (ATTACH, ATTACH_FSDP):
        adasum.attach(model, optimizer)
    elif name == HOOK:
        model.register_comm_hook(None, adasum.adasum_hook)
    elif name == OPTIMIZER:
        optimizer = adasum.DistributedOptimizer(optimizer)
    torch.manual_seed(dist.get_rank())
    inputs, targets = torch.randn(2, batch, WIDTH)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    return step


def seconds_for(step: Callable[[], None]) -> float:
    dist.barrier()
    begin = time.perf_counter()
    step()
    dist.barrier()
    return time.perf_counter() - begin


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=32, help="samples for each rank")
    parser.add_argument("--steps", type=int, default=21, help="timed steps of each method")
    arguments = parser.parse_args()

    dist.init_process_group("adasum")
    names = list(BASELINES)
    steps = {name: make_step(name, arguments.batch) for name in names}
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(WARM_UP + arguments.steps):
        # Shuffled, since a step's time depends on what the one before left in the heap and cache.
        for name in random.Random(turn).sample(names, len(names)):
            seconds[name].append(seconds_for(steps[name]))

    if dist.get_rank() == 0:
        ranks, millions = dist.get_world_size(), DEPTH * WIDTH * (WIDTH + 3) / 1e6
        print(f"{ranks} ranks, {millions:.1f} M parameters, {arguments.batch} samples a rank")
        median = {name: statistics.median(each[WARM_UP:]) for name, each in seconds.items()}
        for name in names:
            rate, ratio = (
                ranks * arguments.batch / median[name],
                median[BASELINES[name]] / median[name],
            )
            print(f"{name:<21} {rate:7.1f} samples/s  {ratio:.2f}×")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

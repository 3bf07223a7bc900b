"""The checkpoints in released/, and the training that wrote them and goes on from them.

With a release installed, this stores its checkpoints and the weights that it reaches from them:

    cd test/python/optimizer/released
    torchrun --nproc-per-node 2 ../released_checkpoints.py COMMIT

A distributed checkpoint records the path that it was given, so give a relative one.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import torch_adasum as adasum

BEFORE, AFTER = range(4), range(4, 9)
SYNC_EVERY = {"reduced": 1, "pending": 3}
# From format 2 on: `sync_every`, and whether there is an outer optimizer.
LOCAL_RUNS = {
    "local-reduced": (2, False),
    "local-pending": (3, False),
    "outer-reduced": (2, True),
    "outer-pending": (3, True),
}


def waves(*shape, phase):
    """Needs no random generator, whose numbers may change with torch."""
    return (torch.arange(torch.Size(shape).numel()).double().square() + phase).sin().view(shape)


def new_parameters():
    return [nn.Parameter(waves(3, 4, phase=0)), nn.Parameter(waves(3, phase=1))]


def new_optimizer(parameters, **arguments):
    return adasum.DistributedOptimizer(torch.optim.AdamW(parameters, 0.01), **arguments)


def train(forward, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        forward(waves(5, 4, phase=10 * step + dist.get_rank())).tanh().square().mean().backward()
        optimizer.step()


def train_parameters(parameters, optimizer, steps):
    train(lambda x: nn.functional.linear(x, *parameters), optimizer, steps)
    return [each.detach().clone() for each in parameters]


def train_under_ddp(state, hook):
    model = nn.Linear(4, 3)
    model.weight, model.bias = new_parameters()
    ddp = nn.parallel.DistributedDataParallel(model)
    ddp.register_comm_hook(state, hook)
    train(ddp, torch.optim.SGD(model.parameters(), 0.1), AFTER)
    return [each.detach() for each in model.parameters()]


def distributed_checkpoints():
    """By name, a model and its optimizer. Only states that are equal on all ranks were sound."""
    for name, make, op, sync_every in [
        ("gradients", torch.optim.AdamW, dist.ReduceOp.AVG, 1),
        ("stateless", torch.optim.SGD, adasum.ADASUM, 2),
    ]:
        model = nn.ParameterList(new_parameters())
        plain = make(model.parameters(), 0.01)
        yield name, model, adasum.DistributedOptimizer(plain, op, sync_every=sync_every)


def local_run(name):
    sync_every, has_outer = LOCAL_RUNS[name]
    model = nn.ParameterList(new_parameters())
    outer = torch.optim.SGD(model, 0.7, momentum=0.5, nesterov=True) if has_outer else None
    return model, new_optimizer(model, sync_every=sync_every, normalize=True, outer_optimizer=outer)


def by_name(model, optimizer):
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


def path_of(folder, name):
    return Path(folder, f"{name}-{dist.get_rank()}.pt")


def write(folder):
    final = {}
    for name, sync_every in SYNC_EVERY.items():
        parameters = new_parameters()
        optimizer = new_optimizer(parameters, sync_every=sync_every)
        weights = train_parameters(parameters, optimizer, BEFORE)
        torch.save((weights, optimizer.state_dict()), path_of(folder, name))
        final[name] = train_parameters(parameters, optimizer, AFTER)

    parameters = new_parameters()
    optimizer = new_optimizer(
        parameters, groups=[parameters[:1]], compression=torch.float16, sync_every=3, insight=True
    )
    train_parameters(parameters, optimizer, BEFORE)
    torch.save((parameters, optimizer), path_of(folder, "whole"))
    final["whole"] = train_parameters(parameters, optimizer, AFTER)

    for name, model, optimizer in distributed_checkpoints():
        train_parameters(model, optimizer, BEFORE)
        dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=Path(folder, name))
        final[name] = train_parameters(model, optimizer, AFTER)

    for name in LOCAL_RUNS:
        model, optimizer = local_run(name)
        train_parameters(model, optimizer, BEFORE)
        torch.save((model.state_dict(), optimizer.state_dict()), path_of(folder, name))
        dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=Path(folder, name))
        dcp.save(by_name(model, optimizer), checkpoint_id=Path(folder, f"{name}-by-name"))
        final[name] = train_parameters(model, optimizer, AFTER)

    state = adasum.HookState(compression=torch.bfloat16, insight=True)
    torch.save(state, path_of(folder, "hook_state"))
    names = adasum.adasum_hook, adasum.grouped_all_reduce, adasum.ADASUM
    torch.save((*names, adasum.Options(algorithm="ring")), path_of(folder, "names"))
    final["hook_state"] = train_under_ddp(state, adasum.adasum_hook)
    torch.save(final, path_of(folder, "final"))


if __name__ == "__main__":
    dist.init_process_group("adasum")
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    write(sys.argv[1])
    dist.destroy_process_group()

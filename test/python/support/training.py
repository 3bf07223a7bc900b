"""A small model, and all ranks' training of it simulated in one process from the definitions."""

import copy

import torch
import torch._dynamo  # optimizers load it, which takes seconds; forked workers inherit it
import torch.distributed as dist
from torch import nn

from support import reference
from torch_adasum import ADASUM, DistributedOptimizer

# By name, because pytest would compare and pickle the ops themselves.
OPS = {"adasum": ADASUM, "avg": dist.ReduceOp.AVG, "sum": dist.ReduceOp.SUM}
RULES = {"adasum": reference.tree, "avg": lambda each: sum(each) / len(each), "sum": sum}


class Network(nn.Module):
    def __init__(self, seed=0, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(seed)
        self.convolution = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.body = nn.Linear(12, 5)
        self.extra = nn.Linear(5, 5)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.to(dtype)

    def forward(self, rank, step, use_extra=True):
        """The loss on that rank's batch for that step."""
        generator = torch.Generator().manual_seed(100 * step + rank)
        x = torch.randn(4, 2, 3, 3, generator=generator).to(self.gain)
        x = self.body(self.convolution(x).flatten(1)).tanh()
        return ((self.extra(x) if use_extra else x) * self.gain - 1).square().mean()


def adam(parameters):
    return torch.optim.AdamW(parameters, 0.01, weight_decay=0.1)


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05, momentum=0.9)


def nesterov(parameters):
    return torch.optim.SGD(parameters, 0.7, momentum=0.5, nesterov=True)


def on_the_first_only(parameters):
    return nesterov(list(parameters)[:1])


class Simulation:
    """Plain optimizers on one copy of `model` for each rank."""

    def __init__(self, model, make, op="adasum", sync_every=1, rule=None, outer=None):
        self.model = copy.deepcopy(model)
        self.replicas = [copy.deepcopy(model) for _ in range(dist.get_world_size())]
        self.optimizers = [make(each.parameters()) for each in self.replicas]
        self.rule = rule or RULES[op]
        self.outer = outer and outer(self.model.parameters())
        self.on_gradients = op != "adasum" and sync_every == 1 and not outer
        self.sync_every, self.steps, self.contributors = sync_every, 0, set()

    def step(self, backward, active=None):
        """`backward(model, rank)` makes the gradients of each active rank."""
        active = range(len(self.replicas)) if active is None else active
        for rank in active:
            self.replicas[rank].zero_grad()
            backward(self.replicas[rank], rank)
        if self.on_gradients:
            self.step_on_gradients(active)
            return
        for rank in active:
            self.optimizers[rank].step()
        self.contributors.update(active)
        self.steps += 1
        if self.steps == self.sync_every:
            self.synchronize()

    def step_on_gradients(self, active):
        for copies in zip(*(each.parameters() for each in self.replicas), strict=True):
            given = [copies[rank].grad for rank in active]
            dense = [torch.zeros_like(copies[0]) if g is None else g for g in given]
            for each in copies:
                each.grad = self.rule(dense) if any(g is not None for g in given) else None
        for optimizer in self.optimizers:
            optimizer.step()
        self.model.load_state_dict(self.replicas[0].state_dict())

    @torch.no_grad()
    def synchronize(self):
        for name, agreed in self.model.named_parameters() if self.contributors else []:
            copies = [each.get_parameter(name) for each in self.replicas]
            changes = [each - agreed for each in copies]
            if self.rule is RULES["avg"]:
                changes = [changes[rank] for rank in self.contributors]
            change = self.rule(changes).to(agreed)
            if self.outer and any(agreed is each for each in self.outer.param_groups[0]["params"]):
                agreed.grad = -change
            else:
                agreed += change
        if self.outer and self.contributors:
            self.outer.step()
        for each in self.replicas if self.contributors else []:
            for own, agreed in zip(each.parameters(), self.model.parameters(), strict=True):
                own.copy_(agreed)
        self.steps, self.contributors = 0, set()

    def check(self, model, tolerance=1e-10):
        assert_close(model, self.model, tolerance)
        reference.assert_same_on_all_ranks(*model.parameters())


def prepare(op="adasum", make=adam, model=None, sync_every=1, outer=None, **arguments):
    """A model, its DistributedOptimizer, and a simulation that starts from the same place."""
    model = Network() if model is None else model
    if outer:
        arguments["outer_optimizer"] = outer(model.parameters())
    optimizer = DistributedOptimizer(
        make(model.parameters()), OPS[op], sync_every=sync_every, **arguments
    )
    rule = (lambda each: reference.normalized(each)[0]) if arguments.get("normalize") else None
    return model, optimizer, Simulation(model, make, op, sync_every, rule, outer)


def on_batch(step):
    return lambda model, rank: model(rank, step).backward()


def take_step(model, optimizer, backward):
    optimizer.zero_grad()
    backward(model, dist.get_rank())
    optimizer.step()


def train(model, optimizer, steps, simulation=None):
    for step in steps:
        take_step(model, optimizer, on_batch(step))
        if simulation:
            simulation.step(on_batch(step))


def assert_close(model, expected, tolerance=1e-10):
    torch.testing.assert_close(
        list(model.parameters()), list(expected.parameters()), rtol=0, atol=tolerance
    )


def collectives_so_far():
    return dist.group.WORLD._get_backend(torch.device("cpu"))._get_sequence_number_for_group()

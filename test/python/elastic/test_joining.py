"""Which processes Elastic admits, and that a newcomer's DDP then acts as the members' does."""

import pytest
import torch
import torch.distributed as dist
import torchft  # noqa: F401  (forked workers then have it for free)
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from backend.test_reconfigure import needs_reconfigure
from support.attached import Model, adamw, attached_ddp
from support.elastic import (
    forked_lighthouse,
    own_lighthouse,  # noqa: F401
    start_alone,
)
from support.reference import assert_same_on_all_ranks
from torch_adasum import DistributedOptimizer, Elastic, HookState, adasum_hook, attach

pytestmark = [needs_reconfigure, pytest.mark.transports("shared")]

OF_DDP = ["hook", "compression", "frozen layer", "strides", "unused", "skipped", "buckets"]
DIFFERENCES = {
    "shape": "the parameters' names, shapes, dtypes or kind of device",
    "buffer": "the buffers' names or dtypes",
    "inner optimizer": "the optimizers or their arguments",
} | dict.fromkeys(OF_DDP, "DDP's hook or arguments, or its parameters' strides or which are frozen")


def replica_with(difference):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2 + (difference == "shape")))
    if difference == "buffer":
        model.register_buffer("count", torch.zeros(1))
    if difference == "strides":
        model[1].weight.data = model[1].weight.data.t()
    model[difference == "frozen layer"].requires_grad_(False)
    model = DistributedDataParallel(
        model,
        find_unused_parameters=difference == "unused",
        skip_all_reduce_unused_params=difference == "skipped",
        bucket_cap_mb=1 + (difference == "buckets"),
    )
    if difference != "hook":
        compression = torch.bfloat16 if difference == "compression" else None
        model.register_comm_hook(HookState(compression=compression), adasum_hook)
    kind = torch.optim.RAdam if difference == "inner optimizer" else torch.optim.Adam
    return model, [
        adamw(model.parameters()),
        DistributedOptimizer(kind([nn.Parameter(torch.ones(1))])),
    ]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_process_that_does_not_fit_is_refused_and_the_job_goes_on(rank, lighthouse, difference):
    shared = start_alone()
    model, optimizer = replica_with(difference if rank else None)
    if rank == 1:
        shared.wait(["started"])
        cause = DIFFERENCES[difference]
        with pytest.raises(ValueError, match=f"cannot join the job.* in {cause}$"):
            Elastic(model, optimizer, step=10**9, lighthouse=lighthouse)
        shared.set("refused", "")
        return
    elastic = Elastic(model, optimizer, lighthouse=lighthouse)
    while not shared.check(["refused"]):
        with elastic:
            assert dist.get_world_size() == 1
        shared.set("started", "")


def wait_for_a_process_that_fits(rank, lighthouse):
    shared = start_alone()
    model, optimizer, _ = attached_ddp(Model(hidden=7 + (rank == 1)))
    if rank == 2:
        shared.wait(["refused"])
    if rank == 1:
        with pytest.raises(ValueError, match="cannot join the job"):
            Elastic(model, optimizer, lighthouse=lighthouse)
        shared.set("refused", "")
    else:
        Elastic(model, optimizer, step=1, lighthouse=lighthouse)
        assert dist.get_world_size() == 2


def test_it_does_not_count_towards_the_fewest_ranks_either(workers):
    with forked_lighthouse(min_replicas=2) as address:
        workers.run(3, wait_for_a_process_that_fits, {"rank": None, "lighthouse": address})


def train_until_after_a_join(rank, lighthouse, shared, model, optimizer, loss_of, **state):
    """Rank 1 comes once rank 0 has gradients, and its DDP has ordered its buckets."""
    if rank == 1:
        shared.wait(["trained"])
    elastic, together = Elastic(model, optimizer, state=state, lighthouse=lighthouse), 0
    while together < 3:
        with elastic:
            optimizer.zero_grad(set_to_none=False)
            loss_of(torch.randn(4, 4), elastic.step).square().mean().backward()
            dist.barrier()  # DDP does not wait for a call that it has delayed
            optimizer.step()
            together += dist.get_world_size() - 1
        if elastic.step >= 3:
            shared.set("trained", "")
    assert_same_on_all_ranks(*(each.detach() for each in optimizer.param_groups[0]["params"]))


class Branches(nn.ModuleList):
    def forward(self, inputs, count):
        return sum(each(inputs) for each in self[:count])


@pytest.mark.ranks(2)
def test_a_gradient_that_was_only_zeroed_does_not_set_old_ranks_apart(rank, lighthouse):
    shared = start_alone()
    branches = Branches([nn.Linear(4, 1), nn.Linear(4, 1)])
    model = DistributedDataParallel(branches, find_unused_parameters=True)

    def loss_of(inputs, step):
        return model(inputs, 2 if step == 0 else 1)

    train_until_after_a_join(rank, lighthouse, shared, model, adamw(model.parameters()), loss_of)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("place", ["model", "state"])
def test_a_second_ddp_gets_the_same_buckets_on_a_newcomer(rank, lighthouse, place):
    shared = start_alone()
    body = DistributedDataParallel(nn.Linear(4, 4))
    head = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)))
    both = nn.ModuleList([body, head])
    others = {"head": head, "average": torch.optim.swa_utils.AveragedModel(body)}
    if rank == 1:
        others = dict(reversed(others.items()))
    model, state = (both, {}) if place == "model" else (body, others)

    def loss_of(inputs, _):
        return head(body(inputs))

    optimizer = adamw(both.parameters())
    train_until_after_a_join(rank, lighthouse, shared, model, optimizer, loss_of, **state)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("place", ["nowhere", "beside DDP", "another DDP"])
def test_a_trained_parameter_that_no_known_ddp_reduces_is_refused(lighthouse, place):
    start_alone()
    model, head = nn.ModuleList([DistributedDataParallel(Model())]), nn.Linear(1, 1)
    optimizer = adamw([*model.parameters(), *head.parameters()])
    if place == "beside DDP":
        model.append(head)
    if place == "another DDP":
        head = DistributedDataParallel(head)
    with pytest.raises(ValueError, match="2 of this AdamW's parameters are not reduced"):
        Elastic(model, optimizer, lighthouse=lighthouse)
    head.requires_grad_(False)
    assert Elastic(model, optimizer, lighthouse=lighthouse).step == 0


class InTurn(nn.ModuleList):
    def forward(self, inputs, backwards):
        for each in reversed(self) if backwards else self:
            inputs = each(inputs).tanh()
        return inputs


@pytest.mark.ranks(2)
def test_buckets_may_get_another_order_after_a_join(rank, lighthouse):
    shared = start_alone()
    model = DistributedDataParallel(InTurn([nn.Linear(4, 4), nn.Linear(4, 4)]))
    optimizer = adamw(model.parameters())
    attachment = attach(model, optimizer)

    def loss_of(inputs, _):
        return model(inputs, backwards=dist.get_world_size() == 2)

    train_until_after_a_join(rank, lighthouse, shared, model, optimizer, loss_of)
    by_layer = [value for name, value in attachment.stats().items() if "agreement/" in name]
    assert len(by_layer) == 4
    assert_same_on_all_ranks(torch.tensor(by_layer))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["sparse", "delayed", "built-in hook", "frozen later", "resized"])
def test_a_newcomer_that_fits_is_admitted(rank, lighthouse, kind):
    shared = start_alone()
    layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    layers.register_buffer("range", torch.zeros(2 * rank if kind == "resized" else 2))
    arguments = {"find_unused_parameters": kind == "frozen later"}
    if kind == "sparse":
        layers[0] = nn.Embedding(2, 4, sparse=True)
    if kind == "delayed":
        arguments["delay_all_reduce_named_params"] = [("1.bias", layers[1].bias)]
        arguments["param_to_hook_all_reduce"] = layers[0].weight
    model = DistributedDataParallel(layers, **arguments)
    if kind == "built-in hook":
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    if rank == 1 and kind == "frozen later":  # as after loading a checkpoint
        layers[0].requires_grad_(False)

    def loss_of(inputs, step):
        if kind == "resized":  # as the observers of quantization do
            layers.range.resize_(2).zero_()
        layers[0].requires_grad_(kind != "frozen later" or step == 0)
        return model((inputs > 0).long() if kind == "sparse" else inputs)

    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    train_until_after_a_join(rank, lighthouse, shared, model, optimizer, loss_of)
    if kind == "built-in hook":
        assert all(each.grad.half().float().equal(each.grad) for each in model.parameters())


@pytest.mark.ranks(1)
@pytest.mark.parametrize("when", ["before Elastic", "in training"])
def test_thawing_what_ddp_never_reduces_is_an_error(lighthouse, when):
    start_alone()
    layers = nn.Sequential(*(nn.Linear(1, 1).requires_grad_(index == 0) for index in range(3)))
    model = DistributedDataParallel(layers)
    optimizer = adamw(model.parameters())
    if when == "before Elastic":
        layers[1].requires_grad_(True)
        with pytest.raises(ValueError, match="not reduced by a DDP that Elastic knows"):
            Elastic(model, optimizer, lighthouse=lighthouse)
        return
    elastic = Elastic(model, optimizer, lighthouse=lighthouse)
    layers[1].requires_grad_(True)
    with pytest.raises(ValueError, match="2 of this AdamW's parameters"), elastic:
        optimizer.step()

"""Loops in which it is hard to tell what a gradient holds."""

import copy
import gc
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from support import reference
from support.attached import Model, Simulation, adamw, attached_ddp, batch, stretch_of, train, whole
from support.layouts import mesh_of, shard, split
from support.optimizers import STRETCH, Given
from torch_adasum import adasum_hook, attach
from torch_adasum._attach.binding import Binding, Settings
from torch_adasum._reduction.nonzero import nonzero

pytestmark = pytest.mark.transports("shared")


def gradients_of(model):
    return [whole(each.grad) for each in model.parameters()]


class Mixed(nn.Module):
    """Its gradients lie in a bucket in every way that DDP knows."""

    def __init__(self, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.convolution = nn.Conv2d(2, 3, 2).double().to(memory_format=torch.channels_last)
        self.complex = nn.Parameter(torch.randn(5, dtype=torch.complex128))
        self.table = nn.Embedding(5, 3, sparse=sparse, dtype=torch.float64)

    def forward(self, rank):
        x = batch(rank, 0)
        image = x[:2, :4].reshape(1, 2, 2, 2)
        rows = self.table(torch.tensor([0, 1 + rank])) * x[0, :3]
        return (
            self.convolution(image).sin().sum() + (self.complex * x).sin().abs().sum() + rows.sum()
        )


@pytest.mark.ranks(3)
@pytest.mark.parametrize("through", ["attach", "hook", "compressed", "python_reducer"])
def test_each_pass_adds_the_same_in_any_kind_of_bucket(rank, through):
    mode = "python_reducer" if through == "python_reducer" else True
    with torch._dynamo.config.patch(optimize_ddp=mode):
        model = DistributedDataParallel(Mixed(sparse=mode is True))
    if through == "hook":
        model.register_comm_hook(None, adasum_hook)
    else:
        compression = torch.float16 if through == "compressed" else None
        attach(model, torch.optim.SGD(model.parameters()), compression=compression)
    tolerance = 5e-3 if through == "compressed" else 1e-12
    for times in (1, 2, 3):
        model(rank).backward()
        gradients = [each.to_dense() / times for each in gradients_of(model)]
        first = gradients if times == 1 else first  # noqa: F821
        torch.testing.assert_close(gradients, first, rtol=0, atol=tolerance)
    reference.assert_same_on_all_ranks(*gradients)


@pytest.mark.ranks(4, backend="gloo")
def test_and_beside_tensor_parallelism():
    mesh = mesh_of(dp=2, tp=2)
    model = DistributedDataParallel(split(Model(), mesh["tp"]), device_mesh=mesh["dp"])
    parameters = list(model.parameters())
    optimizer = adamw(parameters)
    attachment = attach(model, optimizer)
    for times in (1, 2, 3):
        model(batch(mesh.get_local_rank("dp"), 0)).backward()
        gradients = [each.grad / times for each in parameters]
        first = gradients if times == 1 else first  # noqa: F821
        torch.testing.assert_close(gradients, first)
    optimizer.step()
    assert stretch_of(attachment) == pytest.approx(Simulation(2).train([0]).stretch)


def attached_with(reducer, model=None):
    with torch._dynamo.config.patch(optimize_ddp=reducer if reducer == "python_reducer" else True):
        return attached_ddp(model, ddp={"gradient_as_bucket_view": reducer == "bucket views"})


any_reducer = pytest.mark.parametrize("reducer", ["buckets", "bucket views", "python_reducer"])


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_each_pass_adds_the_same_under_compiled_autograd(rank, size):
    model, optimizer, attachment = attached_with("python_reducer")
    simulation, graphs = Simulation(size), []
    simulation.reduce(lambda model, position: model(batch(position, 0)))
    compiler = torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    for times in (1, 2, 3):
        with torch._dynamo.compiled_autograd._enable(compiler):
            model(batch(rank, 0)).backward()
        expected = [times * each.grad for each in simulation.model.parameters()]
        torch.testing.assert_close(gradients_of(model), expected)
    optimizer.step()
    assert graphs
    assert stretch_of(attachment) == pytest.approx(simulation.stretch)


@pytest.mark.ranks(2)
@any_reducer
def test_a_result_that_was_clipped_is_not_weighed_again(rank, reducer):
    model, _, _ = attached_with(reducer, Mixed(sparse=False))
    model(rank).backward()
    first = [each.clone() for each in gradients_of(model)]
    for times in (1.5, 1.75):
        for each in gradients_of(model):
            each.mul_(0.5)
        model(rank).backward()
        torch.testing.assert_close(gradients_of(model), [times * each for each in first])


@pytest.mark.ranks(2)
@any_reducer
@pytest.mark.parametrize("in_place", [False, True])
def test_a_ranks_own_values_in_a_gradient_are_reduced(rank, size, reducer, in_place):
    model, optimizer, attachment = attached_with(reducer)
    for step in range(3):
        optimizer.zero_grad(set_to_none=not in_place)
        own = torch.autograd.grad(model.module(batch(rank, step)), list(model.parameters()))
        for each, gradient in zip(model.parameters(), own, strict=True):
            each.grad = gradient if each.grad is None else each.grad.add_(gradient)
        (0 * model(batch(rank, step))).backward()
        optimizer.step()
    Simulation(size).train(range(3)).check(model.parameters(), attachment)


@pytest.mark.ranks(2)
def test_a_ranks_own_values_in_a_sparse_gradient_are_reduced(rank):
    model, _, _ = attached_ddp(Mixed(sparse=True))
    model(rank).backward()
    model.module.table.weight.grad += torch.eye(5, 3, dtype=torch.float64).to_sparse(1) * (1 + rank)
    model(rank).backward()
    reference.assert_same_on_all_ranks(model.module.table.weight.grad.to_dense())


def raise_one_element(gradient):
    gradient[3, 2] += 1


def hooked(model, **arguments):
    model = DistributedDataParallel(model, **arguments)
    model.register_comm_hook(None, adasum_hook)
    return model


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "edit",
    [torch.Tensor.zero_, torch.Tensor.neg_, raise_one_element],
    ids=["zero", "negate", "one element"],
)
def test_a_gradient_that_only_one_rank_has_edited_is_reduced_anew(rank, edit):
    model, plain = hooked(Model(hidden=600)), Model(hidden=600)
    model(batch(rank, 0)).backward()
    if rank == 1:
        edit(model.module.up.weight.grad)
    before = [each.clone() for each in gradients_of(model)]
    own = torch.autograd.grad(plain(batch(rank, 1)), list(plain.parameters()))
    model(batch(rank, 1)).backward()
    for parameter, earlier, new in zip(model.parameters(), before, own, strict=True):
        if parameter is model.module.up.weight:
            reference.assert_adasum(parameter.grad, reference.everyones(earlier + new))
        else:
            result = reference.tree(reference.everyones(new))
            torch.testing.assert_close(parameter.grad, earlier + result)
    reference.assert_same_on_all_ranks(*gradients_of(model))


@pytest.mark.ranks(2)
def test_so_it_is_where_ddp_skips_its_first_bucket(rank):
    layers = Model()
    layers.unused = torch.nn.Linear(600, 600)
    model = hooked(
        layers, find_unused_parameters=True, skip_all_reduce_unused_params=True, bucket_cap_mb=1e-5
    )
    model(batch(rank, 0)).backward()
    if rank == 1:
        layers.up.weight.grad.add_(1)
    model(batch(rank, 1)).backward()
    reference.assert_same_on_all_ranks(layers.up.weight.grad)


@pytest.mark.ranks(2)
def test_a_parameter_that_ddp_is_told_to_ignore_but_reduces(rank):
    layer = torch.nn.Linear(2, 1)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layer, ["bias"])
    model = hooked(layer)
    model(torch.eye(2)[rank]).backward()
    assert layer.weight.grad.tolist() == [[1, 1]]


@pytest.mark.ranks(2)
def test_a_trainers_second_model_does_not_depend_on_garbage(rank):
    binding, kept = Binding(Settings(1, None, None, False)), []
    for step in range(2):
        model = DistributedDataParallel(Model())
        binding.bind(model, [optimizer := adamw(model.parameters())])
        train(model, optimizer, [step])
        reference.assert_same_on_all_ranks(*gradients_of(model))
        kept += [(model, optimizer)] * rank
        del model, optimizer
        gc.collect()


@pytest.mark.ranks(2)
def test_results_that_only_some_ranks_have_kept_at_all_are_refused(rank):
    model, _, _ = attached_ddp()
    model(batch(rank, 0)).backward()
    if rank == 1:
        model.zero_grad()
    with pytest.raises(RuntimeError, match="adasum"):
        model(batch(rank, 1)).backward()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("through", ["attach", "hook"])
@pytest.mark.parametrize("edits", [False, True])
def test_under_join_too(rank, through, edits):
    model = hooked(Model()) if through == "hook" else attached_ddp()[0]
    with Join([model]):
        for _ in range(3 if rank else 1):
            if edits and rank == 1 and model.module.up.weight.grad is not None:
                model.module.up.weight.grad.zero_()
            model(batch(rank, 0)).backward()
    for gradient in gradients_of(model):
        assert torch.equal(*reference.everyones(gradient)[1:])
    model(batch(rank, 0)).backward()  # rank 0 lacks two results
    reference.assert_same_on_all_ranks(*gradients_of(model))


@pytest.mark.ranks(4, backend="gloo")
def test_and_in_one_group_of_tensor_parallelism(rank):
    mesh = mesh_of(dp=2, tp=2)
    model = DistributedDataParallel(split(Model(), mesh["tp"]), device_mesh=mesh["dp"])
    parameters = list(model.parameters())
    attach(model, adamw(parameters))
    model(batch(mesh.get_local_rank("dp"), 0)).backward()
    if rank == 1:
        parameters[0].grad.zero_()
    model(batch(mesh.get_local_rank("dp"), 1)).backward()
    for each in parameters:
        replicas = [torch.empty_like(each.grad) for _ in range(2)]
        dist.all_gather(replicas, each.grad, mesh["dp"].get_group())
        assert torch.equal(*replicas)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64], ids=str
)
def test_only_zeros_of_either_sign_count_as_discarded(dtype):
    zeros = -torch.zeros(40, 30, dtype=dtype)
    gradients = [zeros, zeros[:0], torch.eye(9, dtype=dtype)[1:, 0]]
    for at, value in (0, 2.0), (5, torch.finfo(dtype).tiny), (1199, -1.0), (0, torch.nan):
        gradients.append(zeros.clone().put_(torch.tensor(at), torch.tensor(value, dtype=dtype)))
    assert nonzero(gradients).tolist() == [0, 0, 0, 1, 1, 1, 1]


class Pair(nn.ModuleList):
    def forward(self, gradients):
        return sum(each(g) for each, g in zip(self, gradients, strict=True) if g is not None)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["one DDP", "two DDPs", "FSDP2"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_generators_pass_that_fills_the_critics_gradients(rank, size, wrapper, set_to_none):
    critic, generator = Given(), Given()
    if wrapper == "one DDP":
        model = DistributedDataParallel(Pair([critic, generator]), find_unused_parameters=True)
    else:
        wrap = DistributedDataParallel if wrapper == "two DDPs" else fully_shard
        wrap = partial(wrap, mesh=mesh_of(dp=size)) if wrapper == "FSDP2" else wrap
        model = Pair([wrap(critic), wrap(generator)])
    optimizers = [adamw(each.parameters()) for each in (critic, generator)]
    attachment = attach(model, optimizers)
    for _ in range(2):
        critic.zero_grad(set_to_none)
        model([critic.part(rank), None]).backward()
        optimizers[0].step()
        assert stretch_of(attachment) == pytest.approx(STRETCH)
        generator.zero_grad(set_to_none)
        model([critic.part(rank), generator.gradient]).backward()
        optimizers[1].step()
        assert stretch_of(attachment) == pytest.approx(1)


@pytest.mark.ranks(2)
def test_a_shard_of_zeros_is_not_taken_for_a_discarded_gradient(rank, size):
    model = fully_shard(Given(), mesh=mesh_of(dp=size))
    optimizer = adamw(model.parameters())
    attachment = attach(model, optimizer)
    first_row = torch.zeros(4, 4)
    first_row[0, rank] = 1
    model(first_row).backward()
    model(first_row.sum(1, keepdim=True).expand(4, 4)).backward()
    optimizer.step()
    assert stretch_of(attachment) == pytest.approx((STRETCH + 1) / 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("unused_forward", [False, True])
def test_fsdp_reduces_two_forward_passes_as_one(rank, size, inside, unused_forward):
    mesh, model = mesh_of(dp=size), Model()
    recompute = partial(checkpoint_wrapper, checkpoint_impl=CheckpointImpl.REENTRANT)
    wrap = partial(fully_shard, mesh=mesh)
    model.down = wrap(recompute(model.down)) if inside else recompute(wrap(model.down))
    optimizer = adamw(wrap(model).parameters())
    attachment = attach(model, optimizer)
    simulation = Simulation(size)
    for step in (0, 2):
        optimizer.zero_grad()
        if unused_forward:
            model(batch(rank, 9))
        (model(batch(rank, step)) + model(batch(rank, step + 1))).backward()
        optimizer.step()
        simulation.reduce(lambda model, p, s=step: model(batch(p, s)) + model(batch(p, s + 1)))
        simulation.step()
    simulation.check(model.parameters(), attachment)


@pytest.mark.ranks(2)
def test_without_checkpoints_fsdp_still_reduces_during_the_backward_pass(rank, size):
    model = shard(Model(), mesh_of(dp=size))
    attach(model, adamw(model.parameters()))
    down, seen = model.down.weight, []
    model(batch(rank, 9))  # as an evaluation that forgot no_grad() would
    x = batch(rank, 0)
    model.up.register_forward_hook(
        lambda _, __, y: y.register_hook(lambda _: seen.append(down.grad is not None)) and None
    )
    model(x).backward()
    assert seen == [True]


@pytest.mark.ranks(4)
def test_hsdp_holds_its_reduction_back(rank, size):
    model = shard(Model(), mesh_of(replicas=2, shards=2))
    optimizer = adamw(model.parameters())
    attachment = attach(model, optimizer)
    for last in (False, True):
        model.set_requires_all_reduce(last)
        model(batch(rank, last)).backward()
        assert {each.grad is not None for each in model.parameters()} == {last}
    optimizer.step()
    simulation = Simulation(size)
    simulation.reduce(lambda model, p: model(batch(p, 0)) + model(batch(p, 1)))
    simulation.step()
    simulation.check(model.parameters(), attachment)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", [DistributedDataParallel, replicate], ids=["ddp", "replicate"])
@pytest.mark.parametrize("tuned_for", [1, 2])
@pytest.mark.parametrize("before_attach", [False, True])
def test_layers_that_are_thawed_later_are_reduced(size, wrapper, tuned_for, before_attach):
    inner, simulation = Model(), Simulation(size, tuned_for=tuned_for)
    inner.up.requires_grad_(False)
    model = wrapper(inner)
    inner.up.requires_grad_(before_attach)
    simulation.model.up.requires_grad_(before_attach)
    optimizer = adamw([*inner.down.parameters(), *inner.head.parameters()])
    attach(model, optimizer, tuned_for)
    if before_attach:
        optimizer.add_param_group({"params": inner.up.parameters()})
    train(model, optimizer, range(2))
    simulation.train(range(2))

    for each in (inner, simulation.model):
        each.up.requires_grad_(True)
    if not before_attach:
        optimizer.add_param_group({"params": inner.up.parameters()})
    train(model, optimizer, range(2, 5))
    simulation.train(range(2, 5)).check(inner.parameters())


@pytest.mark.ranks(2)
def test_a_model_with_frozen_layers_can_be_copied(rank):
    model = Model()
    model.up.requires_grad_(False)
    model, optimizer, _ = attached_ddp(model)
    train(model, optimizer, [0])
    assert b"adasum" not in pickle.dumps(model)
    assert copy.deepcopy(model)(batch(rank, 0)) == model(batch(rank, 0))
    dist.barrier()

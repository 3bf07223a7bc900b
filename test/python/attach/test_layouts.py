"""Every way to lay a model out over ranks gives the weights of the definition."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed._composable.replicate_with_fsdp import replicate as replicate_with_fsdp
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from support.attached import Model, Simulation, adamw, attached_ddp, batch, stretch_of, train, whole
from support.layouts import mesh_of, shard, split
from support.reference import assert_elements, everyones
from torch_adasum import attach
from torch_adasum._group.registry import backend_of

pytestmark = pytest.mark.transports("shared")

STEPS = range(3)


def check_training(model, size, position=None, tuned_for=1, dtype=torch.float64, hidden=7):
    parameters = list(model.parameters())
    optimizer = adamw(parameters, foreach=False)
    attachment = attach(model, optimizer, tuned_for)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "adasum")
        train(model, optimizer, STEPS, position, dtype)
    simulation = Simulation(size, Model(dtype, hidden), tuned_for).train(STEPS, dtype)
    assert (simulation.stretch > 1.05) == (tuned_for < size)
    simulation.check(parameters, attachment, 1e-9 if dtype == torch.float64 else 1e-5)
    return attachment


@pytest.mark.transports("shared", "gloo", "mpi")
@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_on_every_transport(size, wrapper, dtype):
    model = Model(dtype)
    model = DistributedDataParallel(model) if wrapper == "ddp" else shard(model, mesh_of(dp=size))
    check_training(model, size, dtype=dtype)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "arguments",
    [
        {"bucket_cap_mb": 0.0001},
        {"gradient_as_bucket_view": True},
        {"static_graph": True},
        {"find_unused_parameters": True},
    ],
    ids=str,
)
def test_ddp_with_any_buckets(size, arguments):
    check_training(DistributedDataParallel(Model(), **arguments), size)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [True, "python_reducer"])
@pytest.mark.long
def test_compiled_ddp(size, mode):
    with torch._dynamo.config.patch(optimize_ddp=mode):
        model = torch.compile(DistributedDataParallel(Model()), backend="aot_eager")
        assert "adasum/agreement/up.weight" in check_training(model, size).stats()


@pytest.mark.ranks(3)
def test_both_kinds_of_replicate(size):
    check_training(replicate(Model()), size)
    check_training(shard(Model(), mesh_of(dp=size), replicate_with_fsdp), size)


@pytest.mark.ranks(2)
def test_replicate_around_a_sharded_layer(size):
    model = Model()
    fully_shard(model.down, mesh=mesh_of(dp=size))
    check_training(replicate(model), size)


@pytest.mark.ranks(2)
def test_shards_along_another_dimension(size):
    def placement(parameter):
        return Shard(1) if parameter.shape == (5, 8) else None

    model = shard(Model(hidden=8), mesh_of(dp=size), shard_placement_fn=placement)
    check_training(model, size, hidden=8)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("tuned_for", [1, 2, 4])
def test_blocks_under_ddp_fsdp_and_hsdp(size, tuned_for):
    check_training(DistributedDataParallel(Model()), size, tuned_for=tuned_for)
    for shards in (1, 2, 4):
        model = shard(Model(), mesh_of(replicas=size // shards, shards=shards))
        attachment = check_training(model, size, tuned_for=tuned_for)
    assert tuned_for <= attachment.stats()["adasum/effective_ranks"] <= size


@pytest.mark.ranks(6)
def test_blocks_in_shard_groups_of_three():
    check_training(shard(Model(), mesh_of(replicas=2, shards=3)), 6, tuned_for=3)


@pytest.mark.ranks(4, backend="gloo")
def test_a_job_on_stock_gloo_with_subgroups(rank, size):
    check_training(shard(Model(), mesh_of(replicas=2, shards=2)), size)

    dist.new_group([0, 1, 2])  # so that ranks have unlike numbers of groups
    group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
    model, optimizer, attachment = attached_ddp(ddp={"process_group": group}, whole_model=True)
    train(model, optimizer, STEPS, position=rank // 2)
    Simulation(2).train(STEPS).check(model.parameters(), attachment)


@pytest.mark.ranks(4, backend="gloo")
@pytest.mark.parametrize("bucket_cap_mb", [25, 0.00015])
def test_ddp_beside_tensor_parallelism(bucket_cap_mb):
    mesh = mesh_of(dp=2, tp=2)
    model = split(Model(), mesh["tp"])
    as_dtensors = dict(model.named_parameters())
    ddp = DistributedDataParallel(model, device_mesh=mesh["dp"], bucket_cap_mb=bucket_cap_mb)
    local = dict(model.named_parameters())
    optimizer = adamw(local.values())
    attachment = attach(ddp, optimizer)
    train(ddp, optimizer, STEPS, mesh.get_local_rank("dp"))

    def rejoined(name, like):
        if not isinstance(like, DTensor):
            return local[name]
        layout = {"shape": like.shape, "stride": like.stride()}
        return DTensor.from_local(local[name], like.device_mesh, like.placements, **layout)

    Simulation(2).train(STEPS).check([rejoined(*each) for each in as_dtensors.items()], attachment)


@pytest.mark.ranks(4, 8)
def test_fsdp_and_hsdp_beside_tensor_parallelism(rank, size):
    mesh = mesh_of(replicas=size // 4, shards=2, tp=2)
    over = mesh["shards"] if size == 4 else mesh["replicas", "shards"]
    model = shard(split(Model(hidden=8), mesh["tp"]), over)
    check_training(model, size // 2, position=rank // 2, hidden=8)


def check_gradients(model, size, factor=1, tolerance=1e-9, dtype=torch.float64):
    model(batch(dist.get_rank(), 0, dtype)).backward()
    simulation = Simulation(size, Model(dtype))
    simulation.reduce(lambda model, position: model(batch(position, 0, dtype)))
    for parameter, expected in zip(model.parameters(), simulation.model.parameters(), strict=True):
        expected = factor * expected.grad.double()
        assert_elements(whole(parameter.grad), expected, expected.abs().max(), tolerance)
    return simulation


@pytest.mark.ranks(4)
@pytest.mark.parametrize("shards", [1, 2, 4])
def test_a_divide_factor_scales_the_result_as_it_scales_the_mean(size, shards):
    model = fully_shard(Model(), mesh=mesh_of(replicas=size // shards, shards=shards))
    attach(model, adamw(model.parameters()))
    model.set_gradient_divide_factor(8.0)
    check_gradients(model, size, factor=size / 8)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("how", ["ddp", "fsdp", "reduce_dtype"])
def test_sixteen_bits_on_the_wire(size, how, narrow):
    model = Model(torch.float32)
    if how == "ddp":
        model = DistributedDataParallel(model)
    else:
        policy = MixedPrecisionPolicy(reduce_dtype=narrow if how == "reduce_dtype" else None)
        model = shard(model, mesh_of(dp=size), mp_policy=policy)
    optimizer = adamw(model.parameters())
    attachment = attach(model, optimizer, compression=None if how == "reduce_dtype" else narrow)
    tolerance = 4 * torch.finfo(narrow).eps
    simulation = check_gradients(model, size, tolerance=tolerance, dtype=torch.float32)
    optimizer.step()
    assert stretch_of(attachment) == pytest.approx(simulation.stretch, rel=tolerance)


@pytest.mark.ranks(2)
def test_a_model_that_is_not_attached_keeps_its_mean(rank, size):
    mesh = mesh_of(dp=size)
    check_training(shard(Model(), mesh), size)
    model = shard(Model(), mesh)
    optimizer = adamw(model.parameters())
    train(model, optimizer, STEPS)
    Simulation(size, tuned_for=size).train(STEPS).check(model.parameters())


@pytest.mark.ranks(2)
def test_ranks_that_reduce_different_parameters_get_an_error(rank, size):
    model = fully_shard(Model(), mesh=mesh_of(dp=size))
    attach(model, adamw(model.parameters()))
    (model.up.weight, model.down.weight)[rank].requires_grad_(False)
    with pytest.raises(dist.DistBackendError, match="the parameters that have a gradient"):
        model(batch(rank, 0)).backward()
    assert everyones(rank) == [0, 1]


@pytest.mark.ranks(4)
@pytest.mark.transports("gloo")
def test_beside_tensor_parallelism_scratch_does_not_grow_with_the_model():
    mesh = mesh_of(dp=2, tp=2)
    layers = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(16)))
    plan = {"*": ColwiseParallel(output_layouts=Replicate())}
    model = DistributedDataParallel(
        parallelize_module(layers, mesh["tp"], plan), device_mesh=mesh["dp"]
    )
    gradient_bytes = sum(each.nbytes for each in model.parameters())
    attach(model, adamw(model.parameters()))
    model(torch.ones(1, 1024)).sum().backward()
    assert backend_of(None).scratch_bytes() < gradient_bytes / 2

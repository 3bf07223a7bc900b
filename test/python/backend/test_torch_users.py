"""Torch's own users of a backend, each against the same computation in one process."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torch_adasum import ADASUM, adasum_hook, grouped_all_reduce

pytestmark = pytest.mark.transports("shared", "mpi")


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 2))


def data(size):
    return torch.randn(size, 4, 6, generator=torch.Generator().manual_seed(1))


def train(model, optimizer, inputs):
    for _ in range(3):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def trained_alone(size):
    model = network()
    return train(model, torch.optim.Adam(model.parameters(), 0.01), data(size))


def cpu_mesh(*shape):
    return dist.device_mesh.init_device_mesh("cpu", shape)


@pytest.mark.ranks(3)
def test_ddp_without_the_hook_averages(rank, size):
    model = DistributedDataParallel(network(seed=rank))
    trained = train(model, torch.optim.Adam(model.parameters(), 0.01), data(size)[rank])
    torch.testing.assert_close(trained, trained_alone(size))


@pytest.mark.ranks(2)
def test_zero_redundancy_optimizer(rank, size):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    torch.testing.assert_close(train(model, optimizer, data(size)[rank]), trained_alone(size))
    optimizer.consolidate_state_dict()
    assert rank != 0 or len(optimizer.state_dict()["state"]) == 4


@pytest.mark.ranks(2)
def test_fsdp2_and_distributed_checkpoint(rank, size, tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.fsdp import fully_shard

    mesh = cpu_mesh(size)
    model = fully_shard(network(), mesh=mesh)
    trained = train(model, torch.optim.Adam(model.parameters(), 0.01), data(size)[rank])
    torch.testing.assert_close([p.full_tensor() for p in trained], trained_alone(size))

    checkpoint.save(model.state_dict(), checkpoint_id=tmp_path)
    loaded = fully_shard(network(seed=5), mesh=mesh)
    checkpoint.load(loaded.state_dict(), checkpoint_id=tmp_path)
    torch.testing.assert_close([p.full_tensor() for p in loaded.parameters()], trained_alone(size))


@pytest.mark.ranks(4)
def test_dtensor_on_a_two_dimensional_mesh():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = cpu_mesh(2, 2)
    assert dist.get_backend(mesh.get_group(1)) == "adasum"
    a, b = torch.randn(2, 6, 6, generator=torch.Generator().manual_seed(0))
    left = distribute_tensor(a, mesh, [Shard(0), Shard(1)])
    product = left @ distribute_tensor(b, mesh, [Replicate(), Shard(0)])
    torch.testing.assert_close(
        product.redistribute(mesh, [Shard(1), Shard(0)]).full_tensor(), a @ b
    )
    with pytest.raises(TypeError, match="to_local"):
        grouped_all_reduce([left])


@pytest.mark.ranks(2)
@pytest.mark.long
def test_torch_compile(rank, size):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def summed(x):
        y = x * 2
        dist.all_reduce(y)
        return y + 1

    assert summed(torch.tensor([1.0, rank])).tolist() == [5, 3]

    @torch.compile(backend="aot_eager")
    def combined(x):
        y = x * 2
        grouped_all_reduce([y], op=ADASUM)
        return y + 1

    assert combined(torch.tensor([1.0, rank])).tolist() == [3.5, 2.5]

    def traced(x):
        dist.all_reduce(x, op=ADASUM)
        return x.tolist()

    # Torch may refuse the op, but must never turn it into another.
    with contextlib.suppress(torch._dynamo.exc.TorchDynamoException):
        assert torch.compile(traced, backend="aot_eager")(torch.tensor([1.0, rank])) == [1.25, 0.75]

    results = []
    for compiled in (False, True):
        ddp = DistributedDataParallel(network())
        ddp.register_comm_hook(None, adasum_hook)
        model = torch.compile(ddp, backend="aot_eager") if compiled else ddp
        results.append(train(model, torch.optim.SGD(ddp.parameters(), 0.1), data(size)[rank]))
    torch.testing.assert_close(*results)


@pytest.mark.ranks(2, backend="gloo")
def test_debug_level_detail(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        group = dist.new_group(backend="adasum")
        tensors = [torch.tensor([1.0, rank]) for _ in range(3)]
        dist.all_reduce(tensors[0], op=ADASUM, group=group)
        grouped_all_reduce([tensors[1]], op=ADASUM, group=group)
        dist.all_reduce(tensors[2], group=group)
        dist.barrier(group)
        assert [each.tolist() for each in tensors] == [[1.25, 0.75], [1.25, 0.75], [2, 1]]
        with pytest.raises(RuntimeError, match="mismatch between collectives"):
            dist.all_reduce(torch.ones(1 + rank), group=group)
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)

import contextlib
import copy
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from reference import assert_adasum, assert_same_on_all_ranks
from torch_adasum import HookState, adasum_hook


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.convolution = nn.Conv2d(2, 4, 3).to(memory_format=torch.channels_last)
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(16, 300), nn.Tanh(), nn.Linear(300, 300))
        self.extra = nn.Linear(300, 300)

    def forward(self, x, use_extra=True):
        x = self.body(self.convolution(x))
        return (self.extra(x) if use_extra else x).square().mean()


def batch(rank, step):
    return torch.randn(8, 2, 4, 4, generator=torch.Generator().manual_seed(100 * step + rank))


def wrap(state=None, **arguments):
    ddp = DistributedDataParallel(Network(), **arguments)
    ddp.register_comm_hook(state, adasum_hook)
    return ddp


def local_gradients(model, calls):
    model = copy.deepcopy(model)
    model.zero_grad()
    for arguments in calls:
        model(*arguments).backward()
    return [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]


def check_step(ddp, calls_by_rank):
    """Runs this rank's calls, accumulating all but the last, and checks every gradient."""
    inputs = [local_gradients(ddp.module, calls) for calls in calls_by_rank]
    ddp.zero_grad()
    *accumulated, last = calls_by_rank[dist.get_rank()]
    with ddp.no_sync() if accumulated else contextlib.nullcontext():
        for arguments in accumulated:
            ddp(*arguments).backward()
    ddp(*last).backward()
    for parameter, *each in zip(ddp.parameters(), *inputs, strict=True):
        assert_adasum(parameter.grad, each)
        parameter.data -= 0.1 * parameter.grad


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"bucket_cap_mb": 0.001},
        {"bucket_cap_mb": 0.4, "gradient_as_bucket_view": True},
        {"static_graph": True},
    ],
    ids=str,
)
def test_each_parameter_is_one_layer_in_any_bucket(size, arguments):
    ddp = wrap(**arguments)
    for step in range(3):
        check_step(ddp, [[(batch(rank, step),)] for rank in range(size)])
    assert_same_on_all_ranks(*ddp.parameters())


@pytest.mark.ranks(2)
def test_two_layers_in_one_bucket_are_not_flattened(rank):
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))

        def forward(self, rank):
            return self.a[rank] + self.b[0]

    ddp = DistributedDataParallel(Two())
    ddp.register_comm_hook(HookState(), adasum_hook)
    ddp(rank).backward()
    assert [p.grad.tolist() for p in ddp.parameters()] == [[1, 1], [1, 0]]


@pytest.mark.ranks(3)
def test_a_layer_that_only_rank_0_uses_arrives_unchanged(size):
    ddp = wrap(find_unused_parameters=True, bucket_cap_mb=0.4)
    for step in range(3):
        alone = local_gradients(ddp.module, [(batch(0, step),)])[-1]
        check_step(ddp, [[(batch(rank, step), rank == 0)] for rank in range(size)])
        assert torch.equal(ddp.module.extra.bias.grad, alone)


@pytest.mark.ranks(2)
def test_no_sync_accumulates_and_then_reduces_once(size):
    ddp = wrap()
    for _ in range(3):
        before = dist.group.WORLD._get_backend(torch.device("cpu"))._get_sequence_number_for_group()
        check_step(ddp, [[(batch(rank, step),) for step in range(4)] for rank in range(size)])
    after = dist.group.WORLD._get_backend(torch.device("cpu"))._get_sequence_number_for_group()
    assert after == before + 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("unused", [False, True])
def test_join_uses_the_active_ranks_update(rank, unused):
    ddp = wrap(bucket_cap_mb=0.4, find_unused_parameters=unused)
    steps = [3, 5]
    with ddp.join():
        for step in range(steps[rank]):
            check_step(ddp, [[(batch(r, step),)] if step < steps[r] else [] for r in range(2)])
    assert_same_on_all_ranks(*ddp.parameters())


@pytest.mark.ranks(2)
def test_reduction_overlaps_the_backward_pass(rank):
    first_bucket_done = threading.Event()

    def watched(state, bucket):
        future = adasum_hook(state, bucket)
        future.add_done_callback(lambda _: first_bucket_done.set())
        return future

    ddp = DistributedDataParallel(Network(), bucket_cap_mb=0.1)
    ddp.register_comm_hook(None, watched)
    ddp(batch(rank, 0)).backward()
    first_bucket_done.clear()
    seen = []
    ddp.module.convolution.weight.register_hook(lambda _: seen.append(first_bucket_done.wait(20)))
    ddp(batch(rank, 1)).backward()
    assert seen == [True]


@pytest.mark.ranks(2, backend="gloo")
def test_in_a_stock_job_through_a_group_of_its_own(size):
    group = dist.new_group(backend="adasum")
    for state in (HookState(group), group):
        check_step(wrap(state), [[(batch(rank, 0),)] for rank in range(size)])

    advice = r"got one with 'gloo'.*new_group\(backend='adasum'\)"
    with pytest.raises(ValueError, match=advice):
        HookState(dist.group.WORLD)
    ddp = wrap()
    with pytest.raises(ValueError, match=advice):
        ddp(batch(0, 0)).backward()


@pytest.mark.ranks(2)
def test_a_failed_reduction_raises_from_backward(rank):
    ddp = DistributedDataParallel(nn.Linear(2 + rank, 1), init_sync=False)
    ddp.register_comm_hook(None, adasum_hook)
    with pytest.raises(RuntimeError, match="ranks disagree on the shape"):
        ddp(torch.ones(2 + rank)).backward()

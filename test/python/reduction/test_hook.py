import contextlib
import copy
import pickle
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

from support.reference import assert_adasum, assert_same_on_all_ranks, tree
from support.training import collectives_so_far
from torch_adasum import HookState, adasum_hook

pytestmark = pytest.mark.transports("shared", "mpi")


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
@pytest.mark.parametrize("compiled", [False, True])
def test_the_python_reducer(size, compiled):
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        ddp = wrap()
        if compiled:
            ddp.compile(backend="aot_eager")
        check_step(ddp, [[(batch(rank, 0),)] for rank in range(size)])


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


@pytest.mark.ranks(2)
@pytest.mark.parametrize("as_view", [False, True])
def test_each_complex_parameter_is_one_whole_layer(rank, size, as_view):
    def draw(seed):
        generator = torch.Generator().manual_seed(seed)
        return [torch.randn(n, dtype=torch.complex64, generator=generator) + 1 for n in (3, 5, 4)]

    class Complex(nn.ParameterList):
        def forward(self, gradients):
            return sum(torch.vdot(g, p).real for g, p in zip(gradients, self, strict=True))

        __call__ = nn.Module.__call__

    ddp = DistributedDataParallel(Complex(draw(9)), gradient_as_bucket_view=as_view)
    ddp.register_comm_hook(None, adasum_hook)
    for _ in range(2):
        ddp.zero_grad()
        ddp(draw(rank)).backward()
        for parameter, *each in zip(ddp.parameters(), *map(draw, range(size)), strict=True):
            assert_adasum(torch.view_as_real(parameter.grad), list(map(torch.view_as_real, each)))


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
        before = collectives_so_far()
        check_step(ddp, [[(batch(rank, step),) for step in range(4)] for rank in range(size)])
    assert collectives_so_far() == before + 1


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


@pytest.mark.ranks(3)
def test_the_same_data_everywhere_gives_the_weights_of_one_process():
    ddp, alone = wrap(), Network()
    for model in ddp, alone:
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(3):
            optimizer.zero_grad()
            model(batch(0, step)).backward()
            optimizer.step()
    torch.testing.assert_close(list(ddp.parameters()), list(alone.parameters()))


@pytest.mark.ranks(2)
def test_grad_scaler_gives_the_unscaled_and_clipped_reference(rank, size):
    ddp, scaler = wrap(), torch.amp.GradScaler("cpu", init_scale=65536)
    inputs = [local_gradients(ddp.module, [(batch(each, 0),)]) for each in range(size)]
    expected = [tree(each).float() for each in zip(*inputs, strict=True)]
    norm = torch.cat([each.flatten() for each in expected]).double().norm()
    scaler.scale(ddp(batch(rank, 0))).backward()
    scaler.unscale_(torch.optim.SGD(ddp.parameters(), 1))
    clip_grad_norm_(ddp.parameters(), norm / 2)
    for parameter, gradient in zip(ddp.parameters(), expected, strict=True):
        torch.testing.assert_close(parameter.grad, gradient / 2, rtol=1e-4, atol=1e-7)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compression", [None, torch.float16], ids=str)
def test_an_overflow_on_one_rank_makes_all_skip_the_step(rank, compression):
    ddp, scaler = wrap(HookState(compression=compression)), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(ddp.parameters(), 0.1)
    for overflows in True, False:
        optimizer.zero_grad()
        scaler.scale(ddp(batch(rank, 0)) * (torch.inf if overflows and rank else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(ddp.module.extra.bias, Network().extra.bias) == overflows
        assert scaler.get_scale() == 32768
    assert all(parameter.isfinite().all() for parameter in ddp.parameters())
    assert_same_on_all_ranks(*ddp.parameters())


@pytest.mark.ranks(2)
def test_discarded_gradients_change_nothing(rank, size):
    generator, critic = wrap(), wrap()
    for step in range(2):
        (generator(batch(rank, 7)) * critic(batch(rank, 8))).backward()
        for ddp in generator, critic:
            check_step(ddp, [[(batch(each, step),)] for each in range(size)])


def sparse_table(state=None):
    table = nn.Embedding.from_pretrained(torch.zeros(6, 2), freeze=False, sparse=True)
    ddp = DistributedDataParallel(table)
    ddp.register_comm_hook(state, adasum_hook)
    return ddp, table.weight


@pytest.mark.ranks(3)
@pytest.mark.parametrize("compression", [None, torch.float16], ids=str)
def test_a_sparse_embedding_gets_every_rows_update_in_full(rank, size, compression):
    ddp, weight = sparse_table(HookState(compression=compression))
    ddp(torch.tensor([rank])).sum().backward()
    assert weight.grad.to_dense().tolist() == [[1, 1]] * size + [[0, 0]] * (6 - size)
    torch.optim.SparseAdam([weight], 0.25).step()
    torch.testing.assert_close(weight, -0.25 * weight.grad.to_dense())


@pytest.mark.ranks(3)
def test_a_sparse_gradient_is_one_layer_even_under_join(rank):
    rows_by_step = [[[5, 1, 5], [1, 2], [4, 5]], [[3], [], [3, 0]], [[], [], []], [[2, 0], [0]]]
    ddp, weight = sparse_table()
    with ddp.join():
        for rows in [rows for rows in rows_by_step if rank < len(rows)]:
            rows = [torch.tensor(each, dtype=torch.int64) for each in rows]
            ddp.zero_grad()
            ddp(rows[rank]).sum().backward()
            inputs = [each.bincount(minlength=6)[:, None].expand(6, 2) for each in rows]
            assert_adasum(weight.grad.to_dense(), inputs)
            assert weight.grad.coalesce().indices().tolist() == [torch.cat(rows).unique().tolist()]


@pytest.mark.ranks(2)
def test_state_is_pickled_with_its_model(rank):
    state = HookState(dist.group.WORLD, torch.bfloat16, insight=True)
    ddp = wrap(state)
    ddp(batch(rank, 0)).backward()
    restored, its_state = pickle.loads(pickle.dumps((ddp, state)))
    restored.register_comm_hook(its_state, adasum_hook)
    for model in ddp, restored:
        model.zero_grad()
        model(batch(rank, 1)).backward()
    for ours, theirs in zip(ddp.parameters(), restored.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-6, atol=0)
        assert state.insight()[ours] == pytest.approx(its_state.insight()[theirs])

    with pytest.raises(ValueError, match="format version 2"):
        its_state.__setstate__(state.__getstate__() | {"version": 2})


@pytest.mark.ranks(2)
def test_an_unpickled_state_does_not_fall_back_to_the_default_group(rank, size):
    group = dist.new_group()
    state = copy.deepcopy(pickle.loads(pickle.dumps(HookState(group))))
    ddp = wrap(state)
    with pytest.raises(RuntimeError, match="set its process_group again"):
        ddp(batch(rank, 0)).backward()
    state.process_group = group
    check_step(wrap(state), [[(batch(each, 0),)] for each in range(size)])


@pytest.mark.ranks(1)
def test_a_bad_state_is_named():
    with pytest.raises(ValueError, match="compression is 'fp16', but must be None, torch"):
        HookState(compression="fp16")
    ddp = wrap({})
    with pytest.raises(TypeError, match="must be a HookState, a process group or None, not dict"):
        ddp(batch(0, 0)).backward()

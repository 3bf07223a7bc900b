"""DistributedOptimizer keeps the ranks' models equal, or says that they are not."""

import copy
import gc
import os

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from support.reference import FLOATING, assert_same_on_all_ranks, bits, everyones
from support.training import OPS, Network, adam, prepare, sgd, train
from torch_adasum import DistributedOptimizer
from torch_adasum._reduction.checksum import checksums, group_checksum

pytestmark = pytest.mark.transports("shared")

MODES = [("adasum", 1), ("adasum", 3), ("avg", 1), ("avg", 3)]


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("op", "sync_every"), MODES)
def test_files_from_different_saves_raise_at_the_next_reduction(rank, op, sync_every):
    model, optimizer, _ = prepare(op, sync_every=sync_every)
    saves = []
    for _ in range(2):
        train(model, optimizer, range(3))
        saves.append(copy.deepcopy((model.state_dict(), optimizer.state_dict())))

    def load(weights, state):
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)

    load(*saves[rank == 1])
    train(model, optimizer, range(sync_every - 1))
    with pytest.raises(RuntimeError, match=r"drifted apart: ranks \[0, 2\] and \[1\]"):
        train(model, optimizer, [0])

    load(*saves[0])
    train(model, optimizer, range(3))
    assert_same_on_all_ranks(*model.parameters())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("op", "sync_every"), MODES)
@pytest.mark.parametrize("frozen", [False, True])
def test_one_bit_is_drift(rank, op, sync_every, frozen):
    model, optimizer, _ = prepare(op, sync_every=sync_every)
    model.body.bias.requires_grad_(not frozen)
    train(model, optimizer, range(3))
    model.body.bias.data.view(torch.int64)[-1] ^= rank
    with pytest.raises(RuntimeError, match=r"ranks \[0\] and \[1\] .* parameters \[4\]\."):
        train(model, optimizer, range(sync_every))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("where", ["after gradients", "outer"])
def test_rates_that_differ_after_the_reduction_are_drift(rank, where):
    def make(parameters):
        return torch.optim.SGD(parameters, 0.1 * (1 + rank))

    pair = (prepare(outer=make) if where == "outer" else prepare("avg", make))[:2]
    with pytest.raises(RuntimeError, match="drifted apart"):
        train(*pair, range(2))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", ["adasum", "avg"])
def test_memory_formats_nans_and_changes_on_all_ranks_are_not_drift(rank, op):
    model = Network().to(memory_format=[torch.contiguous_format, torch.channels_last][rank])
    model.unused = nn.Parameter(torch.tensor([torch.nan, 1.0]))
    model, optimizer, _ = prepare(op, model=model)
    for step in range(3):
        train(model, optimizer, [step])
        model.body.weight.data.clamp_(-0.1, 0.1)
    assert_same_on_all_ranks(*model.parameters())


@pytest.mark.parametrize(
    "checksum",
    [lambda each: checksums(each, {}), lambda each: group_checksum(each).item()],
    ids=["the CPU's", "the GPU's"],
)
@settings(max_examples=150)
@given(
    shape=st.lists(st.integers(1, 70), min_size=2, max_size=2),
    dtype=st.sampled_from(FLOATING),
    seed=st.integers(0, 1000),
)
def test_a_checksum_sees_bits_and_places_but_not_strides(checksum, shape, dtype, seed):
    torch.manual_seed(seed)
    first, layer = torch.randn(seed % 3, dtype=dtype), torch.randn(shape, dtype=dtype)
    expected = checksum([first, layer])
    assert checksum([first, layer.T.contiguous().T]) == expected

    one, other = torch.randint(layer.numel(), [2]).tolist()
    flipped, swapped, negated = (layer.flatten().clone() for _ in range(3))
    flipped.view(torch.uint8)[torch.randint(layer.nbytes, [])] ^= 1 << seed % 8
    swapped[[one, other]] = swapped[[other, one]]
    negated[[one, other]] *= -1
    for changed in flipped, swapped, negated:
        same = bits(changed) == bits(layer)
        assert (checksum([first, changed.view(shape)]) == expected) == same


def test_the_gpus_checksum_sees_a_whole_layer_negated():
    for dtype in FLOATING:
        layer = torch.randn(1024, 1022, dtype=dtype)
        assert group_checksum([layer]) != group_checksum([-layer])


def with_buffers():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model.register_buffer("projection", torch.randn(2, 3, dtype=torch.float64).T)
    model.register_buffer("mask", torch.rand(7) < 0.5, persistent=False)
    model.register_buffer("positions", torch.randperm(9).expand(2, 9))
    with torch.inference_mode():
        model.register_buffer("cache", torch.randn(2))
    model.register_buffer("nothing", torch.empty(0, 2))
    return model


def step_on_own_samples(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(4, 3)).sin().sum().backward()
    own = list(map(bits, model.buffers()))
    optimizer.step()
    return own


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("op", "sync_every"), MODES)
@pytest.mark.parametrize("given_as", ["module", "list"])
def test_buffers_are_rank_0s_after_each_reduction(op, sync_every, given_as):
    model = with_buffers()
    rank_0s = everyones(list(map(bits, model.buffers())))[0]
    buffers = model if given_as == "module" else model.buffers()
    optimizer = DistributedOptimizer(
        sgd(model.parameters()), OPS[op], sync_every=sync_every, buffers=buffers
    )
    for step in range(7):
        if step % sync_every == 0:
            assert list(map(bits, model.buffers())) == rank_0s
        rank_0s = everyones(step_on_own_samples(model, optimizer))[0]


@pytest.mark.ranks(2)
def test_buffers_stay_a_ranks_own_unless_given():
    model = with_buffers()
    own = step_on_own_samples(model, DistributedOptimizer(sgd(model.parameters())))
    assert list(map(bits, model.buffers())) == own


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("op", "sync_every"), MODES)
def test_under_join_buffers_come_from_a_rank_that_still_trains(rank, op, sync_every):
    model = with_buffers()
    optimizer = DistributedOptimizer(
        sgd(model.parameters()), OPS[op], sync_every=sync_every, buffers=model
    )
    with Join([optimizer]):
        for _ in range([1, 7, 2][rank]):
            own = step_on_own_samples(model, optimizer)
    assert list(map(bits, model.buffers())) == everyones(own)[1]


@pytest.mark.ranks(2)
def test_buffers_that_cannot_be_copied_are_refused(rank):
    plain = sgd(Network().parameters())
    for buffers, error, message in [
        (True, TypeError, "buffers is bool, not a module or a list"),
        (with_buffers().named_buffers(), TypeError, "buffer 0 is tuple"),
        ([torch.eye(2).to_sparse()], TypeError, "buffer 0 is torch.sparse_coo"),
        ([torch.zeros(2 + rank)], ValueError, "shape of buffer 0"),
    ]:
        with pytest.raises(error, match=message):
            DistributedOptimizer(plain, buffers=buffers)


IN_DDP = r"also in DistributedDataParallel.*attach"


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrap", [DistributedDataParallel, replicate])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_model_that_ddp_wraps_later_is_refused_before_the_next_step(wrap, steps_before):
    model = Network()
    optimizer = DistributedOptimizer(adam(model.parameters()))
    train(model, optimizer, range(steps_before))
    before = list(map(bits, model.parameters()))
    ddp = wrap(model)
    for _ in range(2):
        with pytest.raises(ValueError, match=IN_DDP):
            train(ddp, optimizer, [0])
    assert list(map(bits, model.parameters())) == before


@pytest.mark.ranks(2)
@pytest.mark.parametrize("copied", [False, True])
def test_a_model_in_ddp_is_refused_also_after_gc_freeze(copied):
    ddp = DistributedDataParallel(Network())
    ddp = copy.deepcopy(ddp) if copied else ddp
    ddp.module.gain.data += dist.get_rank()
    gc.freeze()
    with pytest.raises(ValueError, match=IN_DDP):
        DistributedOptimizer(adam(ddp.parameters()))
    assert ddp.module.gain == 1.5 + dist.get_rank()


@pytest.mark.ranks(2)
def test_a_ddp_that_is_garbage_does_not_count():
    model = Network()
    ddp = DistributedDataParallel(model)
    ddp.cycle = [ddp]
    del ddp
    model, optimizer, simulation = prepare(model=model)
    train(model, optimizer, range(2), simulation)
    simulation.check(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("where", ["settings", "state"])
def test_what_a_peer_sends_runs_no_code(rank, tmp_path, where):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    model = Network()
    plain = sgd(model.parameters())
    optimizer = DistributedOptimizer(plain, OPS["avg"])
    if where == "state":
        plain.state[model.gain]["mine"] = Code()
    elif rank == 0:
        optimizer._replicas.settings = lambda: {"op": Code()}
    new = nn.Parameter(torch.zeros(1))
    with pytest.raises(TypeError, match="more than tensors and plain data"):  # noqa: PT012
        optimizer.add_param_group({"params": [new]})
        DistributedOptimizer(plain, OPS["avg"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.ranks(4)
def test_ddp_on_another_model_or_across_other_ranks_is_allowed(rank):
    inside, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    other = DistributedDataParallel(Network())
    ddp = DistributedDataParallel(Network(), process_group=inside)
    train(ddp, DistributedOptimizer(adam(ddp.parameters()), process_group=across), range(2))
    assert_same_on_all_ranks(*ddp.parameters(), *other.parameters())

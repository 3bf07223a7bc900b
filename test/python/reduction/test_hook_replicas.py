"""The hook reduces all that DDP's replicas train, and among those replicas only."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable.replicate import replicate
from torch.nn.parallel import DistributedDataParallel

from reduction.test_hook import Network, batch, check_step, local_gradients, wrap
from support.reference import assert_adasum, assert_same_on_all_ranks, bits
from torch_adasum import HookState, adasum_hook
from torch_adasum._compat import ddps

pytestmark = pytest.mark.transports("shared")

PAIRS = [[0, 2], [1, 3]]


def check_among(ranks, ddp):
    inputs = [local_gradients(ddp.module, [(batch(each, 0),)]) for each in ranks]
    ddp.zero_grad()
    ddp(batch(dist.get_rank(), 0)).backward()
    for parameter, *each in zip(ddp.parameters(), *inputs, strict=True):
        assert_adasum(parameter.grad, each)


@pytest.mark.ranks(4)
def test_without_a_group_it_takes_ddps(rank):
    group, _ = dist.new_subgroups_by_enumeration(PAIRS)
    for state in None, HookState(insight=True):
        ddp = wrap(state, process_group=group)
        gc.freeze()
        check_among(PAIRS[rank % 2], ddp)
    assert all(abs(each) <= 1 for each in state.insight().values())
    check_among(range(4), wrap(copy.deepcopy(state)))


@pytest.mark.ranks(3)
def test_ranks_outside_ddps_group_take_no_part(rank):
    group = dist.new_group([0, 2])
    if rank != 1:
        check_among([0, 2], wrap(process_group=group))
    dist.barrier()


@pytest.mark.ranks(4)
def test_a_group_of_other_ranks_is_refused():
    group, _ = dist.new_subgroups_by_enumeration(PAIRS)
    other, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    stock, _ = dist.new_subgroups_by_enumeration(PAIRS, backend="gloo")
    for state, its_group in [
        (HookState(other), group),
        (HookState(dist.group.WORLD), group),
        (group, None),
        (None, stock),
    ]:
        ddp = wrap(state, process_group=its_group)
        with pytest.raises(ValueError, match=r"DDP runs on ranks .* Give the hook a group of"):
            ddp(batch(0, 0)).backward()


@pytest.mark.ranks(4)
def test_one_model_in_two_ddps_needs_the_groups(rank):
    group, _ = dist.new_subgroups_by_enumeration(PAIRS)

    def both(*states):
        first = wrap(states[0], process_group=group)
        second = DistributedDataParallel(first.module)
        second.register_comm_hook(states[1], adasum_hook)
        return first, second

    first, second = both(group, None)
    check_among(PAIRS[rank % 2], first)
    check_among(range(4), second)
    first, second = both(None, None)
    with pytest.raises(ValueError, match="cannot tell apart"):
        first(batch(0, 0)).backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_ddp_from_before_the_import_is_found(is_hidden):
    ddp = with_frozen_layers()
    del ddps._live[ddp]
    gc.freeze() if is_hidden else gc.unfreeze()
    ddps._note_earlier_ones()
    assert any(each is ddp for each in gc.get_objects()) != is_hidden
    assert len(ddps.left_out(ddp)) == 4
    step(ddp, 0)


def with_frozen_layers(wrapper=DistributedDataParallel, **arguments):
    model = Network()
    model.convolution.requires_grad_(False)
    model.body[1].requires_grad_(False)
    ddp = wrapper(model, **arguments)
    ddp.register_comm_hook(None, adasum_hook)
    return ddp


def step(ddp, number):
    ddp.zero_grad()
    ddp(batch(dist.get_rank(), number)).backward()
    torch.optim.SGD(ddp.parameters(), 0.1).step()
    assert_same_on_all_ranks(*ddp.parameters())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("arguments", [{}, {"gradient_as_bucket_view": True}], ids=str)
def test_layers_that_are_thawed_in_training_are_reduced(size, arguments):
    ddp = with_frozen_layers(**arguments)
    step(ddp, 0)
    ddp.module.body.requires_grad_()
    ddp.module.extra.requires_grad_(False)
    step(ddp, 1)
    step(ddp, 2)
    ddp.requires_grad_()
    for _ in range(2):
        check_step(ddp, [[(batch(rank, each),) for each in range(2)] for rank in range(size)])
    assert_same_on_all_ranks(*copy.deepcopy(ddp).parameters())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("where", ["before the first step", "static graph", "replicate", "python"])
def test_a_thawed_layer_that_ddp_cannot_take_in_is_refused(where):
    mode = "python_reducer" if where == "python" else True
    with torch._dynamo.config.patch(optimize_ddp=mode):
        if where == "replicate":
            ddp = with_frozen_layers(replicate)
        else:
            ddp = with_frozen_layers(static_graph=where == "static graph")
        if where != "before the first step":
            step(ddp, 0)
        before = list(map(bits, ddp.requires_grad_().parameters()))
        with pytest.raises(RuntimeError, match=r"was frozen when DDP was made.*make DDP anew"):
            step(ddp, 1)
    assert list(map(bits, ddp.parameters())) == before

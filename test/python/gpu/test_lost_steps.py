"""A peer dies while a reduction is on the stream. No weight takes its undefined result."""

import copy
import os
import pickle
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from optimizer.test_optimizer import watch_calls
from support.gpus import ON_GPU, use_gpu
from support.reference import bits
from support.signals import late, release, store
from support.training import OPS, nesterov, sgd
from torch_adasum import DistributedOptimizer, HookState, adasum_hook, attach

pytestmark = ON_GPU

NEVER = 3000


def new_model():
    use_gpu()
    torch.manual_seed(0)
    return nn.Linear(4, 3, device="cuda")


def loss_of(model):
    return model(torch.eye(4, device="cuda")[dist.get_rank()]).sin().sum()


def weights(model):
    return [bits(each.cpu()) for each in model.parameters()]


def die_once_rank_0_has_queued_its_call():
    late(1, "queued")
    os.kill(os.getpid(), signal.SIGKILL)


def lose_a_peer_of_the_optimizer(rank, op, outer):
    model = new_model()
    optimizer = DistributedOptimizer(
        sgd(model.parameters()), OPS[op], outer_optimizer=outer and outer(model.parameters())
    )

    def step():
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()

    def fail(_, start):
        if rank == 1:
            die_once_rank_0_has_queued_its_call()
        work = start()
        work.wait()
        # As if the failure came only after every wait that does not block the host.
        return type("Work", (), {"wait": lambda _: release("queued")})()

    step()
    good = weights(model)
    with watch_calls(fail), pytest.raises(dist.DistBackendError, match="rank 1"):
        step()
    assert weights(model) == good


@pytest.mark.parametrize(("op", "outer"), [("adasum", None), ("adasum", nesterov), ("avg", None)])
def test_the_optimizer_keeps_the_last_good_weights(workers, op, outer):
    arguments = {"rank": None, "op": op, "outer": outer}
    workers.run(2, lose_a_peer_of_the_optimizer, arguments, victim=1, timeout=NEVER)


def hooked(model, state=None):
    ddp = DistributedDataParallel(model)
    ddp.register_comm_hook(state, adasum_hook)
    return ddp


def by_hand(model):
    for each in model.parameters():
        each.data -= 0.1 * each.grad


def lose_a_peer_of_the_hook(rank, update):
    model = new_model()
    ddp = hooked(model, HookState(insight=update == "closure"))
    optimizer = sgd(model.parameters())
    plain_step, graphs = optimizer.step, []
    if update == "compiled":
        plain_step = torch.compile(optimizer.step, backend=lambda g, _: graphs.append(g) or g)

    def step(fails):
        def backward():
            model.zero_grad()
            if fails and rank == 1:
                die_once_rank_0_has_queued_its_call()
            loss_of(ddp).backward()
            if fails:
                release("queued")

        if update == "closure":
            optimizer.step(backward)
        else:
            backward()
            by_hand(model) if update == "by hand" else plain_step()

    start = weights(model)
    for _ in range(3):  # DDP has its final buckets from the second
        step(fails=False)
    good = weights(model)
    assert good != start
    assert bool(graphs) == (update == "compiled")
    if update == "by hand":
        step(fails=True)
        with pytest.raises(dist.DistBackendError, match="rank 1"):
            model.state_dict()
        return
    with pytest.raises(dist.DistBackendError, match="rank 1"):
        step(fails=True)
    assert [bits(each.cpu()) for each in model.state_dict().values()] == good
    with pytest.raises(dist.DistBackendError, match="rank 1"):
        optimizer.step()
    dist.destroy_process_group()
    optimizer.step()
    assert weights(model) == good


@pytest.mark.parametrize("update", ["step", "closure", "compiled", "by hand"])
def test_under_the_hook_no_wrong_weights_can_be_saved(workers, update):
    arguments = {"rank": None, "update": update}
    workers.run(2, lose_a_peer_of_the_hook, arguments, victim=1, timeout=NEVER)


def lose_a_peer_of_a_plain_mean(rank, kind):
    model = new_model()
    if kind == "fsdp":
        wrapped = fully_shard(model, reshard_after_forward=False)
    else:
        wrapped = DistributedDataParallel(model)
    optimizer = sgd(model.parameters())
    if kind == "attach":
        attach(wrapped, optimizer, tuned_for=2)

    def step(fails):
        optimizer.zero_grad()
        loss = loss_of(wrapped)
        if fails and rank == 1:
            torch.cuda.synchronize()
            die_once_rank_0_has_queued_its_call()
        loss.backward()
        if fails:
            release("queued")
        optimizer.step()

    def own_weights():
        return [bits((p.to_local() if kind == "fsdp" else p).cpu()) for p in model.parameters()]

    for _ in range(3):
        step(fails=False)
    good = own_weights()
    with pytest.raises(dist.DistBackendError, match="rank 1"):
        step(fails=True)
    assert own_weights() == good


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "attach"])
def test_nccls_own_reductions_are_guarded_too(workers, kind):
    arguments = {"rank": None, "kind": kind}
    workers.run(2, lose_a_peer_of_a_plain_mean, arguments, victim=1, timeout=NEVER)


def lose_the_next_stage(rank, batched):
    model = new_model()
    optimizer, gradient = sgd(model.parameters()), torch.ones(3, 4, device="cuda")

    def receive():
        message = dist.P2POp(dist.isend if rank else dist.irecv, gradient, 1 - rank)
        works = dist.batch_isend_irecv([message]) if batched else [message.op(gradient, 1 - rank)]
        for each in works:
            each.wait()
        model.weight.grad = gradient

    receive()
    optimizer.step()
    good = weights(model)
    if rank == 1:
        die_once_rank_0_has_queued_its_call()
    receive()
    release("queued")
    with pytest.raises(dist.DistBackendError):
        optimizer.step()
    assert weights(model) == good


@pytest.mark.parametrize("batched", [False, True])
def test_a_gradient_that_a_pipeline_receives_is_guarded_too(workers, batched):
    workers.run(2, lose_the_next_stage, {"rank": None, "batched": batched}, victim=1, timeout=NEVER)


@pytest.mark.ranks(2, timeout=NEVER)
@pytest.mark.parametrize("then", ["step", "destroy", "new group"])
def test_a_step_after_an_abort_raises_unless_the_user_has_moved_on(rank, then):
    """The abort may come from a thread that watches for hangs, unknown to the loop."""
    model = new_model()
    ddp, optimizer = DistributedDataParallel(model), sgd(model.parameters())
    for _ in range(3):
        loss_of(ddp).backward()
        optimizer.step()
    good = weights(model)
    dist.barrier()
    shared = store()
    if rank == 1:
        shared.wait(["aborted"])
        return
    loss_of(ddp).backward()
    dist.group.WORLD.abort()
    shared.set("aborted", "")
    if then == "step":
        with pytest.raises(dist.DistBackendError, match="aborted"):
            optimizer.step()
    else:
        optimizer.zero_grad()
        if then == "destroy":
            dist.destroy_process_group()
        else:
            dist.new_group([0], use_local_synchronization=True)
    optimizer.step()
    assert weights(model) == good


def lose_a_peer_before_a_captured_step(rank):
    model = new_model()
    ddp, optimizer = DistributedDataParallel(model), sgd(model.parameters())
    replays = []
    # The simulated GPU has no graphs.
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph)):
        for _ in range(3):
            loss_of(ddp).backward()
        with mock.patch("torch.cuda.is_current_stream_capturing", return_value=True):
            optimizer.step()
        torch.cuda.CUDAGraph.replay("good")
        if rank == 1:
            die_once_rank_0_has_queued_its_call()
        loss_of(ddp).backward()
        release("queued")
        with pytest.raises(dist.DistBackendError, match="rank 1"):
            torch.cuda.CUDAGraph.replay("bad")
    assert replays == ["good"]
    assert not any(each.grad.any() for each in model.parameters())


def test_a_step_in_a_cuda_graph_is_guarded_too(workers):
    workers.run(2, lose_a_peer_before_a_captured_step, {"rank": None}, victim=1, timeout=NEVER)


@pytest.mark.ranks(1)
def test_a_closure_keeps_its_arguments():
    class LineSearch(torch.optim.SGD):
        def step(self, closure):
            return closure(1, backward=False)

    optimizer = LineSearch(new_model().parameters())
    assert optimizer.step(lambda trial, backward: (trial, backward)) == (1, False)


@pytest.mark.ranks(2)
def test_a_hooked_model_can_be_copied_and_saved_after_its_group_has_ended():
    model = new_model()
    ddp = hooked(model)
    for _ in range(2):
        loss_of(ddp).backward()
        by_hand(model)
    assert b"adasum" not in pickle.dumps(model)
    assert copy.deepcopy(model).state_dict().keys() == {"weight", "bias"}
    dist.destroy_process_group()
    assert model.state_dict().keys() == {"weight", "bias"}

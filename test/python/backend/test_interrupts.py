"""Ctrl-C while a peer is away: it ends the wait, and then destroying the group waits no more."""

import contextlib
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from support.attached import Model, adamw, batch
from support.signals import store
from support.training import collectives_so_far
from torch_adasum import HookState, adasum_hook, attach

pytestmark = pytest.mark.transports("shared", "gloo")


@contextlib.contextmanager
def pressing_ctrl_c_after_a_call(before_pressing=lambda: None):
    """Once the main thread has made a call, and then stays at one instruction."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    main, calls = threading.get_ident(), collectives_so_far()

    def place():
        frame = sys._current_frames()[main]
        return frame, frame.f_lasti, collectives_so_far()

    def press():
        earlier = None
        while (now := place()) != earlier or now[2] == calls:
            earlier = now
            time.sleep(0.2)
        before_pressing()
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        yield


def destroy_while_rank_1_is_away(rank):
    kept = store()
    if rank == 0:
        dist.destroy_process_group()
        kept.set("destroyed", "")
    kept.wait(["destroyed"])


def loss_after_a_step(kind, device="cpu"):
    model = Model().to(device)
    if kind == "fsdp":
        fully_shard(model.up, mesh=(mesh := init_device_mesh(device, (2,))))
        fully_shard(model, mesh=mesh)
    else:
        model = DistributedDataParallel(model)
    optimizer = adamw(model.parameters())
    if kind in ("hook", "insight"):
        model.register_comm_hook(HookState(insight=kind == "insight"), adasum_hook)
    else:
        attach(model, optimizer, compression=torch.float16 if kind == "compressed" else None)
    model(batch(dist.get_rank(), 0).to(device)).backward()
    optimizer.step()
    return model(batch(dist.get_rank(), 1).to(device)), (model, optimizer)


@pytest.mark.ranks(2, timeout=3000)
@pytest.mark.transports("shared")
@pytest.mark.parametrize("kind", ["ddp", "hook", "fsdp", "compressed", "insight"])
def test_ctrl_c_ends_a_backward_pass(rank, kind):
    loss, _kept = loss_after_a_step(kind)
    if rank == 0:
        with pressing_ctrl_c_after_a_call():
            loss.backward()
    destroy_while_rank_1_is_away(rank)


@pytest.mark.ranks(2, timeout=3000)
@pytest.mark.parametrize("first", [True, False], ids=["first call", "later call"])
def test_destroy_does_not_wait_for_calls_from_before_ctrl_c(rank, first):
    other = dist.new_group()
    if not first:
        dist.barrier()
    if rank == 0:
        dist.all_reduce(torch.ones(2), group=other, async_op=True)
        with pressing_ctrl_c_after_a_call():
            dist.all_reduce(torch.ones(2), async_op=True).wait()
    destroy_while_rank_1_is_away(rank)


@pytest.mark.ranks(2, timeout=3000)
@pytest.mark.transports("shared")
def test_nor_does_it_wait_while_ctrl_c_is_being_handled(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(2), async_op=True)
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        destroy_while_rank_1_is_away(rank)

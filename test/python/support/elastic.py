"""A job under Elastic whose processes come and go, and its reference."""

import contextlib
import multiprocessing
import os
import secrets
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from support import reference
from support.attached import RATE, Model, Simulation, adamw, attached_ddp, batch
from support.launch import is_listening, reserved_port
from support.signals import store
from torch_adasum import DistributedOptimizer, Elastic

DECAY = 0.99


def start_alone(timeout=60, backend="adasum"):
    """Leaves the test's group for a world of one, and returns the store that the ranks shared."""
    shared = store()
    # Tests share a lighthouse.
    os.environ["ADASUM_JOB"] = shared.compare_set("job", "", secrets.token_hex(4)).decode()
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group(
        backend,
        store=dist.HashStore(),
        rank=0,
        world_size=1,
        timeout=timedelta(seconds=timeout),
        enable_reconfigure=True,
    )
    return shared


def serve_lighthouse(address, min_replicas):
    from torchft.coordination import LighthouseServer

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    _server = LighthouseServer(address, min_replicas, 60_000, heartbeat_timeout_ms=1000)
    threading.Event().wait()


@contextlib.contextmanager
def forked_lighthouse(min_replicas=1):
    """With the manual's settings. Unlike torchft's command, it need not load torch again."""
    with reserved_port() as port:
        address, fork = f"127.0.0.1:{port}", multiprocessing.get_context("fork")
        server = fork.Process(target=serve_lighthouse, args=(address, min_replicas))
        server.start()
        try:
            wait_until(lambda: is_listening(port))
            yield address
        finally:
            server.kill()
            server.join()


@pytest.fixture(name="lighthouse")
def own_lighthouse():
    with forked_lighthouse() as address:
        yield address


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


def until_all_have_joined(elastic, size):
    while dist.get_world_size() < size:
        with elastic:
            pass


class History:
    """The number of ranks in each step that was taken."""

    def __init__(self):
        self.sizes = []

    def state_dict(self):
        return {"sizes": self.sizes}

    def load_state_dict(self, state):
        self.sizes = state["sizes"]

    def has_been(self, *phases):
        """Whether it has had two steps in a row at each of these sizes, in this order."""
        pairs = iter(zip(self.sizes, self.sizes[1:], strict=False))
        return all((size, size) in pairs for size in phases)


def die(how=signal.SIGKILL):
    os.kill(os.getpid(), how)


def make_replica(kind, device):
    model = Model().to(device)
    if kind == "attach":
        return attached_ddp(model, ddp={"bucket_cap_mb": 1e-4})[:2]
    if kind == "mean":
        return model, DistributedOptimizer(adamw(model.parameters()), dist.ReduceOp.AVG)
    return model, DistributedOptimizer(torch.optim.SGD(model.parameters(), RATE))


def lose_and_replace(rank, lighthouse, kind, victim, moment, how=signal.SIGKILL, device="cpu"):
    """Ranks 0 to 2 start, one is lost, and rank 3 replaces it.

    `moment` is a place in the step, or seconds.
    """
    shared = start_alone(timeout=60 if how == signal.SIGKILL else 3)
    model, optimizer = make_replica(kind, device)
    if rank == 3:
        shared.wait(["shrunk"])
        torch.nn.init.normal_(next(model.parameters()))
    elif rank > 0:
        shared.wait([f"joined {rank - 1}"])  # so that the victim has that rank in the job too
    schedule, history = torch.optim.lr_scheduler.ExponentialLR(optimizer, DECAY), History()
    elastic = Elastic(
        model, optimizer, state={"schedule": schedule, "history": history}, lighthouse=lighthouse
    )
    shared.set(f"joined {rank}", "")
    timer = threading.Timer(moment, die, [how]) if isinstance(moment, float) else None

    def reach(place):
        if rank == victim and history.has_been(3):
            if place == moment:
                die(how)
            if timer and timer.ident is None:
                timer.start()

    next(model.parameters()).register_hook(lambda _: reach("backward"))
    while not history.has_been(3, 2, 3):
        with elastic:
            reach("start")
            optimizer.zero_grad()
            model(batch(dist.get_rank(), elastic.step).to(device)).backward()
            reach("reduced")
            optimizer.step()
            schedule.step()
            history.sizes.append(dist.get_world_size())
            reach("stepped")
            dist.all_reduce(torch.ones(1, device=device))  # as for logging the loss
        if history.has_been(3, 2):
            shared.set("shrunk", "")
    assert elastic.step == len(history.sizes)
    weights = [each.detach().cpu() for each in model.parameters()]
    if rank == 3:
        expected = reference_weights(kind, history.sizes)
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-7)
    return history.sizes, [each.tolist() for each in weights]


def reference_weights(kind, sizes):
    simulation = Simulation(1)
    parameters = list(simulation.model.parameters())
    for step, size in enumerate(sizes):
        rate, simulation.size = RATE * DECAY**step, size

        def loss_of(model, position, step=step):
            return model(batch(position, step))

        if kind == "attach":
            simulation.reduce(loss_of)
            simulation.step(rate)
            continue
        by_rank = [
            torch.autograd.grad(loss_of(simulation.model, rank), parameters) for rank in range(size)
        ]
        for parameter, *gradients in zip(parameters, *by_rank, strict=True):
            if kind == "mean":
                parameter.grad = torch.stack(gradients).mean(0)
            else:
                parameter.data -= rate * reference.tree(gradients)
        if kind == "mean":
            simulation.stretch = 1
            simulation.step(rate)
    return [each.detach() for each in parameters]


def check_recovery(workers, function=lose_and_replace, **arguments):
    results = workers.run(4, function, {"rank": None, **arguments}, victim=arguments["victim"])
    assert all(each == results[3] for each in results.values())

"""attach, the optimizer and the hook on a GPU. The "cpu" cases run the same tests without one."""

import contextlib
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from reduction.test_compression_and_insight import reduce
from support import reference
from support.attached import Model, Simulation, adamw, attached_ddp, batch, whole
from support.clocked import ClockedRun
from support.gpus import (
    hold_stream,
    needs_gpu,
    needs_simulator,
    overwrite_free_memory,
    simulator,
    use_gpu,
)
from support.signals import late, release
from support.training import prepare, sgd, take_step
from torch_adasum import HookState, adasum_hook, attach
from torch_adasum._reduction import buckets

pytestmark = pytest.mark.transports("shared")

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@contextlib.contextmanager
def host_must_not_wait(mode="error"):
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("op", ["adasum", "avg"])
def test_parameters_on_two_devices(device, op):
    if device == "cuda":
        use_gpu()
    places = [device, "cpu", device]
    model = nn.ParameterList(torch.randn(9, dtype=torch.float64, device=each) for each in places)
    model, optimizer, simulation = prepare(op, model=model, groups=1)

    def backward(model, rank):
        for weight in model:
            (weight * (rank + 1)).sin().sum().backward()

    for _ in range(3):
        take_step(model, optimizer, backward)
        simulation.step(backward)
    simulation.check(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("through", ["hook", "adasum"])
def test_compression_and_insight(rank, size, device, through):
    if device == "cuda":
        use_gpu()
    inputs = reference.gradients(size, (100_000,), scale=1e-9)
    layers = [inputs[rank].to(device), torch.eye(size, device=device)[rank]]
    results, insight = reduce(through, layers, compression=torch.float16, insight=True)
    reference.assert_adasum(results[0], inputs, slack=1000)
    assert insight()[1] == 1


class Weights(nn.Module):
    """Each weight is a bucket, whose gradient is given."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(1000, device="cuda") for _ in range(3))

    def forward(self, gradients, between):
        loss = 0
        for weight, gradient in zip(self.weights, gradients, strict=True):
            term = (weight * gradient).sum()
            term.register_hook(lambda _: between())
            loss = loss + term
        return loss


def copying_its_result(state, bucket):
    return adasum_hook(state, bucket).then(lambda done: done.value().clone())


@needs_gpu
@pytest.mark.ranks(1)
def test_an_earlier_result_outlasts_an_addition_that_is_held_up():
    use_gpu()
    result, other = torch.ones(1000, device="cuda"), torch.cuda.Stream()
    earlier = {result: result + 1}
    torch.cuda.synchronize()
    with torch.cuda.stream(other):
        hold_stream()
        buckets._put_back(earlier, {result: result})
    del earlier
    overwrite_free_memory(result)
    torch.cuda.synchronize()
    assert result.eq(3).all()


@needs_gpu
@pytest.mark.ranks(2)
@pytest.mark.parametrize("compression", [None, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("through", ["hook", "wrapped hook", "attach"])
def test_the_backward_pass_runs_on_while_a_peer_is_late(rank, size, compression, through):
    use_gpu()
    weights = Weights()
    ddp = DistributedDataParallel(weights, bucket_cap_mb=0.001)
    if through == "hook":
        ddp.register_comm_hook(HookState(compression=compression), adasum_hook)
    elif through == "wrapped hook":
        ddp.register_comm_hook(HookState(compression=compression), copying_its_result)
    else:
        attach(ddp, adamw(weights.parameters()), compression=compression)
    reached, like = [], torch.empty(1, device="cuda")

    def between():
        overwrite_free_memory(like)
        hold_stream(0.02)
        reached.append(torch.cuda.current_stream().record_event())

    for step in range(4):  # DDP has its final buckets from the second
        # Parallel gradients give their mean, normalized or not.
        expected = [torch.full((1000,), 2.0 ** (step - 9 * i), device="cuda") for i in range(3)]
        given = [each * (0.5 + rank) for each in expected]
        ddp.zero_grad()
        loss = ddp(given, between)
        late(rank if step == 3 else 0)
        loss.backward()
        if step == 3 and rank == 0:
            reached[-1].synchronize()  # in the last layer, after two buckets have gone
            release()
        torch.testing.assert_close([each.grad for each in weights.weights], expected)


@needs_gpu
@pytest.mark.ranks(2)
def test_a_reduction_waits_for_the_gpu_once_and_a_local_step_never(rank):
    use_gpu()
    model = nn.ParameterList([torch.zeros(2, device="cuda")])
    model, optimizer, _ = prepare("adasum", sgd, model, 2, compression=torch.float16, insight=True)
    model[0].grad = torch.eye(2, device="cuda")[rank]
    optimizer.step()
    optimizer.step()
    with host_must_not_wait():
        optimizer.step()
    with host_must_not_wait("warn"), warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        optimizer.step()
    assert sum("synchronizing" in str(each.message) for each in waits) == 1
    assert optimizer.insight()[model[0]] == pytest.approx(1)


def attached_on(device, size, shards, **arguments):
    model = Model().to(device)
    if shards is None:
        model = DistributedDataParallel(model)
    else:
        mesh = init_device_mesh(device, (size // shards, shards), mesh_dim_names=("copy", "shard"))
        fully_shard(model.down, mesh=mesh)
        fully_shard(model, mesh=mesh)
    optimizer = adamw(model.parameters())
    attachment = attach(model, optimizer, **arguments)

    def step(samples, share=1):
        (share * model(samples)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return attachment.progress

    return model, step


@pytest.mark.ranks(4)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shards", [None, 1, 2, 4])
def test_attach_under_ddp_fsdp_and_hsdp(rank, size, device, shards):
    if device == "cuda":
        use_gpu()
    model, step = attached_on(device, size, shards)
    for number in range(3):
        step(batch(rank, number).to(device))
    Simulation(size).train(range(3)).check([whole(each).cpu() for each in model.parameters()])


@needs_gpu
@pytest.mark.ranks(2)
@pytest.mark.parametrize(("shards", "tuned_for"), [(None, 1.5), (2, 2), (2, 3)])
def test_the_clock(rank, size, shards, tuned_for):
    use_gpu()
    model, step = attached_on("cuda", size, shards, tuned_for=tuned_for, keep="loss")
    expected = ClockedRun(size, tuned_for=tuned_for).run(3)
    for number in range(len(expected.advances)):
        progress = step(batch(rank, number).cuda())
    expected.check([whole(each).cpu() for each in model.parameters()])
    assert progress == pytest.approx(expected.progress)


@needs_gpu
@pytest.mark.ranks(2)
@pytest.mark.parametrize("shards", [None, 2])
def test_an_attached_step_waits_for_the_gpu_once(rank, size, shards):
    use_gpu()
    _, step = attached_on("cuda", size, shards, keep="loss")
    samples = batch(rank, 0).cuda()
    for _ in range(3):  # DDP rebuilds its buckets on the second
        step(samples)
    with host_must_not_wait("warn"), warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        step(samples)
    assert sum("synchronizing" in str(each.message) for each in waits) == 1


@pytest.mark.skipif(torch.cuda.device_count() < 4, reason="needs two GPUs for each rank")
@pytest.mark.ranks(2)
def test_attach_with_a_model_on_two_gpus(rank, size):
    use_gpu()
    first, second = f"cuda:{2 * rank}", f"cuda:{2 * rank + 1}"
    model = Model().to(second)
    model.up.to(first)
    model.down.register_forward_pre_hook(lambda _, inputs: inputs[0].to(second))
    model.head.register_forward_hook(lambda _, __, output: output.to(first))
    model, optimizer, attachment = attached_ddp(model)
    for step in range(3):
        optimizer.zero_grad()
        for _ in range(2):
            (model(batch(rank, step).to(first)) / 2).backward()
        optimizer.step()
    Simulation(size).train(range(3)).check([p.cpu() for p in model.parameters()], attachment)


@needs_gpu
@pytest.mark.ranks(2)
@pytest.mark.parametrize("shards", [None, 2])
def test_accumulating_and_discarding_under_attach(rank, size, shards):
    use_gpu()
    model, step = attached_on("cuda", size, shards)
    for number in range(3):
        model(batch(rank, 9).cuda()).backward()
        model.zero_grad(set_to_none=False)
        samples = batch(rank, number).cuda()
        hold_stream(0.02)
        (0.75 * model(samples)).backward()
        step(samples, share=0.25)
    Simulation(size).train(range(3)).check([whole(each).cpu() for each in model.parameters()])


@needs_simulator
@pytest.mark.ranks(2)
def test_a_backward_pass_does_not_take_the_gil_for_each_parameter():
    use_gpu()

    class Sum(nn.ParameterList):
        def __call__(self):
            return torch.stack(list(self)).sum()

    def takes(parameters, attached):
        model = DistributedDataParallel(
            Sum(torch.ones(4, device="cuda") for _ in range(parameters))
        )
        if attached:
            attach(model, sgd(model.parameters()))
        for _ in range(4):
            model.zero_grad()
            loss = model()
            simulator.counts()
            loss.backward()
        return simulator.counts()["GIL takes"]

    stock, ours = (takes(210, attached) - takes(10, attached) for attached in (False, True))
    assert ours < stock + 20  # the timing of threads adds a few

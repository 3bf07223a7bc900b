"""The optimizer and the hook on a GPU. The "cpu" cases run the same tests without one."""

import contextlib

import pytest
import torch
from torch import nn

import reference
from test_compression_and_insight import reduce
from test_cuda import use_gpu
from training import prepare, sgd, take_step

pytestmark = pytest.mark.transports("shared")

needs_gpu = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@contextlib.contextmanager
def host_must_not_wait():
    torch.cuda.set_sync_debug_mode("error")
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


@needs_gpu
@pytest.mark.ranks(2)
def test_a_step_does_not_wait_for_the_gpu(rank):
    use_gpu()
    model = nn.ParameterList([torch.zeros(2, device="cuda")])
    model, optimizer, _ = prepare(make=sgd, model=model, compression=torch.float16, insight=True)
    model[0].grad = torch.eye(2, device="cuda")[rank]
    optimizer.step()
    with host_must_not_wait():
        optimizer.step()
    assert optimizer.insight()[model[0]] == pytest.approx(1)

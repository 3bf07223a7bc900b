import io

import pytest
import torch

from reference import bits
from torch_adasum import DistributedOptimizer
from training import OPS, Network, Simulation, adam, assert_close, prepare, train

pytestmark = pytest.mark.transports("shared")


def save(model, optimizer):
    file = io.BytesIO()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    return file.getvalue()


def read(data):
    return torch.load(io.BytesIO(data), weights_only=True)


def resume(data, op="adasum", **arguments):
    model = Network(seed=1, dtype=read(data)["model"]["gain"].dtype)
    model.load_state_dict(read(data)["model"])
    optimizer = DistributedOptimizer(adam(model.parameters()), OPS[op], **arguments)
    optimizer.load_state_dict(read(data)["optimizer"])
    return model, optimizer


@pytest.mark.ranks(3)
@pytest.mark.parametrize("op", ["adasum", "avg"])
@pytest.mark.parametrize(
    "arguments", [{}, {"sync_every": 3}, {"compression": torch.float16}], ids=str
)
def test_resuming_continues_bit_for_bit(op, arguments):
    model, optimizer, _ = prepare(op, model=Network(dtype=torch.float32), **arguments)
    train(model, optimizer, range(4))
    resumed = resume(save(model, optimizer), op, **arguments)
    for pair in (model, optimizer), resumed:
        train(*pair, range(4, 9))
    assert list(map(bits, resumed[0].parameters())) == list(map(bits, model.parameters()))


@pytest.mark.ranks(2)
def test_loading_drops_the_local_steps_taken_since():
    model, optimizer, simulation = prepare(sync_every=2)
    train(model, optimizer, range(2), simulation)
    data = save(model, optimizer)
    train(model, optimizer, [7])
    model.load_state_dict(read(data)["model"])
    optimizer.load_state_dict(read(data)["optimizer"])
    train(model, optimizer, range(2), simulation)
    simulation.check(model)


def train_and_save():
    model, optimizer, _ = prepare()
    train(model, optimizer, range(3))
    return save(model, optimizer)


def resume_and_check(rank, files):
    model, optimizer = resume(files[rank % len(files)])
    simulation = Simulation(model, adam)
    for each, plain in enumerate(simulation.optimizers):
        plain.load_state_dict(read(files[each % len(files)])["optimizer"])
    train(model, optimizer, range(3, 5), simulation)
    simulation.check(model)
    assert optimizer.state[model.gain]["step"] == 5


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 2)])
def test_resuming_on_another_number_of_ranks(workers, before, after):
    files = workers.run(before, train_and_save)
    workers.run(after, resume_and_check, {"rank": None, "files": files})


@pytest.mark.ranks(2)
def test_resuming_from_a_plain_optimizer(rank):
    model = Network()
    plain = adam(model.parameters())
    for step in range(3):
        model(0, step).backward()
        plain.step()
    resume_and_check(rank, [save(model, plain)])


@pytest.mark.ranks(1)
def test_the_stored_format():
    model, optimizer, _ = prepare(sync_every=2)
    empty = {"version": 1, "local_steps": 0, "agreed": {}, "local": {}}
    assert optimizer.state_dict().keys() == {"state", "param_groups", "adasum"}
    assert optimizer.state_dict()["adasum"] == empty

    train(model, optimizer, range(1))
    stored = optimizer.state_dict()["adasum"]
    local = dict(enumerate(each.detach().clone() for each in model.parameters()))
    train(model, optimizer, range(3))
    expected = {"local_steps": 1, "agreed": dict(enumerate(Network().parameters())), "local": local}
    torch.testing.assert_close(stored, empty | expected, rtol=0, atol=0)


@pytest.mark.ranks(1)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    model, optimizer, _ = prepare(sync_every=2)
    train(model, optimizer, range(1))
    state = optimizer.state_dict()
    for op, change, message in [
        ("adasum", {"version": 2}, "format version 2, but .* reads version 1"),
        ("adasum", {"agreed": {0: torch.zeros(9)}}, r"parameter 0 has shape \[9\]"),
        ("avg", {}, r"never reduced.*synchronize\(\)"),
    ]:
        fresh, its_optimizer, _ = prepare(op)
        with pytest.raises(ValueError, match=message):
            its_optimizer.load_state_dict(state | {"adasum": state["adasum"] | change})
        assert not its_optimizer.state
        assert_close(fresh, Network(), 0)

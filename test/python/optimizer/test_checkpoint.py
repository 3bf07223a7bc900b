import copy
import io

import pytest
import torch

from support.reference import bits
from support.training import Network, Simulation, adam, assert_close, nesterov, prepare, train
from torch_adasum import DistributedOptimizer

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
    _, optimizer, _ = prepare(op, model=model, **arguments)
    optimizer.load_state_dict(read(data)["optimizer"])
    return model, optimizer


@pytest.mark.ranks(3)
@pytest.mark.parametrize("op", ["adasum", "avg"])
@pytest.mark.parametrize(
    "arguments",
    [{}, {"sync_every": 3}, {"compression": torch.float16}, {"sync_every": 3, "outer": adam}],
    ids=lambda arguments: "-".join(arguments),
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
    empty = {"version": 2, "local_steps": 0, "agreed": {}, "local": {}}
    empty |= {"per_rank": True, "stateless": list(range(7)), "outer": None}
    assert optimizer.state_dict().keys() == {"state", "param_groups", "adasum"}
    assert optimizer.state_dict()["adasum"] == empty

    train(model, optimizer, range(1))
    stored = optimizer.state_dict()["adasum"]
    local = dict(enumerate(each.detach().clone() for each in model.parameters()))
    train(model, optimizer, range(3))
    expected = {"local_steps": 1, "agreed": dict(enumerate(Network().parameters())), "local": local}
    torch.testing.assert_close(stored, empty | expected | {"stateless": []}, rtol=0, atol=0)


def state_with_pending_steps():
    model, optimizer, _ = prepare(sync_every=2, outer=nesterov)
    train(model, optimizer, range(3))
    return copy.deepcopy(optimizer.state_dict())


def assert_refused(state, message, op="adasum", outer=nesterov):
    model, optimizer, _ = prepare(op, sync_every=1 if op == "avg" else 2, outer=outer)
    train(model, optimizer, range(5, 8))
    untouched = copy.deepcopy((model, optimizer))
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state)
    for pair in (model, optimizer), untouched:
        train(*pair, range(3))
    assert_close(model, untouched[0], 0)


@pytest.mark.ranks(2)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    state = state_with_pending_steps()
    own, local = state["adasum"], state["adasum"]["local"]
    for change, message in [
        ({"version": 3}, "format version 3, but .* reads version 1 and 2"),
        ({"local_steps": -5}, "local_steps is -5"),
        ({"local_steps": 1.0}, "local_steps is 1.0"),
        ({"agreed": {0: torch.zeros(9)}}, r"'agreed', parameter 0 has shape \[9\]"),
        ({"local": local | {4: torch.zeros(1)}}, r"'local', parameter 4 has shape \[1\]"),
        ({"local": local | {4: None}}, "parameter 4 is not a dense tensor"),
        ({"local": local | {99: local[0]}}, "parameter 99 .* no such parameter"),
        ({"local": dict(list(local.items())[:-1])}, "parameter 6 has a value, but none in 'local'"),
        ({"local": None}, "must be dicts"),
        ({"outer": own["outer"] | {"param_groups": []}}, r"groups of sizes \[\], but here"),
    ]:
        assert_refused(state | {"adasum": own | change}, message)
    for field in sorted(own.keys() - {"version", "outer_class"}):
        assert_refused(state | {"adasum": {k: own[k] for k in own.keys() - {field}}}, "lacks")
    assert_refused(state | {"param_groups": []}, "different number of parameter groups")
    assert_refused(state, "outer optimizer is SGD, but here it is AdamW", outer=adam)
    assert_refused(state, "holds an outer optimizer's", outer=None)
    assert_refused(state, r"never reduced.*synchronize\(\)", "avg", outer=None)


@pytest.mark.ranks(2)
def test_a_state_without_an_outer_optimizer_starts_it_anew():
    data = train_and_save()
    model, optimizer, _ = prepare(outer=nesterov)
    train(model, optimizer, range(5, 7))
    model.load_state_dict(read(data)["model"])
    optimizer.load_state_dict(read(data)["optimizer"])
    expected = resume(data, outer=nesterov)
    for pair in (model, optimizer), expected:
        train(*pair, range(2))
    assert_close(model, expected[0], 0)


@pytest.mark.ranks(2)
def test_pending_steps_load_into_a_group_that_the_wrapped_optimizer_has_got(rank):
    model = torch.nn.Linear(2, 1)
    optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), sync_every=3)
    plain = torch.optim.SGD([model.weight], 1)
    resumed = DistributedOptimizer(plain, sync_every=3)
    plain.add_param_group({"params": [model.bias]})
    model(torch.eye(2)[rank]).backward()
    before = model.weight.detach().clone()
    optimizer.step()
    state = optimizer.state_dict()
    groups = [state["param_groups"][0] | {"params": [index]} for index in range(2)]
    resumed.load_state_dict(state | {"param_groups": groups})
    resumed.synchronize()
    torch.testing.assert_close(model.weight, before - 1)

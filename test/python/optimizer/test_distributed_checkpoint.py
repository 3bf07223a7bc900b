"""DistributedOptimizer with torch.distributed.checkpoint, in each way that people call it."""

import copy
import os
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from support.reference import assert_same_on_all_ranks, bits, everyones
from support.training import (
    OPS,
    Network,
    Simulation,
    adam,
    assert_close,
    collectives_so_far,
    nesterov,
    on_the_first_only,
    prepare,
    train,
)
from torch_adasum import DistributedOptimizer
from torch_adasum._group.store_server import serve_store

pytestmark = pytest.mark.transports("shared")


@pytest.fixture
def folder(tmp_path):
    return str(tmp_path / "checkpoint")


class ByName:
    """As torch's tutorial has it."""

    def __init__(self, model, optimizer, **options):
        self.pair, self.options = (model, optimizer), StateDictOptions(**options)

    def state_dict(self):
        return dict(
            zip(["model", "optim"], get_state_dict(*self.pair, options=self.options), strict=True)
        )

    def load_state_dict(self, state):
        set_state_dict(
            *self.pair,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
            options=self.options,
        )


class ByIndex:
    def __init__(self, model, optimizer):
        self.parts = {"model": model, "optim": optimizer}

    def state_dict(self):
        return {name: each.state_dict() for name, each in self.parts.items()}

    def load_state_dict(self, state):
        for name, each in self.parts.items():
            each.load_state_dict(state[name])


FORMS = {
    "by name": lambda *pair: {"app": ByName(*pair)},
    "flat": lambda *pair: {"app": ByName(*pair, flatten_optimizer_state_dict=True)},
    "by index": lambda *pair: {"app": ByIndex(*pair)},
    "objects": lambda model, optimizer: {"model": model, "optim": optimizer},
}


def fresh(op="adasum", **arguments):
    return prepare(op, model=Network(seed=1), **arguments)[:2]


def assert_go_on_alike(original, resumed):
    for pair in original, resumed:
        train(*pair, range(10, 15))
    original[1].synchronize()
    resumed[1].synchronize()
    assert list(map(bits, resumed[0].parameters())) == list(map(bits, original[0].parameters()))
    assert_same_on_all_ranks(*resumed[0].parameters())


def assert_holds_rank_0s(folder, model, nested):
    state = {name: torch.zeros_like(each) for name, each in model.state_dict().items()}
    dcp.load(nested(state), checkpoint_id=folder)
    assert (
        list(map(bits, state.values())) == everyones([*map(bits, model.state_dict().values())])[0]
    )


def two_weights(make, **arguments):
    model = nn.ParameterList([torch.zeros(2)])
    return model, DistributedOptimizer(make(model.parameters(), lr=1), **arguments)


def step_along_own_axis(model, optimizer):
    model[0].grad = -torch.eye(2)[dist.get_rank()]
    optimizer.step()


@pytest.mark.ranks(2)
def test_moments_of_different_ranks_are_not_mixed(folder):
    pair = two_weights(torch.optim.Adam)
    step_along_own_axis(*pair)
    dcp.save({"app": ByName(*pair)}, checkpoint_id=folder)
    model, optimizer = two_weights(torch.optim.Adam)
    dcp.load({"app": ByName(model, optimizer)}, checkpoint_id=folder)
    step_along_own_axis(model, optimizer)
    assert model[0].tolist() == pytest.approx([2, 2])


@pytest.mark.ranks(2)
def test_pending_steps_survive_get_and_set_state_dict():
    pair = two_weights(torch.optim.SGD, sync_every=2)
    step_along_own_axis(*pair)
    model, optimizer = two_weights(torch.optim.SGD, sync_every=2)
    ByName(model, optimizer).load_state_dict(ByName(*pair).state_dict())
    for _ in range(3):
        step_along_own_axis(model, optimizer)
    assert model[0].tolist() == [4, 4]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("op", "sync_every", "outer", "steps"),
    [
        ("adasum", 1, None, 2),
        ("adasum", 1, None, 0),
        ("adasum", 3, nesterov, 6),
        ("adasum", 3, adam, 4),
        ("avg", 1, None, 2),
        ("avg", 3, None, 4),
    ],
)
def test_resuming_continues_bit_for_bit(folder, form, op, sync_every, outer, steps):
    warnings.filterwarnings("error", "adasum")
    original = prepare(op, sync_every=sync_every, outer=outer)[:2]
    train(*original, range(steps))
    dcp.save(FORMS[form](*original), checkpoint_id=folder)
    new, used = (fresh(op, sync_every=sync_every, outer=outer) for _ in range(2))
    train(*used, range(5))
    for resumed in new, used:
        dcp.load(FORMS[form](*resumed), checkpoint_id=folder)
        assert_go_on_alike(copy.deepcopy(original), resumed)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("form", [ByName, ByIndex])
def test_dicts_that_the_user_gets_and_sets(folder, form):
    original, resumed = prepare(sync_every=2)[:2], fresh(sync_every=2)
    train(*original, range(3))
    state = form(*original).state_dict()
    keys = list(state["optim"])
    dcp.save(state, checkpoint_id=folder)
    assert list(state["optim"]) == keys

    state = form(*resumed).state_dict()
    dcp.load(state, checkpoint_id=folder)
    form(*resumed).load_state_dict(state)
    assert_go_on_alike(original, resumed)


@pytest.mark.ranks(2, limit=200)  # a new process loads torch
@pytest.mark.parametrize("kind", ["thread", "process"])
def test_training_goes_on_during_an_async_save(folder, kind, rank):
    # Left to itself, torch picks a port seconds before the saving process listens on it.
    server = serve_store("127.0.0.1") if rank == 0 else None
    dist.broadcast_object_list(ports := [server and str(server.port)])
    os.environ.update(DCP_USE_PREFIX_STORE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=ports[0])
    original, resumed = (make(sync_every=2, outer=nesterov)[:2] for make in (prepare, fresh))
    train(*original, range(3))
    at_the_save = copy.deepcopy(original)
    saving = dcp.async_save(
        {"app": ByName(*original)},
        checkpoint_id=folder,
        process_group=dist.new_group(),
        async_checkpointer_type=AsyncCheckpointerType(kind),
    )
    train(*original, range(3, 6))
    saving.result()
    dcp.load({"app": ByName(*resumed)}, checkpoint_id=folder)
    assert_go_on_alike(copy.deepcopy(at_the_save), resumed)
    assert_holds_rank_0s(folder, at_the_save[0], lambda model: {"app": {"model": model}})


@pytest.mark.ranks(2)
def test_getting_the_state_before_the_first_step_has_no_effect(rank):
    model, optimizer, simulation = prepare(sync_every=2)
    before = collectives_so_far()
    if rank == 0:
        assert get_optimizer_state_dict(model, optimizer)["state"]["gain"]["exp_avg"] == 0
    assert collectives_so_far() == before
    train(model, optimizer, range(4), simulation)
    simulation.check(model)


def save_and_return_states(folder, steps):
    model, optimizer, _ = prepare(sync_every=2)
    train(model, optimizer, range(steps))
    dcp.save({"app": ByName(model, optimizer)}, checkpoint_id=folder)
    torch.save(ByIndex(model, optimizer).state_dict(), f"{folder}/{dist.get_rank()}.pt")


def resume_both_ways(folder, before):
    from_dcp, from_file = fresh(sync_every=2), fresh(sync_every=2)
    dcp.load({"app": ByName(*from_dcp)}, checkpoint_id=folder)
    ByIndex(*from_file).load_state_dict(torch.load(f"{folder}/{dist.get_rank() % before}.pt"))
    assert_go_on_alike(from_file, from_dcp)


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 2), (1, 2), (2, 1)])
@pytest.mark.parametrize("steps", [2, 3])
def test_on_another_number_of_ranks_each_takes_a_whole_state(workers, folder, before, after, steps):
    workers.run(before, save_and_return_states, {"folder": folder, "steps": steps})
    workers.run(after, resume_both_ways, {"folder": folder, "before": before})


@pytest.mark.ranks(2)
def test_a_plain_optimizer_gets_rank_0s_whole_state(folder):
    save_and_return_states(folder, 2)
    model = Network(seed=1)
    plain = adam(model.parameters())
    dcp.load({"app": ByName(model, plain)}, checkpoint_id=folder)
    expected = torch.load(f"{folder}/0.pt")["optim"]["state"]
    torch.testing.assert_close(plain.state_dict()["state"], expected, rtol=0, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("form", ["by name", "objects"])
def test_resuming_from_a_plain_optimizer(folder, form):
    model = Network()
    plain = adam(model.parameters())
    model(0, 0).backward()
    plain.step()
    dcp.save(FORMS[form](model, plain), checkpoint_id=folder)
    simulation = Simulation(model, adam)
    for each in simulation.optimizers:
        each.load_state_dict(copy.deepcopy(plain.state_dict()))

    resumed = fresh()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "adasum")
        dcp.load(FORMS[form](*resumed), checkpoint_id=folder)
    train(*resumed, range(2), simulation)
    simulation.check(resumed[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("steps", [2, 3])
def test_a_checkpoint_converted_to_one_file(folder, rank, steps):
    original, resumed = prepare(sync_every=2)[:2], fresh(sync_every=2)
    train(*original, range(steps))
    dcp.save({"app": ByName(*original)}, checkpoint_id=folder)
    dcp_to_torch_save(folder, f"{folder}/{rank}.pt")
    ByName(*resumed).load_state_dict(torch.load(f"{folder}/{rank}.pt")["app"])
    assert_go_on_alike(original, resumed)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("steps", [2, 3])
def test_a_full_state_from_rank_0_gives_equal_replicas(rank, steps):
    original, resumed, expected = (fresh(sync_every=2, outer=nesterov) for _ in range(3))
    train(*original, range(steps))
    state = ByName(*original, full_state_dict=True, cpu_offload=True).state_dict()
    given = copy.deepcopy(state) if rank == 0 else {"model": {}, "optim": {}}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(resumed[0], given["model"], options=options)
    set_optimizer_state_dict(*resumed, given["optim"], options=options)

    box = [ByIndex(*original).state_dict()]
    dist.broadcast_object_list(box)
    ByIndex(*expected).load_state_dict(copy.deepcopy(box[0]))
    assert_go_on_alike(expected, resumed)


@pytest.mark.ranks(2)
def test_several_optimizers_of_which_one_is_sharded(rank, folder):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))
        fully_shard(model[1], mesh=init_device_mesh("cpu", (2,)))
        first, sharded, last = (adam(each.parameters()) for each in model)
        return model, [DistributedOptimizer(first), sharded, DistributedOptimizer(last, OPS["avg"])]

    def step(model, optimizers):
        model.zero_grad()
        model(torch.eye(3)[rank : rank + 1]).square().sum().backward()
        for each in optimizers:
            each.step()
        return bits(model(torch.eye(3)))

    original, resumed = make(), make()
    step(*original)
    dcp.save({"app": ByName(*original)}, checkpoint_id=folder)
    dcp.load({"app": ByName(*resumed)}, checkpoint_id=folder)
    assert [step(*resumed) for _ in range(2)] == [step(*original) for _ in range(2)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("form", FORMS)
def test_ranks_may_have_state_for_different_layers(rank, folder, form):
    original, resumed = prepare()[:2], fresh()
    original[0](rank, 0, use_extra=rank == 1).backward()
    original[1].step()
    resumed[0](rank, 0, use_extra=rank == 0).backward()
    resumed[1].step()
    dcp.save(FORMS[form](*original), checkpoint_id=folder)
    dcp.load(FORMS[form](*resumed), checkpoint_id=folder)
    assert_go_on_alike(original, resumed)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("op", "sync_every", "outer", "message"),
    [
        ("adasum", 2, None, "holds an outer optimizer's"),
        ("adasum", 2, on_the_first_only, r"groups of sizes \[7\], but here of \[1\]"),
        ("avg", 1, None, "never reduced"),
    ],
)
def test_a_refused_load_changes_nothing(folder, form, op, sync_every, outer, message):
    saved = prepare(sync_every=2, outer=nesterov)[:2]
    train(*saved, range(3))
    dcp.save(FORMS[form](*saved), checkpoint_id=folder)
    model, optimizer = fresh(op, sync_every=sync_every, outer=outer)
    train(model, optimizer, range(5, 7))
    untouched = copy.deepcopy((model, optimizer))
    with pytest.raises(dcp.CheckpointException, match=message):
        dcp.load(FORMS[form](model, optimizer), checkpoint_id=folder)
    assert_go_on_alike(untouched, (model, optimizer))


@pytest.mark.ranks(2)
def test_the_model_alone_can_be_read(folder):
    model, optimizer, _ = prepare()
    train(model, optimizer, range(2))
    dcp.save(FORMS["objects"](model, optimizer), checkpoint_id=folder)
    other = Network(seed=1)
    dcp.load({"model": other}, checkpoint_id=folder)
    assert_close(other, model, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("saved", "loaded"), [("objects", ByName), ("by name", None)])
def test_a_state_may_be_loaded_in_the_other_form(folder, saved, loaded):
    def make(seed):
        model = Network(seed)
        model.early_alias = model.gain
        return prepare(model=model, sync_every=2, outer=nesterov)[:2]

    original, resumed = make(0), make(1)
    train(*original, range(3))
    objects = [FORMS["objects"](*pair) for pair in (original, resumed)]
    dcp.save(objects[0] if loaded else ByName(*original).state_dict(), checkpoint_id=folder)
    state = ByName(*resumed).state_dict() if loaded else objects[1]
    dcp.load(state, checkpoint_id=folder)
    if loaded:
        ByName(*resumed).load_state_dict(state)
    assert_go_on_alike(original, resumed)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("form", ["by name", "flat"])
def test_by_name_the_optimizers_may_list_parameters_in_another_order(folder, form):
    def backwards(make):
        return lambda parameters: make(list(parameters)[::-1])

    original = prepare(sync_every=2, outer=nesterov)[:2]
    resumed = fresh(make=backwards(adam), sync_every=2, outer=backwards(nesterov))
    train(*original, range(3))
    dcp.save(FORMS[form](*original), checkpoint_id=folder)
    dcp.load(FORMS[form](*resumed), checkpoint_id=folder)
    for pair in original, resumed:
        train(*pair, range(3))
    assert_close(resumed[0], original[0])  # the order of layers changes the rounding


@pytest.mark.ranks(2)
def test_saving_without_collectives(folder):
    original, resumed = prepare()[:2], fresh()
    train(*original, range(2))
    dcp.save(FORMS["objects"](*original), checkpoint_id=folder, use_collectives=False)
    dist.barrier()
    dcp.load(FORMS["objects"](*resumed), checkpoint_id=folder)
    assert_go_on_alike(original, resumed)


@pytest.mark.ranks(2)
def test_a_shared_state_that_holds_numbers_and_lists(rank, folder):
    def make():
        return fresh("avg", make=lambda each: torch.optim.LBFGS(each, 0.1, max_iter=3))

    def step(model, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = model(rank, 0)
            loss.backward()
            return loss

        return optimizer.step(closure).item()

    original, resumed = make(), make()
    for model, _ in original, resumed:
        model.to(memory_format=torch.contiguous_format)
    step(*original)
    dcp.save(FORMS["objects"](*original), checkpoint_id=folder)
    dcp.load(FORMS["objects"](*resumed), checkpoint_id=folder)
    assert [step(*resumed) for _ in range(2)] == [step(*original) for _ in range(2)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("form", ["objects", "by name"])
def test_the_outer_optimizer_may_be_listed_too(folder, form):
    def make():
        model = Network()
        outer = nesterov(model.parameters())
        optimizer = DistributedOptimizer(adam(model.parameters()), outer_optimizer=outer)
        if form == "objects":
            return (model, optimizer), {"model": model, "optimizer": optimizer, "outer": outer}
        return (model, optimizer), {"app": ByName(model, [optimizer, outer])}

    (original, saved), (resumed, loaded) = make(), make()
    train(*original, range(2))
    dcp.save(saved, checkpoint_id=folder)
    dcp.load(loaded, checkpoint_id=folder)
    assert_go_on_alike(original, resumed)


@pytest.mark.ranks(2)
def test_the_outer_optimizer_can_still_be_reset():
    model, optimizer, _ = prepare(outer=nesterov)
    empty = optimizer._replicas.outer.state_dict()
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, range(2))
    optimizer._replicas.outer.load_state_dict(empty)
    assert optimizer.state_dict()["adasum"]["outer"]["state"] == {}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("saved", ["with its optimizer", "alone", "as a copy, with a planner"])
def test_a_save_between_reductions_holds_one_whole_model(rank, folder, saved):
    model = Network()
    for index in range(6):
        model.register_buffer(f"buffer{index}", torch.full((3,), rank))
    model, optimizer, _ = prepare(model=model, sync_every=3)
    train(model, optimizer, range(4))
    state, planner = {"model": model}, None
    if saved == "with its optimizer":
        state["optimizer"] = optimizer
    elif saved != "alone":
        state, planner = {"model": copy.deepcopy(model.state_dict())}, dcp.DefaultSavePlanner()
    dcp.save(state, checkpoint_id=folder, planner=planner)
    assert_holds_rank_0s(folder, model, lambda model: {"model": model})

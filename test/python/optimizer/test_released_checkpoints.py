"""What a release has stored opens whole, and training goes on to the weights that it reached."""

import io
import pickletools
import pkgutil
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import set_state_dict

import torch_adasum as adasum
from optimizer.released_checkpoints import (
    AFTER,
    LOCAL_RUNS,
    SYNC_EVERY,
    by_name,
    distributed_checkpoints,
    local_run,
    new_optimizer,
    path_of,
    train_parameters,
    train_under_ddp,
)

RELEASES = sorted(Path(__file__).with_name("released").iterdir())

FROM_FORMAT_2 = [each for each in RELEASES if each.name != "81866ef"]

pytestmark = pytest.mark.transports("shared")


def for_each(releases):
    return pytest.mark.parametrize("release", releases, ids=lambda path: path.name)


def assert_final(weights, release, name):
    expected = torch.load(path_of(release, "final"))[name]
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-12)


@for_each(RELEASES)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", SYNC_EVERY)
def test_an_optimizers_state(release, name):
    weights, state = torch.load(path_of(release, name))
    assert state["adasum"]["local_steps"] == (name == "pending")
    parameters = list(map(nn.Parameter, weights))
    optimizer = new_optimizer(parameters, sync_every=SYNC_EVERY[name])
    optimizer.load_state_dict(state)
    assert_final(train_parameters(parameters, optimizer, AFTER), release, name)


@for_each(RELEASES)
@pytest.mark.ranks(2)
def test_a_distributed_checkpoint(release):
    for name, model, optimizer in distributed_checkpoints():
        dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=release / name)
        assert_final(train_parameters(model, optimizer, AFTER), release, name)


@for_each(RELEASES)
@pytest.mark.ranks(2)
def test_a_whole_pickled_optimizer(release):
    parameters, optimizer = torch.load(path_of(release, "whole"), weights_only=False)
    assert optimizer.insight().keys() == set(parameters)
    assert_final(train_parameters(parameters, optimizer, AFTER), release, "whole")


@for_each(RELEASES)
@pytest.mark.ranks(2)
def test_a_pickled_hook_state(release):
    with torch.serialization.safe_globals([adasum.HookState]):
        state = torch.load(path_of(release, "hook_state"))
    assert_final(train_under_ddp(state, adasum.adasum_hook), release, "hook_state")
    assert len(state.insight()) == 2


def assert_holds(state, stored):
    """A later format may have more fields."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"version"}:
            assert_holds(state[key], stored[key])
    elif isinstance(stored, torch.Tensor):
        torch.testing.assert_close(state, stored, rtol=0, atol=0)
    else:
        assert state == stored


@for_each(FROM_FORMAT_2)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", LOCAL_RUNS)
@pytest.mark.parametrize("form", ["files", "distributed", "distributed by name"])
def test_all_of_a_ranks_state_comes_back(release, name, form):
    weights, stored = torch.load(path_of(release, name))
    assert stored["adasum"]["local_steps"] == name.endswith("pending")
    assert bool(stored["adasum"]["outer"]) == name.startswith("outer")
    model, optimizer = local_run(name)
    if form == "files":
        model.load_state_dict(weights)
        optimizer.load_state_dict(torch.load(path_of(release, name))[1])
    elif form == "distributed":
        dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=release / name)
    else:
        state = by_name(model, optimizer)
        dcp.load(state, checkpoint_id=release / f"{name}-by-name")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    assert_holds(model.state_dict(), weights)
    assert_holds(optimizer.state_dict(), stored)
    assert_final(train_parameters(model, optimizer, AFTER), release, name)


def our_globals(file):
    with zipfile.ZipFile(file) as archive:
        (name,) = [each for each in archive.namelist() if each.endswith("data.pkl")]
        steps = pickletools.genops(archive.read(name))
    return {text for code, text, _ in steps if code.name == "GLOBAL" and "adasum" in text}


@for_each(RELEASES)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["whole", "hook_state", "names"])
def test_pickles_keep_the_names_that_users_have_allowed_for_weights_only(release, name):
    again = io.BytesIO()
    torch.save(torch.load(path_of(release, name), weights_only=False), again)
    assert set() != our_globals(again) <= our_globals(path_of(release, name))
    for each in our_globals(path_of(release, name)) - {"torch_adasum._collectives ADASUM"}:
        allowed = pkgutil.resolve_name(each.replace(" ", ":"))
        assert f"{allowed.__module__} {allowed.__qualname__}" == each

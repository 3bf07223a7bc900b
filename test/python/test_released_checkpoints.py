"""What a release has stored opens whole, and training goes on to the weights that it reached."""

import io
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import torch_adasum as adasum
from released_checkpoints import (
    AFTER,
    SYNC_EVERY,
    distributed_checkpoints,
    new_optimizer,
    path_of,
    train_parameters,
    train_under_ddp,
)

RELEASES = sorted(Path(__file__).with_name("released").iterdir())

pytestmark = [
    pytest.mark.transports("shared"),
    pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name),
]


def assert_final(weights, release, name):
    expected = torch.load(path_of(release, "final"))[name]
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-12)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", SYNC_EVERY)
def test_an_optimizers_state(release, name):
    weights, state = torch.load(path_of(release, name))
    assert state["adasum"]["local_steps"] == (name == "pending")
    parameters = list(map(nn.Parameter, weights))
    optimizer = new_optimizer(parameters, sync_every=SYNC_EVERY[name])
    optimizer.load_state_dict(state)
    assert_final(train_parameters(parameters, optimizer, AFTER), release, name)


@pytest.mark.ranks(2)
def test_a_distributed_checkpoint(release):
    for name, model, optimizer in distributed_checkpoints():
        dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=release / name)
        assert_final(train_parameters(model, optimizer, AFTER), release, name)


@pytest.mark.ranks(2)
def test_a_whole_pickled_optimizer(release):
    parameters, optimizer = torch.load(path_of(release, "whole"), weights_only=False)
    assert optimizer.insight().keys() == set(parameters)
    assert_final(train_parameters(parameters, optimizer, AFTER), release, "whole")


@pytest.mark.ranks(2)
def test_a_pickled_hook_state(release):
    with torch.serialization.safe_globals([adasum.HookState]):
        state = torch.load(path_of(release, "hook_state"))
    assert_final(train_under_ddp(state, adasum.adasum_hook), release, "hook_state")
    assert len(state.insight()) == 2


def our_globals(file):
    with zipfile.ZipFile(file) as archive:
        (name,) = [each for each in archive.namelist() if each.endswith("data.pkl")]
        steps = pickletools.genops(archive.read(name))
    return {text for code, text, _ in steps if code.name == "GLOBAL" and "adasum" in text}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["whole", "hook_state", "names"])
def test_pickles_keep_the_names_that_users_have_allowed_for_weights_only(release, name):
    again = io.BytesIO()
    torch.save(torch.load(path_of(release, name), weights_only=False), again)
    assert our_globals(again) == our_globals(path_of(release, name)) != set()

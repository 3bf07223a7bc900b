import os
import warnings

import numpy
import pytest
import torch
import torch.distributed as dist

from support import reference
from torch_adasum import ADASUM, DistributedOptimizer, Options, attach
from torch_adasum._group import connection
from torch_adasum._options import resolve

pytestmark = pytest.mark.transports("shared")


@pytest.mark.parametrize(
    ("field", "text", "expected"),
    [
        ("algorithm", " Ring ", "ring"),
        ("algorithm", "", "tree"),
        ("transport", "GLOO\n", "gloo"),
        ("transport", "  ", "auto"),
        ("ranks_per_node", " 8", 8),
        *[("blocking_wait", text, True) for text in ("1", "True", " ON", "yes")],
        *[("blocking_wait", text, False) for text in ("0", "FALSE", "off ", "No", "")],
    ],
)
def test_values_as_people_type_them(monkeypatch, field, text, expected):
    assert getattr(resolve(Options(**{field: text})), field) == expected
    monkeypatch.setenv(f"ADASUM_{field.upper()}", text)
    assert getattr(resolve(Options()), field) == expected


@pytest.mark.ranks(2)
@pytest.mark.parametrize("two", [" 2", numpy.int64(2)])
def test_counts_from_a_command_line_or_a_sweep(two):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    attachment = attach(model, torch.optim.SGD(model.parameters()), tuned_for=two)
    assert attachment.stats()["adasum/effective_ranks"] == 2

    optimizer = DistributedOptimizer(torch.optim.SGD([torch.ones(1)]), sync_every=two)
    reductions = []
    optimizer.register_reduction_hook(reductions.append)
    for _ in range(4):
        optimizer.step()
    assert len(reductions) == 2


@pytest.mark.parametrize(
    ("field", "text", "choices"),
    [
        ("algorithm", "rings", "tree, ring, hierarchical"),
        ("blocking_wait", "2", "1, 0, true, false, on, off, yes, no"),
        ("ranks_per_node", "0", "whole number from 1"),
        ("ranks_per_node", "2.5", "whole number from 1"),
    ],
)
def test_a_bad_value_names_the_setting_and_its_choices(monkeypatch, field, text, choices):
    with pytest.raises(ValueError, match=f"{field} is '{text}'.*{choices}"):
        Options(**{field: text})
    monkeypatch.setenv(f"ADASUM_{field.upper()}", text)
    with pytest.raises(ValueError, match=f"ADASUM_{field.upper()} is '{text}'.*{choices}"):
        resolve(Options())


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("ADASUM_ALGORITM", "ADASUM_ALGORITHM"),
        ("adasum_transport", "ADASUM_TRANSPORT"),
        ("ADSUM_WATCHDOG", "ADASUM_WATCHDOG"),
        ("ADASUM_SHM", "ADASUM_SHARED_MEMORY"),
        ("TORCH_ADASUM_BLOCKING_WAIT", "ADASUM_BLOCKING_WAIT"),
        ("ADASUM-RANKS-PER-NODE", "ADASUM_RANKS_PER_NODE"),
    ],
)
def test_a_misspelt_variable_is_reported_with_the_nearest_right_one(monkeypatch, name, meant):
    for innocent in "ADAM_BETA", "ADASUM_BUILD_DIR", "MY_ADASUM_RUN":
        monkeypatch.setenv(innocent, "1")
    monkeypatch.setenv(name, "1")
    with pytest.warns(UserWarning, match=f"'{name}' is ignored; did you mean {meant}") as caught:
        resolve(Options())
    assert len(caught) == 1


@pytest.mark.parametrize("name", ["ADASUM_TIMEOUT", "ADASUM_DEBUG"])
def test_one_that_is_near_none_is_reported_with_all(monkeypatch, name):
    monkeypatch.setenv(name, "1")
    with pytest.warns(UserWarning, match=f"'{name}' is ignored; ours are ADASUM_ALGORITHM, "):
        resolve(Options())


def test_a_field_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("ADASUM_BLOCKING_WAIT", "1")
    assert resolve(Options(blocking_wait=False)).blocking_wait is False


@pytest.mark.ranks(4, algorithm="ring")
def test_a_subgroup_inherits_the_worlds_options_unless_given_its_own(rank, size):
    inputs = reference.gradients(size, 100)
    for options, expected in [(None, reference.ring), (Options(), reference.tree)]:
        tensor = inputs[rank].clone()
        dist.all_reduce(tensor, op=ADASUM, group=dist.new_group(pg_options=options))
        reference.assert_adasum(tensor, inputs, expected(inputs))


@pytest.mark.ranks(3, backend="gloo")
def test_ranks_must_share_their_settings(rank):
    os.environ["ADASUM_ALGORITHM"] = "ring" if rank == 1 else ""
    message = r"same algorithm, but it is tree on ranks \[0, 2\]; ring on ranks \[1\]"
    with pytest.raises(ValueError, match=message):
        dist.new_group(backend="adasum")


@pytest.mark.ranks(1)
def test_options_of_another_type_are_refused():
    with pytest.raises(TypeError, match=r"must be a torch_adasum\.Options, not dict"):
        dist.new_group(pg_options={"algorithm": "ring"})


@pytest.mark.ranks(1)
@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine with no GPU")
def test_nccl_cannot_be_demanded_without_a_gpu():
    with pytest.raises(ValueError, match="no GPU"):
        dist.new_group(pg_options=Options(transport="nccl"))


@pytest.mark.ranks(2)
def test_hierarchical_on_one_node_warns_once_that_it_is_a_mean(rank):
    connection._warned_of_single_node = False
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        groups = [dist.new_group(pg_options=Options(algorithm="hierarchical")) for _ in range(2)]
    assert sum("plain mean" in str(each.message) for each in caught) == (rank == 0)
    tensor = torch.tensor([1.0, rank])
    dist.all_reduce(tensor, op=ADASUM, group=groups[0])
    assert tensor.tolist() == [1, 0.5]


@pytest.mark.ranks(5)
def test_nodes_are_found_by_host_and_need_not_be_consecutive(rank, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "babac"[rank])
        group = dist.new_group(pg_options=Options(algorithm="hierarchical"))
    inputs = reference.gradients(size, 100_000, torch.float64)
    tensor = inputs[rank].clone()
    dist.all_reduce(tensor, op=ADASUM, group=group)
    means = [(inputs[0] + inputs[2]) / 2, (inputs[1] + inputs[3]) / 2, inputs[4]]
    reference.assert_adasum(tensor, means)


@pytest.mark.ranks(2)
@pytest.mark.transports("shared")
def test_releases_that_cannot_work_together_say_so(rank):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(connection, "_PROTOCOL", rank)
        with pytest.raises(ValueError, match="same protocol version"):
            dist.new_group()

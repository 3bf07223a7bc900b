"""A backend goes on with other members and connections."""

import pytest
import torch
import torch.distributed as dist

from reference import assert_adasum, gradients
from test_resources import our_threads
from test_waiting import barrier_within, store
from torch_adasum import ADASUM
from torch_adasum._group.creation import replace_members
from torch_adasum._group.registry import backend_of

pytestmark = pytest.mark.transports("shared", "gloo")


def replace(backend, members, rank):
    replace_members(backend, dist.PrefixStore(str(members), store()), members.index(rank), members)


def assert_reduces(backend, rank, members):
    inputs = gradients(max(members) + 1, 100_000)
    tensor, total = inputs[rank].clone(), torch.tensor([rank])
    backend.grouped_all_reduce([tensor], ADASUM).wait()
    assert_adasum(tensor, [inputs[each] for each in members])
    backend.allreduce([total]).wait()
    assert total.item() == sum(members)


@pytest.mark.ranks(3)
def test_a_backend_shrinks_after_a_failure_and_grows_again(rank):
    if torch.__version__ < "2.14":
        pytest.skip("torch keeps a backend's rank and size constant before 2.14")
    backend = backend_of(None)
    assert_reduces(backend, rank, [0, 1, 2])
    if rank != 0:
        with pytest.raises(dist.DistBackendError, match="failed"):
            barrier_within(0.2)
        replace(backend, [2, 1], rank)
        assert (backend.rank(), backend.size()) == (2 - rank, 2)
        assert_reduces(backend, rank, [2, 1])
    replace(backend, [0, 1, 2], rank)
    assert_reduces(backend, rank, [0, 1, 2])


@pytest.mark.ranks(2)
def test_unfinished_calls_fail_and_the_old_threads_end(rank):
    backend = backend_of(None)
    unfinished = dist.irecv(torch.ones(1))
    replace(backend, [0, 1], rank)
    with pytest.raises(dist.DistBackendError, match="members were replaced"):
        unfinished.wait()
    assert set(our_threads()) <= {"adasum-watchdog"}
    assert_reduces(backend, rank, [0, 1])

    backend.shutdown()
    with pytest.raises(dist.DistBackendError, match="destroyed"):
        replace(backend, [0, 1], rank)

import os
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from reference import FLOATING, assert_adasum, bits, everyones, gradients
from torch_adasum import ADASUM, Options, grouped_all_reduce

pytestmark = pytest.mark.transports("gloo")


def segment_files():
    files = Path("/proc/self/fd").iterdir()
    return [each for each in files if "memfd:adasum" in str(each.resolve())]


def segments():
    """The memory behind each segment that this process has open."""
    assert Path("/proc/self/maps").read_text().count("memfd:adasum") == len(segment_files())
    return [512 * each.stat().st_blocks for each in segment_files()]


def sharing():
    return dist.new_group(pg_options=Options(shared_memory=True))


def assert_same_bits_as_over_sockets(group, rank, size):
    for dtype in FLOATING:
        lengths = (3, 1_000_001, 0, 700_000, 17_000, 100_000)  # two batches in float32
        inputs = [gradients(size, n, dtype, seed=n) for n in lengths]
        for chosen in (inputs, inputs[4:], inputs[:1]):
            results = []
            for each in (None, group):
                tensors = [layer[rank].clone() for layer in chosen]
                grouped_all_reduce(tensors, ADASUM, each)
                results.append([bits(tensor) for tensor in tensors])
            assert results[0] == results[1]
            assert_adasum(tensors[0], chosen[0])


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("limit", [None, 2 << 20, 400 << 10, 4096])
def test_less_memory_means_a_smaller_segment_or_none_and_the_same_bits(rank, size, limit):
    group = sharing()
    assert segments() == [4096]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    dist.barrier()
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit or limits[0], limits[1]))
    try:
        dist.barrier(group)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    most = limit or size * (6 << 20)
    assert most / 2 < segments()[0] <= most
    assert_same_bits_as_over_sockets(group, rank, size)


@pytest.mark.ranks(3)
def test_one_rank_that_cannot_map_the_segment_sends_all_to_gloo(rank, size):
    with pytest.MonkeyPatch.context() as patch:
        if rank == 2:
            patch.setattr(os, "readlink", lambda path: "/dev/null")
        group = sharing()
    assert segments() == []
    assert_same_bits_as_over_sockets(group, rank, size)


@pytest.mark.ranks(5)
def test_each_host_shares_and_gloo_goes_between(rank, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "abbac"[rank])
        group = sharing()
    assert everyones(len(segments())) == [1, 1, 1, 1, 0]
    assert_same_bits_as_over_sockets(group, rank, size)


@pytest.mark.ranks(2)
def test_the_segment_is_private_nameless_and_carries_the_payload(rank):
    def bytes_written():
        return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])

    before = set(os.listdir("/dev/shm"))
    group = sharing()
    (file,) = segment_files()
    assert (file.stat().st_mode & 0o777, file.stat().st_nlink) == (0o600, 0)
    assert set(os.listdir("/dev/shm")) <= before

    for each, through_sockets in [(None, True), (group, False)]:
        begin = bytes_written()
        dist.all_reduce(torch.ones(1_000_000), ADASUM, each)
        assert (bytes_written() - begin > 100_000) == through_sockets
    dist.destroy_process_group(group)
    assert segments() == []

import math
import os
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support.reference import FLOATING, assert_adasum, bits, everyones, gradients
from torch_adasum import ADASUM, Options, grouped_all_reduce
from torch_adasum._group.cgroup import cpu_quota
from torch_adasum.bench import _adasum, _standard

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
    most = limit or size * (7 << 20)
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

    empty = torch.empty
    for name in ["adasum", *(each for each in _standard.COLLECTIVES if each != "barrier")]:
        case = (
            _adasum.case(10**6, empty) if name == "adasum" else _standard.case(name, 10**6, empty)
        )
        for each, through_sockets in [(None, True), (group, False)]:
            begin = bytes_written()
            case.call(each)
            assert (sum(everyones(bytes_written() - begin)) > 100_000) == through_sockets, name
    dist.destroy_process_group(group)
    assert segments() == []


@pytest.mark.parametrize(
    ("cgroups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/job/task", {"job/cpu.max": "200000 100000", "job/task/cpu.max": "max 100000"}, 2),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/outside/the/container",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ("0::/", {}, math.inf),
    ],
)
def test_the_quota_is_the_tightest_of_the_cgroups_above(tmp_path, cgroups, files, cores):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": cgroups, **tree}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path) == cores

"""The simulated GPU shows the faults that it is meant to."""

import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support.gpus import ON_GPU, hold_stream, needs_simulator, use_gpu
from support.launch import python, script

pytestmark = [*ON_GPU, needs_simulator]

ROOT = Path(__file__).parents[3]


@pytest.mark.ranks(1)
def test_a_missing_event_and_an_early_free_give_wrong_results():
    use_gpu()
    tensor, other = torch.zeros(3, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(other):
        hold_stream()
        tensor += 1
        copy = tensor.clone()
    assert tensor.tolist() == [0] * 3
    del tensor
    torch.full((3,), 5.0, device="cuda")
    torch.cuda.synchronize()
    assert copy.tolist() == [6] * 3


@pytest.mark.ranks(1)
def test_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="on the same device"):
        torch.ones(2, device=0) + torch.ones(2, device=1)
    assert torch.arange(4, device=0)[::2].to(1).tolist() == [0, 2]


@pytest.mark.ranks(1)
def test_random_numbers_follow_cudas_generators_and_memory_can_run_out():
    on_cpu, draws = torch.get_rng_state(), []
    for seed in 1, 2, 1:
        torch.cuda.manual_seed(seed)
        draws.append([torch.rand(3, device="cuda").tolist() for _ in range(2)])
    assert draws[0] == draws[2] != draws[1]
    assert draws[0][0] != draws[0][1]
    assert torch.equal(on_cpu, torch.get_rng_state())
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(9 << 30, dtype=torch.uint8, device="cuda")


def both_send_first(rank):
    use_gpu()
    sent, got = torch.ones(1, device="cuda"), torch.zeros(1, device="cuda")
    send, receive = dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, got, 1 - rank)
    dist.batch_isend_irecv([send, receive])[0].wait()
    assert got.item() == 1
    works = dist.batch_isend_irecv([send]) + dist.batch_isend_irecv([receive])
    time.sleep(0.3)
    assert not any(work.is_completed() for work in works)
    dist.distributed_c10d._abort_process_group()
    torch.cuda.synchronize()


def test_sends_block_until_they_are_received(workers):
    workers.run(2, both_send_first, {"rank": None}, backend="nccl")


def test_an_abort_beside_a_thread_inside_nccl_ends_the_process(tmp_path):
    program = """
        import ctypes, torch, torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        tensor = torch.ones(1, device="cuda")
        dist.all_reduce(tensor)
        ctypes.CDLL(None).ncclGroupStart()
        dist.all_reduce(tensor)
        dist.group.WORLD.abort()
    """
    result = python(tmp_path, script(tmp_path, program), check=False)
    assert "ncclCommAbort while another thread is inside" in result.stderr


def test_every_stream_wait_has_its_mutation():
    python(ROOT, "test/simulated_gpu/mutations.py", "--check-list")


@pytest.mark.long
def test_the_hosts_work_for_a_bucket_is_within_its_limits():
    assert "attach" in python(ROOT, "-m", "benchmarks.training.host_work").stdout

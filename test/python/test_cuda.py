"""Needs a GPU. With fewer GPUs than ranks, ranks share them by posing as separate hosts."""

import os
import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import reference
import test_collectives
import test_hook
from launch import script, torchrun
from reference import FLOATING, assert_adasum, assert_same_on_all_ranks, bits, gradients
from torch_adasum import ADASUM, Options, adasum_hook, grouped_all_reduce
from torch_adasum._native import C

pytestmark = [
    pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a GPU"),
    pytest.mark.transports("shared"),
]

# Cycles of a kernel that runs for about a second.
LONG = 2_000_000_000


def use_gpu():
    rank, gpus = dist.get_rank(), torch.cuda.device_count()
    if gpus < 4:
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(rank % gpus)


def check_kernels(lengths):
    for dtype in FLOATING:
        for count in (2, 3, 4, 8):
            inputs = gradients(count, sum(lengths), dtype)
            results = []
            for skew in (0, 1):
                tensors = [torch.cat([each[:skew], each]).cuda()[skew:] for each in inputs]
                probe = C.KernelProbe(tensors, lengths)
                probe.dot_products()
                probe.weighted_sum()
                results.append(tensors[0].cpu())
            assert bits(results[0]) == bits(results[1])
            layers = [each.split(lengths) for each in inputs]
            for result, *each in zip(results[0].split(lengths), *layers, strict=True):
                assert_adasum(result, each)


@pytest.mark.ranks(1)
def test_kernels_match_float64():
    use_gpu()
    check_kernels([3, 0, 1_000_001, 1, 15, 4096, 70_000])


@pytest.mark.ranks(1)
def test_kernels_index_beyond_32_bits():
    use_gpu()
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of GPU memory")
    length = 2**32 + 64
    tensors = [torch.zeros(length, dtype=torch.bfloat16, device="cuda") for _ in range(2)]
    tensors[0][-2] = tensors[1][-2] = tensors[1][-1] = 1
    probe = C.KernelProbe(tensors, [length])
    probe.dot_products()
    probe.weighted_sum()
    assert tensors[0][-3:].tolist() == [0, 1.25, 0.75]
    del probe, tensors
    torch.cuda.empty_cache()


@pytest.mark.ranks(1, 2, 3, 4)
def test_every_algorithm_over_nccl_and_through_the_host(rank, size):
    use_gpu()
    layers = [(0, torch.float32), (5, torch.float64), *[(300_001, dtype) for dtype in FLOATING]]
    inputs = [gradients(size, *layer, seed=i) for i, layer in enumerate(layers)]
    for algorithm, expected in [
        ("tree", reference.tree),
        ("ring", reference.ring),
        ("hierarchical", lambda each: reference.hierarchical(each, 2)),
    ]:
        results = []
        for transport in ("nccl", "gloo"):
            options = Options(algorithm=algorithm, transport=transport, ranks_per_node=2)
            tensors = [each[rank].cuda() for each in inputs]
            grouped_all_reduce(tensors, ADASUM, dist.new_group(pg_options=options))
            for tensor, each in zip(tensors, inputs, strict=True):
                assert_adasum(tensor, each, expected(each), slack=1 if algorithm == "tree" else 3)
            results.append([bits(tensor) for tensor in tensors])
        assert results[0] == results[1]
        assert_same_on_all_ranks(*tensors)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("transport", ["nccl", "gloo"])
def test_standard_calls(rank, size, transport):
    use_gpu()
    group = dist.new_group(pg_options=Options(transport=transport))
    world, dist.group.WORLD = dist.group.WORLD, group
    try:
        calls = {*test_collectives.MOVES, *test_collectives.REDUCTIONS} - {test_collectives.receive}
        for call in sorted(calls, key=lambda call: call.__name__):
            work, outputs, expected = call(lambda tensor: tensor.contiguous().cuda(), rank, size)
            work.wait(timedelta(seconds=60))
            test_collectives.check(work, outputs, expected)
    finally:
        dist.group.WORLD = world
    own, got = torch.tensor([rank], device="cuda"), torch.tensor([-1], device="cuda")
    batch = [
        dist.P2POp(dist.isend, own, 1 - rank, group),
        dist.P2POp(dist.irecv, got, 1 - rank, group),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert got.item() == 1 - rank


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("op", "expected"), [("adasum", [1.25, 0.75]), ("sum", [2, 1])])
def test_stream_order_behind_a_long_kernel(rank, op, expected):
    use_gpu()
    op = ADASUM if op == "adasum" else dist.ReduceOp.SUM
    source, tensor = torch.tensor([1.0, rank], device="cuda"), torch.zeros(2, device="cuda")
    # Connecting, and loading a kernel, block the host the first time.
    dist.all_reduce(tensor, op=op)
    torch.cuda._sleep(1)
    tensor.clone()
    dist.barrier()

    torch.cuda._sleep(LONG)
    tensor.copy_(source)
    work = dist.all_reduce(tensor, op=op, async_op=True)
    work.wait()
    seen = tensor.clone()
    assert not work.is_completed()
    with pytest.raises(dist.DistBackendError, match="did not finish"):
        work.wait(timedelta(milliseconds=10))
    dist.barrier()
    assert work.is_completed()
    assert seen.tolist() == expected


@pytest.mark.ranks(2, blocking_wait=True)
def test_blocking_wait_and_dropped_tensors(rank):
    use_gpu()
    dist.all_reduce(torch.zeros(1_000_000, device="cuda"), op=ADASUM)
    tensor = torch.tensor([1.0, rank], device="cuda").repeat(500_000)
    torch.cuda._sleep(LONG * rank)
    work = dist.all_reduce(tensor, op=ADASUM, async_op=True)
    if rank == 0:
        del work, tensor
        torch.full((1_000_000,), 9.0, device="cuda")
    else:
        work.wait()
        assert work.is_completed()
        assert torch.equal(tensor.cpu(), torch.tensor([1.25, 0.75]).repeat(500_000))


@pytest.mark.ranks(2, 3)
def test_training_with_the_hook(rank, size):
    use_gpu()
    ddp = DistributedDataParallel(test_hook.Network().cuda().double(), bucket_cap_mb=0.4)
    ddp.register_comm_hook(None, adasum_hook)
    for step in range(3):
        batches = [test_hook.batch(peer, step).cuda().double() for peer in range(size)]
        test_hook.check_step(ddp, [[(batch,)] for batch in batches])
    assert_same_on_all_ranks(*ddp.parameters())


@pytest.mark.ranks(2)
def test_ranks_that_disagree_get_an_error(rank):
    use_gpu()
    dist.all_reduce(torch.ones(1, device="cuda"), op=ADASUM)

    def disagree():
        work = dist.all_reduce(torch.ones(100 + rank, device="cuda"), op=ADASUM, async_op=True)
        work.wait(timedelta(seconds=30))

    with pytest.raises(dist.DistBackendError, match="ranks disagree on the shape"):
        disagree()


def test_cpu_work_and_barriers_create_no_context(tmp_path):
    program = """
        import torch, torch.distributed as dist, torch_adasum as adasum
        dist.init_process_group("adasum")
        dist.barrier()
        dist.all_reduce(torch.ones(1), op=adasum.ADASUM)
        assert not torch._C._cuda_hasPrimaryContext(0)
        dist.destroy_process_group()
    """
    torchrun(tmp_path, 2, script(tmp_path, program))


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_kernels_under_compute_sanitizer(tool):
    program = "import test_cuda; test_cuda.check_kernels([3, 0, 9001, 1, 15])"
    subprocess.run(
        [
            "compute-sanitizer",
            "--tool",
            tool,
            "--error-exitcode",
            "1",
            sys.executable,
            "-c",
            program,
        ],
        cwd=Path(__file__).parent,
        # Torch's allocator would hide an overrun inside its larger blocks.
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        timeout=150,
        check=True,
    )

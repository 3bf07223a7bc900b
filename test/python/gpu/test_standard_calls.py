"""The standard calls on CUDA tensors, and what of them reaches NCCL."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from backend import test_collectives
from support.attached import Model, Simulation, attached_ddp, batch
from support.gpus import (
    ON_GPU,
    arriving_late,
    as_world,
    hold_stream,
    needs_simulator,
    simulator,
    slow_side_streams,
    use_gpu,
)
from support.launch import python, script, torchrun
from torch_adasum import ADASUM, DistributedOptimizer, Options
from torch_adasum._group import nccl, registry

pytestmark = [*ON_GPU, pytest.mark.filterwarnings("ignore::FutureWarning")]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("transport", ["nccl", "gloo"])
def test_standard_calls(rank, size, transport):
    use_gpu()
    # Over NCCL, two ranks that both send first wait for each other.
    calls = {*test_collectives.MOVES, *test_collectives.REDUCTIONS} - {test_collectives.receive}
    with as_world(dist.new_group(pg_options=Options(transport=transport))):
        for call in sorted(calls, key=lambda call: call.__name__):
            work, outputs, expected = call(lambda tensor: tensor.contiguous().cuda(), rank, size)
            work.wait(timedelta(seconds=60))
            test_collectives.check(work, outputs, expected)
        own, got = torch.tensor([rank], device="cuda"), torch.tensor([-1], device="cuda")
        batch = [dist.P2POp(dist.isend, own, 1 - rank), dist.P2POp(dist.irecv, got, 1 - rank)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
    assert got.item() == 1 - rank


@pytest.mark.ranks(2, transport="gloo")
def test_through_the_host_an_output_is_written_after_earlier_kernels(rank):
    use_gpu()
    tensor = torch.tensor([1.0, rank], device="cuda")
    hold_stream(0.3 * (rank == 0))
    before = tensor.clone()
    dist.scatter(tensor, [torch.ones_like(tensor)] * 2 if rank else None, 1)
    assert (before.tolist(), tensor.tolist()) == ([1, rank], [1, 1])


@pytest.mark.ranks(2, transport="gloo")
@pytest.mark.parametrize("call", ["all_reduce", "recv"])
def test_through_the_host_a_strided_output_is_final_when_the_call_returns(rank, call):
    use_gpu()
    tensor = arriving_late([[1.0, 7], [rank, 7]])[:, 0]
    with slow_side_streams():
        if call == "all_reduce":
            dist.all_reduce(tensor)
        else:
            dist.send(tensor, 0) if rank else dist.recv(tensor, 1)
        assert tensor.tolist() == ([2, 1] if call == "all_reduce" else [1, 1])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_coalesced_sum_is_nccls_own(rank, device):
    use_gpu()
    tensors = [torch.tensor([1.0, rank], device="cuda") for _ in range(3)]
    if simulator:
        simulator.counts()
    with dist._coalescing_manager(device=device and torch.device(device)):
        for tensor in tensors:
            dist.all_reduce(tensor)
    assert [tensor.tolist() for tensor in tensors] == [[2, 1]] * 3
    if simulator:
        counts = simulator.counts()
        assert (counts["ncclAllReduce"], counts["ncclSend"], counts["NCCL launches"]) == (3, 0, 1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("second", [torch.float32, torch.int64, torch.int16], ids=str)
def test_a_coalesced_sum_takes_any_layouts_and_dtypes(rank, second):
    use_gpu()
    for _ in range(2):
        matrix = torch.tensor([[1.0, 2], [3, 4]], device="cuda")
        tensors = [matrix.mT.contiguous().mT if rank else matrix.clone(), matrix.to(second)[:, 1]]
        hold_stream(0.1 * rank)
        with dist._coalescing_manager(async_ops=True) as manager:
            for tensor in tensors:
                dist.all_reduce(tensor)
        manager.wait()
        assert [tensor.tolist() for tensor in tensors] == [[[2, 4], [6, 8]], [4, 8]]


@needs_simulator
@pytest.mark.ranks(2)
@pytest.mark.parametrize(("given", "expected"), [(None, 3), (5, 5)], ids=["inherited", "given"])
def test_a_split_keeps_nccls_options(given, expected):
    def options(ctas):
        result = dist.ProcessGroupNCCL.Options()
        result.config.max_ctas = ctas
        return result

    use_gpu()
    parent = dist.new_group(pg_options=options(3))
    child = parent.split_group([0, 1], opts=given and options(given), group_name="child")
    simulator.counts()
    child.allreduce([torch.ones(1, device="cuda")]).wait()
    assert simulator.counts()[f"communicators with maxCTAs {expected}"] == 1
    child.shutdown()


@pytest.mark.ranks(2)
def test_options_that_torchs_nccl_has_used_do_not_split_ours_from_it():
    use_gpu()
    options = dist.ProcessGroupNCCL.Options()
    options.split_from = dist.new_group(backend="nccl")._get_backend(torch.device("cuda"))
    options.split_color = 1
    spec = registry.spec_of(registry.backend_of(dist.new_group(pg_options=options)))
    assert nccl._make_backend(dist.HashStore(), spec).options.split_from is None


@needs_simulator
def test_a_build_without_nvcc_passes_standard_calls_to_nccl(tmp_path):
    program = """
        import pytest, torch, torch.distributed as dist, torch_adasum as adasum
        dist.init_process_group("adasum")
        tensor = torch.ones(1, device=dist.get_rank())
        dist.all_reduce(tensor)
        with pytest.raises(RuntimeError, match="has no CUDA support"):
            dist.all_reduce(tensor, op=adasum.ADASUM)
        dist.all_reduce(tensor, async_op=True).wait()
        assert tensor.item() == 4
        dist.destroy_process_group()
    """
    environment = os.environ | {"SIMULATED_GPU_MODULE": "without_cuda"}
    torchrun(tmp_path, 2, script(tmp_path, program), env=environment)


def train_with_half_of_a_group(rank, ours):
    use_gpu()
    for device in "cpu", "cuda":
        total, tensor = torch.ones(1, device=device), torch.tensor([1.0, rank], device=device)
        dist.all_reduce(total)
        assert total.item() == 2
        if device == ours:
            dist.all_reduce(tensor, ADASUM, dist.new_group())
            assert tensor.tolist() == [1.25, 0.75]
    dist.barrier()
    model, optimizer, _ = attached_ddp(Model().cuda())
    model(batch(rank, 0).cuda()).backward()
    optimizer.step()
    Simulation(2).train([0]).check(each.cpu() for each in model.parameters())
    weight = torch.nn.Parameter(torch.zeros(2, device="cuda"))
    weight.grad = -torch.eye(2, device="cuda")[rank]
    DistributedOptimizer(torch.optim.SGD([weight], 1)).step()
    assert weight.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("backend", "ours"),
    [("cpu:adasum,cuda:nccl", "cpu"), ("cpu:gloo,cuda:adasum", "cuda")],
)
def test_a_job_can_adopt_one_half(workers, backend, ours):
    workers.run(2, train_with_half_of_a_group, {"rank": None, "ours": ours}, backend=backend)


def test_the_check_covers_the_gpus(tmp_path):
    environment = os.environ | {"SIMULATED_GPU_COUNT": "2"}
    said = python(tmp_path, "-m", "torch_adasum", "--check", env=environment).stdout
    assert "CUDA tensors: NCCL" in said
    assert "The sum on nccl" in said

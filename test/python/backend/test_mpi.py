"""What is particular to MPI. The rest of the suite runs over it too."""

import os
from pathlib import Path

import pytest
import torch.distributed as dist

from support.launch import mpirun, script
from torch_adasum import Options
from torch_adasum._group import mpi

needs_mpi = pytest.mark.skipif(not mpi.is_built(), reason="this build has no MPI")


@needs_mpi
@pytest.mark.long
def test_the_example_needs_nothing_but_mpirun(tmp_path):
    example = Path(__file__).parents[3] / "examples" / "mpi.py"
    assert "4 ranks: [1.0, 1.0, 1.0, 1.0]" in mpirun(tmp_path, 4, example).stdout


@needs_mpi
@pytest.mark.long
def test_the_benchmark_runs_under_mpirun(tmp_path):
    words = ["-m", "torch_adasum.bench", "-b", "1M", "-n", "1", "--transport", "MPI"]
    size, _, _, algorithm, *_, wrong, _, _ = (
        mpirun(tmp_path, 2, *words).stdout.splitlines()[-1].split()
    )
    assert (size, algorithm, wrong) == ("1048576", "tree", "0")


@needs_mpi
@pytest.mark.parametrize("mpi4py_first", [True, False])
@pytest.mark.long
def test_env_rendezvous_beside_mpi4py(tmp_path, mpi4py_first, port):
    pytest.importorskip("mpi4py")
    program = f"""
        import os, sys, torch, torch.distributed as dist, torch_adasum as adasum
        assert "torch_adasum._mpi" not in sys.modules
        if {mpi4py_first}:
            from mpi4py import MPI
        rank = 1 - int(os.environ["OMPI_COMM_WORLD_RANK"])  # need not be MPI's own
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="{port}")
        dist.init_process_group("adasum", pg_options=adasum.Options(transport="mpi"))
        from mpi4py import MPI
        tensor = torch.tensor([1.0, rank])
        work = dist.all_reduce(tensor, op=adasum.ADASUM, async_op=True)
        total = MPI.COMM_WORLD.allreduce(1)
        work.wait()
        os.write(1, f"{{total}} {{tensor.tolist()}}\\n".encode())
    """
    assert mpirun(tmp_path, 2, script(tmp_path, program)).stdout == "2 [1.25, 0.75]\n" * 2


@needs_mpi
@pytest.mark.parametrize("end", ["os.kill(os.getpid(), 9)", "raise ValueError"])
@pytest.mark.long
def test_a_rank_that_fails_ends_the_job(tmp_path, end):
    program = f"""
        import os, torch, torch.distributed as dist, torch_adasum as adasum
        dist.init_process_group("adasum", "mpi://", pg_options=adasum.Options(transport="mpi"))
        print("started", flush=True)
        dist.barrier()
        if dist.get_rank() == 1:
            {end}
        dist.all_reduce(torch.ones(1), op=adasum.ADASUM)
        print("reduced")
    """
    result = mpirun(tmp_path, 2, script(tmp_path, program), check=False)
    assert result.returncode != 0
    assert "started" in result.stdout
    assert "reduced" not in result.stdout


@pytest.mark.transports("shared")
@pytest.mark.ranks(1)
def test_errors_say_what_to_do():
    assert "OMPI_COMM_WORLD_SIZE" not in os.environ
    if mpi.is_built():
        with pytest.raises(RuntimeError, match=r"no MPI launcher.*mpirun -n 4"):
            dist.new_group(pg_options=Options(transport="mpi"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mpi, "_MODULE", "torch_adasum._absent")
        with pytest.raises(RuntimeError, match=r"(?s)has no MPI.*libopenmpi-dev.*pip install"):
            dist.new_group(pg_options=Options(transport="mpi"))

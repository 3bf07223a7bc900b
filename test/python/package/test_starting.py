"""Starting on other people's machines: the check, the launchers, and half of a group."""

import ctypes
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from backend.test_mpi import needs_mpi
from backend.test_shared_memory import segments
from support.attached import Simulation, attached_ddp, train
from support.launch import is_listening, mpirun, python, script
from torch_adasum import ADASUM, _rebuild
from torch_adasum._cli import check
from torch_adasum._cli import launch as launching
from torch_adasum._group import launchers, mpi, rendezvous, shared_memory
from torch_adasum._group.helper_thread import on_helper
from torch_adasum._group.store_server import serve_store
from torch_adasum.bench import _check

pytestmark = pytest.mark.transports("shared")
CHECK = ["-m", "torch_adasum", "--check"]
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_the_check_alone_starts_ranks_and_reports_on_them(tmp_path):
    said = python(tmp_path, *CHECK, env=os.environ | ON_CPU).stdout
    assert f"built for torch:     {torch.__version__}" in said
    assert f"rank 1: {socket.gethostname()}, CPU" in said
    assert "CPU tensors: shared memory, since all ranks are on one host" in said
    assert re.search(r"Adasum of 4 MiB: right, \S+ ms. The sum on gloo: \S+ ms.\nAll is well", said)


@needs_mpi
def test_the_check_under_mpirun_fails_on_a_misspelt_variable(tmp_path):
    variables = os.environ | ON_CPU | {"ADASUM_TRANSPORT": "mpi", "ADASUM_ALGO": "ring"}
    result = mpirun(tmp_path, 2, *CHECK, env=variables, check=False)
    assert result.returncode == 1
    assert "MPI v" in result.stdout or "MPICH" in result.stdout
    assert "FAILED: the variable 'ADASUM_ALGO' is ignored; did you mean" in result.stdout


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "fault", ["none", "result", "no rank 0", "no rank 1", "no sharing", "misspelt"]
)
def test_the_check_under_sruns_variables_names_what_is_wrong(rank, fault, tmp_path, port):
    dist.barrier()
    dist.destroy_process_group()
    os.environ.update(SLURM_PROCID=str(rank), SLURM_STEP_NUM_TASKS="2", SLURM_LOCALID=str(rank))
    os.environ.update(SLURM_STEP_NODELIST="127.0.0.[1-2]", MASTER_PORT=str(port), PMI_RANK="0")
    os.environ.update(PMI_SIZE="2", PATH=str(tmp_path))  # which has no scontrol
    if fault == f"no rank {rank}":
        return
    if (fault, rank) == ("misspelt", 1):
        os.environ["ADASUM_RING"] = "1"
    lines = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdout", SimpleNamespace(write=lines.append, flush=lambda: None))
        patch.setattr(sys, "stderr", sys.stdout)
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr(dist.distributed_c10d, "_unpickler", None)  # nothing may be unpickled
        if fault == "result":
            patch.setattr(_check, "expected", lambda _, inputs, nodes: sum(inputs).double())
        if fault == "no sharing":
            patch.setattr(os, "readlink", lambda _: "another file")
        status = check.check(timedelta(seconds=1 if "no rank" in fault else 50))
    expected = {
        "none": (0, "2, from SLURM_STEP_NUM_TASKS"),
        "result": (1, "FAILED: Adasum on cpu got"),
        "no rank 0": (1, "rank 0 did not come within 0:00:01"),
        "no rank 1": (1, "ranks [1] did not join within 0:00:01"),
        "misspelt": (1, "FAILED: on ranks [1], the variable 'ADASUM_RING'"),
        "no sharing": (0, "cannot share memory: rank 1: /proc/"),
    }[fault]
    assert status == expected[0]
    assert (rank == 1 and not lines) or expected[1] in "".join(lines), lines


def address_of_step(monkeypatch, nodes="a,b", job=7, step=0, count=2):
    monkeypatch.setattr(os, "environ", {})
    os.environ.update(SLURM_STEP_NODELIST=nodes, SLURM_STEP_NUM_NODES=str(count))
    os.environ.update(SLURM_JOB_ID=str(job), SLURM_STEP_ID=str(step))
    try:
        return launching.Launch("srun", 1, 2, 1)._address()
    finally:
        monkeypatch.undo()


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu-7,cpu[1-2]", "gpu-7"),
        ("node[008-011,020],gpu7", "node008"),
        ("n[3,5]", "n3"),
        ("rack[1-2]-node[09-12].site", "rack1-node09.site"),
    ],
)
def test_a_steps_ranks_meet_on_its_first_node(monkeypatch, nodes, first):
    assert address_of_step(monkeypatch, nodes)[0] == first


def test_steps_and_jobs_that_may_run_at_once_have_different_ports(monkeypatch):
    ports = {
        address_of_step(monkeypatch, job=job, step=step)[1]
        for job in range(123_480, 123_520)
        for step in range(30)
    }
    assert len(ports) == 40 * 30
    assert all(20000 <= each < 30000 for each in ports)


def test_a_step_on_one_node_listens_on_loopback_only(monkeypatch, port):
    host, _ = address_of_step(monkeypatch, "node3", count=1)
    monkeypatch.setenv("MASTER_ADDR", host)
    monkeypatch.setenv("MASTER_PORT", str(port))
    store = launching.Launch("srun", 0, 2, 0)._open_store(timedelta(seconds=30))
    assert is_listening(store.port)
    assert not is_listening(store.port, "127.0.0.2")


def test_an_offer_of_shared_memory_cannot_name_a_users_file(tmp_path):
    with open(tmp_path / "adasum-1", "w") as file:
        for name in "adasum", "adasum-1":
            store = dist.HashStore()
            store.set("shared_memory/0/offer", f"{name} /proc/{os.getpid()}/fd/{file.fileno()}")
            store.set("shared_memory/0/mapped/0", "yes")
            assert "rank 1: " in shared_memory.share(store, 1, [0, 1], timedelta(seconds=30))
    assert (tmp_path / "adasum-1").stat().st_size == 0


@needs_mpi
def test_the_check_gives_up_on_a_rank_that_mpi_waits_for(tmp_path):
    absent = [":", "-n", "1", "sleep", "300"]
    result = mpirun(tmp_path, 1, *CHECK, "--timeout", "1s", *absent, check=False)
    assert result.returncode == 1
    assert "a rank did not come within 0:00:01" in result.stderr


@pytest.mark.parametrize(
    ("rank", "cause"), [("2", "WORLD_SIZE is only 2"), ("one", "RANK is 'one'")]
)
def test_the_check_refuses_an_impossible_rank(monkeypatch, capsys, rank, cause):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert check.check(timedelta(seconds=1)) == 1
    assert cause in capsys.readouterr().err


def test_a_rank_that_waits_in_vain_for_rank_0_says_so():
    with pytest.raises(dist.DistStoreError, match="rank 0 did not join within"):
        rendezvous.meet(dist.HashStore(), 1, 2, timedelta(seconds=0.1), {})


@pytest.mark.parametrize("then", ["stays", "leaves"])
def test_so_does_one_whose_rank_0_waits_in_vain(then):
    servers = [serve_store("127.0.0.1")]
    client = dist.TCPStore("127.0.0.1", servers[0].port)
    client.set("answer/2/1", "7")

    def leave():
        servers[0].wait(["7/card/2"])
        servers.clear()

    if then == "leaves":
        threading.Thread(target=leave).start()
    with pytest.raises(dist.DistError, match="ranks did not all join"):
        rendezvous.meet(client, 2, 3, timedelta(seconds=30 if then == "leaves" else 1), {})


@needs_mpi
@pytest.mark.long
def test_the_check_blames_no_absent_rank_for_a_slow_connection(tmp_path):
    program = """
        import datetime, time, torch, torch_adasum._cli.check as diagnosis
        from torch_adasum._group import gloo, mpi
        def connect(store, rank, hosts, timeout, *_):
            time.sleep(timeout.total_seconds() + 0.5)
            raise RuntimeError("the packets were dropped")
        gloo.connect = connect
        mpi.rank()
        diagnosis.check(datetime.timedelta(seconds=2))
    """
    said = mpirun(tmp_path, 1, script(tmp_path, program), check=False).stderr
    assert "the packets were dropped" in said


@pytest.mark.ranks(1)
@needs_mpi
def test_another_mpis_launcher_is_an_error_and_not_a_world_of_one(tmp_path):
    program = "import torch.distributed as d; d.init_process_group('adasum', 'mpi://')"
    variables = os.environ | {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1"}
    if mpi.library_name().startswith("MPICH"):
        variables = os.environ | {"OMPI_COMM_WORLD_SIZE": "2"}
    result = python(tmp_path, "-c", program, env=variables, check=False)
    assert "started 2 processes, but each is alone" in result.stderr


def test_the_nearest_launcher_counts(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert launching.find_launch() is None  # a batch script, which is no step
    for launcher, names in reversed(launchers.LAUNCHERS.items()):
        for name, value in zip(names, "581", strict=True):
            monkeypatch.setenv(name, value)
        assert launching.find_launch() == launching.Launch(launcher, 5, 8, 1)


@pytest.mark.ranks(2)
def test_making_a_group_sets_no_variable():
    os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "putenv", None)  # it would race with every thread that reads one
        dist.barrier(dist.new_group())


def make_a_group_without_threads():
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 60))
    assert libc.pthread_setattr_default_np(attributes) == 0
    with pytest.raises(RuntimeError, match=r"could not start Gloo's threads.*ulimit -v"):
        dist.new_group()
    with pytest.raises(RuntimeError, match="could not start a helper thread"):
        on_helper(print)


def test_a_group_that_gets_no_thread_says_so(workers):
    workers.run(1, make_a_group_without_threads)
    workers.stop()  # they can start none again


@pytest.mark.ranks(2)
def test_a_python_without_memfd_create_shares_memory():
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(os, "memfd_create", raising=False)
        before = len(segments())
        dist.barrier(dist.new_group())
        assert len(segments()) == before + 1


@pytest.mark.ranks(2, backend="cpu:adasum,cuda:gloo")
def test_the_cpus_half_of_a_group_can_be_ours(rank):
    tensor = torch.tensor([1.0, rank])
    dist.all_reduce(tensor, ADASUM, dist.new_group())
    assert tensor.tolist() == [1.25, 0.75]
    model, optimizer, attachment = attached_ddp()
    train(model, optimizer, range(2))
    Simulation(2).train(range(2)).check(model.parameters(), attachment)


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///a/b.whl"}, ["."]),
        ({"url": "file:///gone", "dir_info": {}}, ["."]),
        ({"url": "FOLDER", "dir_info": {"editable": True}}, ["--editable", "FOLDER"]),
        (
            {"url": "file:///r", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            ["git+file:///r@abc"],
        ),
    ],
)
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_advised_rebuild_names_the_source_and_avoids_isolation_and_caches(
    monkeypatch, tmp_path, origin, source, installer
):
    folder = tmp_path / "it's $(here); é"
    folder.mkdir()
    files = {
        "INSTALLER": f"{installer}\n",
        "direct_url.json": json.dumps(origin).replace("FOLDER", folder.as_uri()),
    }
    monkeypatch.setattr(
        _rebuild.metadata, "distributions", lambda name: [SimpleNamespace(read_text=files.get)]
    )
    command = _rebuild.advice().splitlines()[1].partition(" && ")[2]
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {command}"], text=True)
    assert words.splitlines() == shlex.split(command)
    *options, last = words.splitlines()
    assert [*options[len(options) + 1 - len(source) :], last] == [
        each.replace("FOLDER", str(folder)) for each in source
    ]
    assert options[0] == ("uv" if installer == "uv" else sys.executable)
    assert "--no-build-isolation" in options
    assert any(each.startswith("--no-cache") for each in options)

"""Whole programs: registration, exit, the command-line tools and a build that does not fit."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import torch_adasum
from support.launch import python, script, torchrun
from torch_adasum.bench import _arguments, _check, _layers, _standard


def test_torchrun_finds_the_backend_without_an_import_and_can_make_it_again(tmp_path):
    program = """
        import os, sys, time, torch, torch.distributed as dist
        assert "torch_adasum" not in sys.modules
        for attempt in range(3):
            time.sleep(0.2 * (int(os.environ["RANK"]) == attempt % 2))
            dist.init_process_group(backend="adasum")
            tensor = torch.ones(1)
            dist.all_reduce(tensor)
            os.write(1, f"{dist.get_backend()} {tensor.item()}\\n".encode())
            dist.destroy_process_group()
    """
    assert torchrun(tmp_path, 2, script(tmp_path, program)).stdout == "adasum 2.0\n" * 6


def test_exit_without_destroying_is_clean_with_work_and_callbacks_pending(tmp_path):
    program = """
        import os, time, torch, torch.distributed as dist, torch_adasum as adasum
        dist.init_process_group("adasum")
        rank = dist.get_rank()
        time.sleep(0.3 * rank)
        for op in (adasum.ADASUM, dist.ReduceOp.SUM):
            work = dist.all_reduce(torch.tensor([1.0, rank]), op=op, async_op=True)
            work.get_future().then(lambda f: os.write(1, f"{f.value()[0].tolist()}\\n".encode()))
        dist.irecv(torch.ones(1), 1 - rank)
        if os.fork() == 0:
            raise SystemExit
        assert os.wait()[1] == 0
    """
    result = torchrun(tmp_path, 2, script(tmp_path, program))
    assert sorted(result.stdout.splitlines()) == ["[1.25, 0.75]"] * 2 + ["[2.0, 1.0]"] * 2
    assert "Traceback" not in result.stderr


def test_the_package_describes_its_build(tmp_path):
    output = python(tmp_path, "-m", "torch_adasum").stdout
    assert f"built for torch:     {torch.__version__}" in output
    flags = Path("/proc/cpuinfo").read_text().split()
    best = "avx512" if "avx512f" in flags else "avx2" if "avx2" in flags else "portable"
    assert f"CPU instruction set: {best}" in output


@pytest.mark.parametrize("damage", ["version", "module"])
@pytest.mark.long
def test_a_build_that_does_not_fit_says_how_to_rebuild_and_spares_torch(tmp_path, damage):
    package = shutil.copytree(Path(torch_adasum.__file__).parent, tmp_path / "torch_adasum")
    if damage == "version":
        (package / "_build.json").write_text(json.dumps({"torch": "2.11.9"}))
        cause = f"built for torch 2.11.9, but torch {torch.__version__} is installed"
    else:
        for module in package.glob("_C*.so"):
            module.write_bytes(b"")
        cause = "does not load"
    program = """
        import torch.distributed as dist
        print("torch is fine")
        dist.init_process_group("adasum", store=dist.HashStore(), rank=0, world_size=1)
    """
    result = python(tmp_path, script(tmp_path, program), check=False)
    assert result.stdout == "torch is fine\n"
    assert cause in result.stderr
    assert f"{sys.executable} -m pip install --force-reinstall" in result.stderr


@pytest.mark.long
def test_the_benchmark_checks_and_reports_every_case(tmp_path):
    words = "-b 4K -e 1M -f 256 -n 1 -w 0 -d BF16 --layers ResNet-50 --separate --json rows.json"
    algorithms = ["tree", "ring", "hierarchical"]
    output = torchrun(
        tmp_path, 3, "-m", "torch_adasum.bench", *words.split(), "--algorithm", *algorithms
    ).stdout
    assert "#wrong" in output
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert [(row["size"], row["algorithm"], row["layers"], row["wrong"]) for row in rows] == [
        (size, name, 161, 0) for size in (4096, 1 << 20) for name in ["gloo-sum", *algorithms]
    ]


@pytest.mark.long
def test_the_benchmark_covers_each_collective(tmp_path):
    words = "-c ALL -b 300K -n 1 -w 0 --shared --json rows.json"
    torchrun(tmp_path, 3, "-m", "torch_adasum.bench", *words.split())
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert [(row["collective"], row["algorithm"], row["wrong"]) for row in rows[2:]] == [
        (name, backend, 0) for name in _standard.COLLECTIVES for backend in ("gloo", "adasum")
    ]


def test_the_benchmark_would_notice_a_wrong_result():
    inputs = [_check.inputs_of(rank, 1000, torch.float32) for rank in range(2)]
    assert _check.count_wrong(sum(inputs) / 2, _check.expected("tree", inputs, []), 2) == 1000


@pytest.mark.parametrize(
    ("text", "size"),
    [("4096", 4096), ("25M", 25 << 20), (" 4 KiB", 4096), ("1gb", 1 << 30), ("0.5k", 512)],
)
def test_benchmark_sizes_as_people_type_them(text, size):
    assert _arguments.parse(["-b", text]).sizes == [size]


@pytest.mark.parametrize(
    "words", ["-b 1,5M", "-b 2M -e 1M", "-f 1", "--layers 0", "-b 0", "-c sum"]
)
def test_bad_benchmark_arguments_are_refused(words, capsys):
    with pytest.raises(SystemExit):
        _arguments.parse(words.split())
    assert words.split()[0] in capsys.readouterr().err.splitlines()[-1]


def test_the_models_have_their_published_sizes():
    sizes = {name: (len(layers), sum(layers)) for name, layers in _layers.MODELS.items()}
    assert sizes == {"resnet50": (161, 25_557_032), "bert": (199, 109_482_240)}

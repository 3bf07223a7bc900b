"""A build that cannot work stops early, with a cure."""

import runpy
import sys
from pathlib import Path

import pytest

SETUP = Path(__file__).parents[3] / "setup.py"
FOR_CUDA = {"cuda": "13.0", "hip": None, "chosen": [], "supported": ["sm_75", "sm_90", "sm_120"]}


@pytest.fixture
def build(monkeypatch):
    monkeypatch.setattr("setuptools.setup", lambda **_: None)
    return runpy.run_path(SETUP)


def program(path, text):
    path.write_text(f"#!/bin/sh\n{text}")
    path.chmod(0o700)
    return str(path)


def test_a_missing_or_old_compiler_is_named(build, monkeypatch, tmp_path):
    build["check_compiler"]()
    monkeypatch.setenv("CXX", "g++-0")
    with pytest.raises(SystemExit, match=r"(?s)g\+\+-0 was not found.*apt-get install g\+\+"):
        build["check_compiler"]()
    monkeypatch.setenv("CXX", program(tmp_path / "old", "echo unknown standard >&2; exit 1"))
    with pytest.raises(SystemExit, match=r"(?s)unknown standard.*conda install"):
        build["check_compiler"]()


def test_nvcc_of_another_major_version_is_refused_unless_cuda_is_off(build, monkeypatch, tmp_path):
    nvcc = program(tmp_path / "nvcc", "echo Cuda compilation tools, release 12.4, V12.4.131")
    assert build["why_no_cuda"](FOR_CUDA | {"cuda": "12.8"}, nvcc) == ""
    with pytest.raises(SystemExit, match=r"is from CUDA 12\.4.*CUDA 13 toolkit, or ADASUM_CUDA=0"):
        build["why_no_cuda"](FOR_CUDA, nvcc)
    for off in "0", " Off", "NO":
        monkeypatch.setenv("ADASUM_CUDA", off)
        assert "ADASUM_CUDA=0" in build["why_no_cuda"](FOR_CUDA, nvcc)


@pytest.mark.parametrize(
    ("torch", "reason"),
    [({}, "nvcc"), ({"cuda": None}, "CPU only"), ({"cuda": None, "hip": "7.0"}, "ROCm")],
)
def test_the_reason_for_no_cuda_is_the_true_one(build, monkeypatch, torch, reason):
    assert reason in build["why_no_cuda"](FOR_CUDA | torch, None)
    for value, complaint in ("True", reason), ("maybe", "must be one of"):
        monkeypatch.setenv("ADASUM_CUDA", value)
        with pytest.raises(SystemExit, match=complaint):
            build["why_no_cuda"](FOR_CUDA | torch, None)


def test_with_no_gpu_in_sight_it_builds_for_torchs_gpus(build, tmp_path):
    nvcc = program(tmp_path / "nvcc", "echo sm_75 sm_80 sm_90")
    codes = [each.rpartition("=")[2] for each in build["cuda_targets"](FOR_CUDA, nvcc)]
    assert codes == ["sm_75", "sm_90", "compute_90"]


def test_a_build_that_cannot_see_torch_says_how_for_each_installer(build, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", program(tmp_path / "python", "exit 1"))
    with pytest.raises(SystemExit, match=r"(?s)pip install --no-build-isolation.*match-runtime"):
        build["describe_torch"]()

"""Finds the user's torch and compilers, and has CMake build against them."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
OLDEST_TORCH = (2, 11)

# Runs in another process, because this one may be cut off from the installed packages.
ASK_TORCH = """
import json, os, torch
from torch.utils import cpp_extension
chosen = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or torch.cuda.is_available()
print(json.dumps({
    "version": str(torch.__version__),
    "dir": os.path.dirname(torch.__file__),
    "includes": cpp_extension.include_paths(),
    "cuda": torch.version.cuda,
    "hip": torch.version.hip,
    "chosen": cpp_extension._get_cuda_arch_flags() if torch.version.cuda and chosen else [],
    "supported": torch._C._cuda_getArchFlags().split() if torch.version.cuda else [],
}))
"""

NO_TORCH = """\
torch-adasum must be built against the torch that will run it, and this build cannot see one.
Install torch, and then build without isolation, with this package for SOURCE:
    pip:     pip install 'setuptools>=77' cmake ninja && pip install --no-build-isolation SOURCE
    uv pip:  uv pip install 'setuptools>=77' cmake ninja && uv pip install --no-build-isolation SOURCE
In a uv project, add this to its pyproject.toml instead:
    [tool.uv.extra-build-dependencies]
    torch-adasum = [{ requirement = "torch", match-runtime = true }]"""  # noqa: E501

NO_COMPILER = """\
torch-adasum needs a C++20 compiler and Python's headers, but {cause}
Install them, or name another compiler in CXX:
    Debian, Ubuntu:  sudo apt-get install g++ python3-dev
    Fedora, RHEL:    sudo dnf install gcc-c++ python3-devel
    conda:           conda install -c conda-forge cxx-compiler"""


def isolated_by_pip() -> bool:
    return "pip-build-env-" in os.environ.get("PYTHONPATH", "")


def user_environment() -> dict[str, str]:
    """This process's variables, less those by which pip hides the installed packages."""
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE") if isolated_by_pip() else ()
    return {name: value for name, value in os.environ.items() if name not in hiding}


def user_has_torch() -> bool:
    code = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"
    return subprocess.run([sys.executable, "-c", code], env=user_environment()).returncode == 0


def describe_torch() -> dict[str, Any]:
    installed = user_has_torch()
    if not installed and not isolated_by_pip():
        sys.exit(NO_TORCH)
    environment = user_environment() if installed else dict(os.environ)
    environment["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    # Older versions of torch import setuptools there, which the user need not have.
    code = f"import sys; sys.path += {sys.path!r}\n{ASK_TORCH}"
    output = subprocess.check_output([sys.executable, "-c", code], env=environment)
    torch: dict[str, Any] = json.loads(output.splitlines()[-1])
    if tuple(map(int, re.findall(r"\d+", torch["version"])[:2])) < OLDEST_TORCH:
        sys.exit(f"torch-adasum needs torch 2.11 or newer, but {torch['version']} is installed.")
    return torch


def check_compiler() -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(compiler[0]):
        sys.exit(NO_COMPILER.format(cause=f"{compiler[0]} was not found."))
    flags = ["-std=c++20", "-fsyntax-only", "-I", sysconfig.get_path("include"), "-xc++", "-"]
    probe = "#include <Python.h>\n#include <span>\n#include <thread>\nstd::jthread thread;"
    result = subprocess.run([*compiler, *flags], input=probe, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(NO_COMPILER.format(cause=f"{compiler[0]} says:\n{result.stderr}"))


def find_nvcc() -> str | None:
    if home := os.environ.get("CUDA_HOME", "").strip():
        return shutil.which("nvcc", path=Path(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def why_no_cuda(torch: dict[str, Any], nvcc: str | None) -> str:
    """Empty if the CUDA code is to be built. The backend says this when it meets a GPU's tensor."""
    switch = os.environ.get("ADASUM_CUDA", "").strip().lower()
    on, off = ["1", "true", "on", "yes"], ["0", "false", "off", "no"]
    if switch not in ["", "auto", *on, *off]:
        sys.exit(f"ADASUM_CUDA is {switch!r}, but must be one of auto, {', '.join(on + off)}")
    if switch in off:
        return "it was built with ADASUM_CUDA=0"
    if torch["cuda"] and nvcc:
        check_nvcc(nvcc, torch["cuda"])
        return ""
    if torch["hip"]:
        reason = "its torch is for ROCm, for which there are no kernels"
    elif torch["cuda"]:
        reason = f"the nvcc of a CUDA {torch['cuda']} toolkit was not on PATH or under CUDA_HOME"
    else:
        reason = "its torch is for the CPU only"
    if switch in on:
        sys.exit(f"ADASUM_CUDA asks for torch-adasum's CUDA code, but {reason}.")
    return reason


def check_nvcc(nvcc: str, wanted: str) -> None:
    said = subprocess.check_output([nvcc, "--version"], text=True)
    found, major = re.findall(r"release (\d+\.\d+)", said)[0], wanted.split(".")[0]
    if found.split(".")[0] != major:
        sys.exit(
            f"Torch is for CUDA {wanted}, but {nvcc} is from CUDA {found}. Set CUDA_HOME to a CUDA "
            f"{major} toolkit, or ADASUM_CUDA=0 to build torch-adasum without its CUDA code."
        )


def cuda_targets(torch: dict[str, Any], nvcc: str) -> list[str]:
    if torch["chosen"]:
        return list(torch["chosen"])
    # No GPU to go by: build for all that both torch and this nvcc support.
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    numbers = [name.removeprefix("sm_") for name in torch["supported"] if name in known]
    later = f"-gencode=arch=compute_{numbers[-1]},code=compute_{numbers[-1]}"
    return [*(f"-gencode=arch=compute_{n},code=sm_{n}" for n in numbers), later]


def find_tool(name: str) -> str:
    """Also in an environment that is not activated."""
    found = shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))
    return found or sys.exit(f"torch-adasum's build needs {name}: pip install cmake ninja")


class BuildWithCMake(build_ext):
    def run(self) -> None:
        check_compiler()
        torch, nvcc, cmake = describe_torch(), find_nvcc(), find_tool("cmake")
        no_cuda = why_no_cuda(torch, nvcc)
        targets = cuda_targets(torch, nvcc) if nvcc and not no_cuda else []
        package = Path(self.get_ext_fullpath("torch_adasum._C")).parent.resolve()
        tag = f"torch-{torch['version']}-{sys.implementation.cache_tag}"
        build = os.environ.get("ADASUM_BUILD_DIR") or str(ROOT / "build" / tag)
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            # Pip's own ninja lies in a new folder on every build.
            "CMAKE_MAKE_PROGRAM": find_tool("ninja"),
            "ADASUM_TORCH_DIR": torch["dir"],
            "ADASUM_TORCH_INCLUDES": ";".join(torch["includes"]),
            "ADASUM_PYTHON_INCLUDE": sysconfig.get_path("include"),
            "ADASUM_MODULE_SUFFIX": sysconfig.get_config_var("EXT_SUFFIX"),
            "ADASUM_CUDA_TARGETS": ";".join(targets),
        }
        if targets:
            settings["CMAKE_CUDA_COMPILER"] = nvcc
        flags = [f"-D{name}={value}" for name, value in settings.items()]
        # An earlier build may have found another MPI, or none.
        flags += ["-UMPI_*"] if "MPI_HOME" in os.environ else []
        subprocess.check_call([cmake, "-S", ROOT, "-B", build, "-G", "Ninja", *flags])
        subprocess.check_call([cmake, "--build", build])
        subprocess.check_call([cmake, "--install", build, "--prefix", package])

        facts = {
            "torch": torch["version"],
            "cuda_architectures": [target.rpartition("=")[2] for target in targets],
            "why_no_cuda": no_cuda,
            "rocm": bool(torch["hip"]),
        }
        (package / "_build.json").write_text(json.dumps(facts))


setup(
    ext_modules=[Extension("torch_adasum._C", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
    # With no torch installed, pip is about to install the newest, so build against that.
    setup_requires=["torch>=2.11"] if isolated_by_pip() and not user_has_torch() else [],
)

"""Finds the user's torch and nvcc, and has CMake build against them."""

import json
import os
import re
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
import json, os, subprocess, sys, torch
facts = {"version": str(torch.__version__), "dir": os.path.dirname(torch.__file__), "targets": []}
nvcc = sys.argv[1]
if torch.version.cuda and nvcc:
    if os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or torch.cuda.is_available():
        from torch.utils.cpp_extension import _get_cuda_arch_flags
        facts["targets"] = _get_cuda_arch_flags()
    else:  # No GPU to go by: build for all that both torch and this nvcc support.
        known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
        names = [name[3:] for name in torch._C._cuda_getArchFlags().split() if name in known]
        facts["targets"] = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in names]
        facts["targets"].append(f"-gencode=arch=compute_{names[-1]},code=compute_{names[-1]}")
print(json.dumps(facts))
"""


def isolated_by_pip() -> bool:
    return "pip-build-env-" in os.environ.get("PYTHONPATH", "")


def user_environment() -> dict[str, str]:
    """This process's variables, less those by which pip hides the installed packages."""
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE") if isolated_by_pip() else ()
    return {name: value for name, value in os.environ.items() if name not in hiding}


def user_has_torch() -> bool:
    code = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"
    return subprocess.run([sys.executable, "-c", code], env=user_environment()).returncode == 0


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME", "").strip()
    if home:
        return shutil.which("nvcc", path=Path(home, "bin")) or ""
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin") or ""


def describe_torch(nvcc: str) -> dict[str, Any]:
    installed = user_has_torch()
    if not installed and not isolated_by_pip():
        sys.exit(
            "torch-adasum must be built against the torch that will run it, and this build cannot "
            "see one. Install torch, setuptools, cmake and ninja, and turn build isolation off."
        )
    environment = user_environment() if installed else dict(os.environ)
    environment["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    output = subprocess.check_output([sys.executable, "-c", ASK_TORCH, nvcc], env=environment)
    torch: dict[str, Any] = json.loads(output.splitlines()[-1])
    if tuple(map(int, re.findall(r"\d+", torch["version"])[:2])) < OLDEST_TORCH:
        sys.exit(f"torch-adasum needs torch 2.11 or newer, but {torch['version']} is installed.")
    return torch


class BuildWithCMake(build_ext):
    def run(self) -> None:
        nvcc = find_nvcc()
        torch = describe_torch(nvcc)
        package = Path(self.get_ext_fullpath("torch_adasum._C")).parent.resolve()
        tag = f"torch-{torch['version']}-{sys.implementation.cache_tag}"
        build = os.environ.get("ADASUM_BUILD_DIR") or str(ROOT / "build" / tag)
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            # Pip's own ninja lies in a new folder on every build.
            "CMAKE_MAKE_PROGRAM": shutil.which("ninja"),
            "ADASUM_TORCH_DIR": torch["dir"],
            "ADASUM_PYTHON_INCLUDE": sysconfig.get_path("include"),
            "ADASUM_MODULE_SUFFIX": sysconfig.get_config_var("EXT_SUFFIX"),
            "ADASUM_CUDA_TARGETS": ";".join(torch["targets"]),
        }
        if torch["targets"]:
            settings["CMAKE_CUDA_COMPILER"] = nvcc
        flags = [f"-D{name}={value}" for name, value in settings.items()]
        subprocess.check_call(["cmake", "-S", ROOT, "-B", build, "-G", "Ninja", *flags])
        subprocess.check_call(["cmake", "--build", build])
        subprocess.check_call(["cmake", "--install", build, "--prefix", package])

        architectures = [target.rpartition("=")[2] for target in torch["targets"]]
        facts = {"torch": torch["version"], "cuda_architectures": architectures}
        (package / "_build.json").write_text(json.dumps(facts))


setup(
    ext_modules=[Extension("torch_adasum._C", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
    # With no torch installed, pip is about to install the newest, so build against that.
    setup_requires=["torch>=2.11"] if isolated_by_pip() and not user_has_torch() else [],
)

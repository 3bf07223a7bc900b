"""Our backend, torch's `fake` one, and DeepSpeed's shared-memory allreduce."""

import os
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from serving import serve
from torch.utils import cpp_extension

from torch_adasum.bench import _adasum, _case, _standard


def load_deepspeed(package):
    """Only that op, with the flags of DeepSpeed's own builder."""
    sources = Path(package).resolve() / "ops/csrc/cpu"
    (build := sources / "build").mkdir(exist_ok=True)
    module = cpp_extension.load(
        "deepspeed_shm_comm",
        [str(sources / "comm" / name) for name in ("shm_interface.cpp", "shm.cpp")],
        ["-O2", "-fopenmp"],
        extra_include_paths=[str(sources / "includes")],
        build_directory=str(build),
    )
    os.environ["LOCAL_SIZE"] = str(dist.get_world_size())
    module.initialize(dist.get_world_size(), dist.get_rank())
    dist.barrier()
    ending = f"{os.environ['MASTER_PORT']}_{dist.get_rank()}"
    for left_behind in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{ending}"):
        left_behind.unlink()


def make_call(contender, collective, size, dtype):
    dtype = getattr(torch, dtype)
    count, world = size // dtype.itemsize, dist.group.WORLD
    if contender == "deepspeed":
        return partial(torch.ops.deepspeed.inference_all_reduce_, torch.ones(count, dtype=dtype))
    empty = _case.allocator(dtype, torch.device("cpu"), world if "shared" in contender else None)
    if contender == "shared_adasum":
        return partial(_adasum.case(count, empty).call, world)
    if contender == "fake":  # on few bytes, since some of its calls copy them
        return partial(_standard.case(collective, 2, empty).call, fake)
    return partial(_standard.case(collective, count, empty).call, world)


dist.init_process_group("adasum")
fake = dist.new_group(backend="fake")
load_deepspeed(sys.argv[1])
serve(sys.argv[2], make_call, dist.barrier)
dist.destroy_process_group()

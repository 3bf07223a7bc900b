"""The two passes of Adasum alone, against a plain copy in the same run.

Rates count bytes read and written. A size is that of all inputs together, as one rank has them.
"""

import argparse
from functools import partial

import torch

from torch_adasum._native import C
from torch_adasum.bench import _layers
from torch_adasum.bench._timing import median_seconds


def seconds_on_gpu(call, repeats=20):
    # Queued behind a long kernel, so that the time is the GPU's and not the launches'.
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    torch.cuda._sleep(20_000_000)
    begin.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / 1e3 / repeats


def measure(device, size, dtype, count, layers):
    length = size // dtype.itemsize // count // 64 * 64
    whole = torch.rand(count * length, device=device, dtype=dtype)
    target = torch.empty_like(whole)
    probe = C.KernelProbe(whole.split(length), _layers.cut(length, layers))
    # On the CPU, NumPy's assignment is the C library's memcpy.
    copy = (
        partial(target.copy_, whole)
        if device == "cuda"
        else partial(
            target.view(torch.uint8).numpy().__setitem__, ..., whole.view(torch.uint8).numpy()
        )
    )
    calls = {"copy": copy, "dots": probe.dot_products, "sum": probe.weighted_sum}
    if device == "cuda":
        seconds = {name: seconds_on_gpu(call) for name, call in calls.items()}
    else:
        seconds = median_seconds(calls, rounds=7, warmup=1)
    moved = {"copy": 2, "dots": 1, "sum": 1 + 1 / count}
    moved["both"], seconds["both"] = moved["dots"] + moved["sum"], seconds["dots"] + seconds["sum"]
    return {name: moved[name] * whole.nbytes / seconds[name] / 1e9 for name in moved}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        print("Skipped the kernel benchmark: there is no GPU.")
        return
    where = torch.cuda.get_device_name() if device == "cuda" else C.instruction_set()
    print(f"# {where}, torch {torch.__version__}")
    print("#  MiB      type  inputs    layers  copy(GB/s)  dots/copy  sum/copy  both/copy")
    for mebibytes in (25, 256) if device == "cuda" else (256,):
        for dtype in (torch.float32, torch.bfloat16):
            for count in (2, 4, 8):
                for layers in ("1", "resnet50"):
                    rates = measure(device, mebibytes << 20, dtype, count, layers)
                    print(
                        f"{mebibytes:6d}{str(dtype)[6:]:>10}{count:8d}{layers:>10}{rates['copy']:12.1f}"
                        f"{rates['dots'] / rates['copy']:11.2f}{rates['sum'] / rates['copy']:10.2f}"
                        f"{rates['both'] / rates['copy']:11.2f}"
                    )


if __name__ == "__main__":
    main()

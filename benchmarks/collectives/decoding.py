"""Tensor-parallel decoding, one token at a time, beside stock Gloo. Start it with torchrun.

The layers are split as in Megatron-LM: by hand with `dist.all_reduce`, and by torch's DTensor.
Torch's `fake` backend does nothing, and so shows what no backend could beat.
"""

import copy
from functools import partial

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from torch_adasum.bench._timing import median_seconds

LAYERS, WIDTH, HEAD, WORDS, TOKENS = 4, 256, 32, 1024, 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, False), nn.Linear(WIDTH, WIDTH, False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, False), nn.Linear(4 * WIDTH, WIDTH, False)

    def forward(self, x, cache):
        heads = self.qkv(nn.functional.layer_norm(x, [WIDTH])).view(1, -1, 3, HEAD)
        cache.append(heads[:, :, 1:])
        keys, values = torch.stack(cache, 2).unbind(3)
        seen = nn.functional.scaled_dot_product_attention(heads[:, :, :1], keys, values)
        x = x + self.out(seen.reshape(1, -1))
        return x + self.down(self.up(nn.functional.layer_norm(x, [WIDTH])).relu())


def split_by_hand(block, group):
    for layer, dimension in [(block.qkv, 0), (block.out, 1), (block.up, 0), (block.down, 1)]:
        layer.weight = nn.Parameter(
            layer.weight.chunk(group.size(), dimension)[group.rank()].clone()
        )
        if dimension == 1:
            layer.register_forward_hook(lambda _, __, output: dist.all_reduce(output, group=group))


def split_by_dtensor(block, group):
    plan = {name: ColwiseParallel() for name in ("qkv", "up")}
    plan |= {name: RowwiseParallel() for name in ("out", "down")}
    # DTensor's caches tell meshes apart by their names, and not by their groups.
    mesh = DeviceMesh.from_group(group, "cpu", mesh_dim_names=(dist.get_backend(group),))
    parallelize_module(block, mesh, plan)


@torch.no_grad()
def decode(words, blocks):
    tokens, caches = [0], [[] for _ in blocks]
    for _ in range(TOKENS):
        x = words[tokens[-1], None]
        for block, cache in zip(blocks, caches, strict=True):
            x = block(x, cache)
        tokens.append(int((words @ x[0]).argmax()))
    return tokens


def main():
    dist.init_process_group("gloo")
    groups = {name: dist.new_group(backend=name) for name in ("gloo", "adasum", "fake")}
    torch.manual_seed(0)
    words, whole = torch.randn(WORDS, WIDTH) / WIDTH, [Block() for _ in range(LAYERS)]
    for split in (split_by_hand, split_by_dtensor):
        calls = {}
        for name, group in groups.items():
            blocks = copy.deepcopy(whole)
            for block in blocks:
                split(block, group)
            calls[name] = partial(decode, words, blocks)
            assert calls[name]() == decode(words, whole) or name == "fake"
        seconds = median_seconds(calls, rounds=15, warmup=0)
        for name, each in seconds.items() if dist.get_rank() == 0 else []:
            speed = f"{TOKENS / each:.0f} tokens/s, {seconds['gloo'] / each:.2f}× Gloo's"
            print(f"{split.__name__} on {name}: {speed}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

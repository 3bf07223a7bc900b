"""Adasum on our groups, and SUM on any other."""

import torch.distributed as dist

from torch_adasum import ADASUM, _compat, grouped_all_reduce
from torch_adasum._group import registry
from torch_adasum.bench import _check, _layers
from torch_adasum.bench._case import Allocate, Case


def case(count: int, empty: Allocate, cut_into: str = "1", separate: bool = False) -> Case:
    ranks, lengths = dist.get_world_size(), _layers.cut(count, cut_into)
    bucket = empty(count)
    own = _check.inputs_of(dist.get_rank(), count, bucket.dtype).to(bucket.device)
    layers = list(map(empty, lengths) if separate else bucket.split(lengths))
    ours: dict[dist.ProcessGroup, bool] = {}

    def is_ours(group: dist.ProcessGroup) -> bool:
        if group not in ours:  # asking takes as long as a small call
            ours[group] = dist.get_backend(group) == "adasum"
        return ours[group]

    def restore() -> None:
        bucket.copy_(own)
        if separate:
            _compat.foreach_copy_(layers, own.split(lengths))

    def call(group: dist.ProcessGroup) -> None:
        if not is_ours(group):
            dist.all_reduce(bucket, group=group)  # always its best case, one flat tensor
        elif len(layers) == 1:
            dist.all_reduce(layers[0], ADASUM, group)
        else:
            grouped_all_reduce(layers, ADASUM, group)

    def count_wrong(group: dist.ProcessGroup) -> int:
        algorithm, nodes, results = "sum", list[int](), list(bucket.split(lengths))
        if is_ours(group):
            spec = registry.spec_of(registry.backend_of(group))
            algorithm, nodes, results = str(spec.options.algorithm), spec.nodes, layers
        inputs = [_check.inputs_of(r, count, own.dtype).split(lengths) for r in range(ranks)]
        return sum(
            _check.count_wrong(result, _check.expected(algorithm, each, nodes), ranks)
            for result, *each in zip(results, *inputs, strict=True)
        )

    restore()
    return Case(count, call, restore, count_wrong, 2 * (ranks - 1) / ranks, len(lengths))

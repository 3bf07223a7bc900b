"""Wraps the functions of torch.distributed.checkpoint. They treat other optimizers as before."""

import functools

from torch_adasum import _compat
from torch_adasum._optimizer.dcp import by_name, by_rank, loading, one_model


@functools.cache
def install(find: by_name.Find) -> None:
    _compat.checkpoint.wrap(
        get_state=functools.partial(by_name.get_state, find),
        set_state=functools.partial(by_name.set_state, find),
        before_save=by_rank.packed,
        save_planner=one_model.planner_for,
        load=loading.load,
    )

"""torch.distributed.checkpoint, and the trees of state that it walks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch.distributed.distributed_c10d import _get_object_coll_device as device_for_objects
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only, tree_map_with_path

from torch_adasum._compat import patches

__all__ = ["device_for_objects", "tree_map_only"]


def named_leaves(tree: Any) -> dict[str, Any]:
    return {keystr(path): leaf for path, leaf in tree_leaves_with_path(tree)}


def map_named_leaves(function: Callable[[str, Any], Any], tree: Any) -> Any:
    return tree_map_with_path(lambda path, leaf: function(keystr(path), leaf), tree)


def _replacing(function: Callable[..., Any], **new: Callable[[Any], Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(function).bind(*arguments, **keywords).arguments
        return function(**given | {name: each(given.get(name)) for name, each in new.items()})

    return call


def wrap(
    get_state: Callable[..., Any],
    set_state: Callable[..., None],
    before_save: Callable[[Any], Any],
    save_planner: Callable[[Any], Any],
    load: Callable[..., None],
) -> None:
    """`before_save` and `save_planner` replace an argument. The others get torch's function too."""
    from torch.distributed.checkpoint import state_dict, state_dict_loader, state_dict_saver

    patches.check("checkpoint")
    named: Any = state_dict
    named._get_optim_state_dict = functools.partial(get_state, named._get_optim_state_dict)
    named._load_optim_state_dict = functools.partial(set_state, named._load_optim_state_dict)

    # async_save() calls the first before it stages, and may run the second in another process. The
    # deprecated save_state_dict() calls only the second.
    saver: Any = state_dict_saver
    gather, save = saver._stateful_to_state_dict, saver._save_state_dict
    saver._stateful_to_state_dict = lambda state_dict: before_save(gather(state_dict))
    saver._save_state_dict = _replacing(save, state_dict=before_save, planner=save_planner)
    executor = saver._ProcessBasedAsyncCheckpointExecutor
    executor.execute_save = _replacing(executor.execute_save, planner=save_planner)

    loader: Any = state_dict_loader
    plain = loader._load_state_dict

    def load_state_dict(*arguments: Any, **keywords: Any) -> None:
        call = inspect.signature(plain).bind(*arguments, **keywords).arguments
        given = [call.pop(name, None) for name in ("state_dict", "storage_reader", "planner")]
        load(functools.partial(plain, **call), *given)

    loader._load_state_dict = load_state_dict

"""torch.distributed.checkpoint, and the trees of state that it walks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only, tree_map_with_path

__all__ = ["tree_map_only"]


def named_leaves(tree: Any) -> dict[str, Any]:
    return {keystr(path): leaf for path, leaf in tree_leaves_with_path(tree)}


def map_named_leaves(function: Callable[[str, Any], Any], tree: Any) -> Any:
    return tree_map_with_path(lambda path, leaf: function(keystr(path), leaf), tree)


def wrap(
    get_state: Callable[..., Any],
    set_state: Callable[..., None],
    before_save: Callable[[Any], Any],
    load: Callable[..., None],
) -> None:
    """All but `before_save` get torch's own function before its arguments."""
    from torch.distributed.checkpoint import state_dict, state_dict_loader, state_dict_saver

    named: Any = state_dict
    named._get_optim_state_dict = functools.partial(get_state, named._get_optim_state_dict)
    named._load_optim_state_dict = functools.partial(set_state, named._load_optim_state_dict)

    # async_save() calls the first before it stages, and may run the second in another process. The
    # deprecated save_state_dict() calls only the second.
    saver: Any = state_dict_saver
    gather, save = saver._stateful_to_state_dict, saver._save_state_dict
    saver._stateful_to_state_dict = lambda state_dict: before_save(gather(state_dict))
    saver._save_state_dict = lambda state_dict, *rest, **keywords: save(
        before_save(state_dict), *rest, **keywords
    )

    loader: Any = state_dict_loader
    plain = loader._load_state_dict

    def load_state_dict(*arguments: Any, **keywords: Any) -> None:
        call = inspect.signature(plain).bind(*arguments, **keywords).arguments
        given = [call.pop(name, None) for name in ("state_dict", "storage_reader", "planner")]
        load(functools.partial(plain, **call), *given)

    loader._load_state_dict = load_state_dict

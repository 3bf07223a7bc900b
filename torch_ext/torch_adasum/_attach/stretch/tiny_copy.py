"""A copy of an optimizer on tiny parameters, which can step without touching the real ones."""

import contextlib
import copy
import inspect
import io
import random
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from torch_adasum import _compat
from torch_adasum._attach.stretch.recipe import Change, Group, Recipe

_SIDE = 4
_LEAST_RATE = 1e-4  # a warm-up may start at zero


class TinyCopy:
    """It starts as a new optimizer would, and has the same gradient at every step."""

    def __init__(
        self, optimizer: Optimizer, on_host: bool, with_state: bool, with_closure: bool
    ) -> None:
        generator = torch.Generator().manual_seed(0)
        self.optimizer: Any = object.__new__(type(optimizer))
        groups: dict[str, Group] = {}
        state: Any = defaultdict(dict)
        # What deepcopy is to put in each real thing's place.
        stand_ins: dict[int, Any] = {id(optimizer): self.optimizer, id(optimizer.state): state}
        tiny: dict[tuple[str, int], torch.Tensor] = {}
        for group in optimizer.param_groups:
            if (kind := _kind_of(group)) not in groups:
                groups[kind] = _fresh_settings(group, optimizer.defaults) | {"params": []}
            stand_ins[id(group)] = groups[kind]
            for real in group["params"]:
                if (key := (kind, real.dim())) not in tiny:
                    tiny[key] = _tiny(real, on_host, generator)
                    groups[kind]["params"].append(tiny[key])
                    if with_state:
                        own = optimizer.state.get(real, {}).items()
                        state[tiny[key]] = {k: _cropped(v, tiny[key]) for k, v in own}
                stand_ins[id(real)] = tiny[key]
        stand_ins[id(optimizer.param_groups)] = [each for each in groups.values() if each["params"]]

        for name, value in vars(optimizer).items():
            if name.endswith("_hooks"):
                vars(self.optimizer)[name] = OrderedDict()
            elif name != "step":  # as a scheduler has wrapped it
                vars(self.optimizer)[name] = copy.deepcopy(value, stand_ins)
        self.parameters = list(tiny.values())
        self._gradients = [_random_like(each, generator) for each in self.parameters]
        if callable(train := getattr(self.optimizer, "train", None)):  # a schedule-free one's
            train()
        takes = inspect.signature(self.optimizer.step).parameters
        self._takes_closure = with_closure and "closure" in takes
        self._steps = self._evaluated = 0

    def weights(self) -> torch.Tensor:
        return torch.cat([each.detach().flatten().cpu().double() for each in self.parameters])

    @torch.no_grad()
    def set_weights(self, weights: torch.Tensor) -> None:
        pieces = weights.split([each.numel() for each in self.parameters])
        for each, piece in zip(self.parameters, pieces, strict=True):
            each.copy_(piece.view_as(each))

    def step(self, recipe: Recipe | None = None, stretch: float = 1.0) -> torch.Tensor:
        """Returns the change of the weights."""
        self._steps += 1
        torch.default_generator.manual_seed(self._steps)
        random.seed(self._steps)
        np.random.seed(self._steps)
        before = self.weights()
        change = Change(self.optimizer) if recipe and not recipe.by_rate else None
        with contextlib.ExitStack() as restore:

            def closure(*_: Any, **__: Any) -> torch.Tensor:
                restore.close()
                self._evaluated = self._steps
                for each, gradient in zip(self.parameters, self._gradients, strict=True):
                    each.grad = gradient.clone()
                if recipe:  # only now, as in a real step
                    recipe.stretch_settings(self.optimizer, stretch, restore)
                return torch.ones((), device="cpu")

            if self._takes_closure:
                self.optimizer.step(closure)
                if self._evaluated != self._steps:
                    raise RuntimeError("step() has not called its closure")
            else:
                closure()
                self.optimizer.step()
        if change:
            change.stretch(stretch)
        return self.weights() - before


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """Keeps a tiny copy from moving the user's random numbers, and from speaking."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield


def _kind_of(group: Group) -> str:
    """Groups that differ only in the size of their numbers take the same way through step()."""
    settings = ((k, v) for k, v in group.items() if k not in ("params", "param_names"))
    return repr(
        [(k, v != 0 if isinstance(v, float) and k != "lr" else _plain(v)) for k, v in settings]
    )


def _plain(value: Any) -> Any:
    return value if isinstance(value, bool | str | None) else None


def _fresh_settings(group: Group, defaults: Group) -> Group:
    """Some optimizers count their steps in the groups, starting from their defaults."""
    settings = {k: v for k, v in group.items() if k not in ("params", "param_names")}
    numbers = {k: v for k, v in defaults.items() if type(v) in (int, float) and k != "momentum"}
    settings = copy.deepcopy(settings | numbers)
    if isinstance(settings.get("lr"), int | float):
        settings["lr"] = max(float(settings["lr"]), _LEAST_RATE)
        if isinstance(group["lr"], torch.Tensor):
            settings["lr"] = torch.tensor(settings["lr"], device=group["lr"].device)
    return settings


def _tiny(real: torch.Tensor, on_host: bool, generator: torch.Generator) -> torch.Tensor:
    place: dict[str, Any] = {"device": "cpu", "dtype": torch.float64}
    if not on_host:
        place = {"device": real.device, "dtype": torch.float32}
    shape = ([_SIDE, _SIDE] + [1] * real.dim())[: real.dim()]
    return torch.nn.Parameter(_random_like(torch.empty(shape, **place), generator))


def _random_like(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)


def _cropped(value: Any, like: torch.Tensor) -> Any:
    if not isinstance(value, torch.Tensor) or value.dim() == 0:
        return copy.deepcopy(value)
    first = _compat.model.local_values(value).flatten()[:1].sum()
    return torch.full_like(like.detach(), first.item())

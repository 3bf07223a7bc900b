"""Refuses a step on gradients that may differ between the ranks."""

from collections.abc import Iterable
from itertools import compress
from typing import Protocol

import torch

from torch_adasum._reduction.agreement import differing
from torch_adasum._reduction.nonzero import nonzero
from torch_adasum._reduction.reducer import Reducer


class Gradients(Protocol):
    """Those of one wrapper."""

    def layers(self) -> Iterable[tuple[torch.Tensor, int]]:
        """Each parameter, with its number."""

    def is_in_use(self) -> bool:
        """False once their wrapper or its group is gone, or they have a newer wrapper."""

    def is_reduced(self, parameter: torch.Tensor, is_new: bool) -> bool:
        """False if its gradient may hold something of this rank's alone.

        `is_new` says that the step follows a reduction, which saves a closer look.
        """


def check_reduced(
    kind: str,
    gradients: list[tuple[torch.Tensor, torch.Tensor]],
    known: dict[int, tuple[Gradients, int]],
    names: list[str],
    is_new: bool,
    replicas: Reducer | None,
) -> None:
    """`known` is by a parameter's id. `replicas` are ranks that all have the whole gradients."""
    strays = [
        (known.get(id(p)), gradient)
        for p, gradient in gradients
        if id(p) not in known or not known[id(p)][0].is_reduced(p, is_new)
    ]
    if strays:  # zeros do no harm, and get_state_dict() takes a step with them
        strays = [*compress(strays, nonzero([each for _, each in strays]).tolist())]
    if not strays:
        return
    ours = [each for each, _ in strays if each is not None]
    if len(ours) < len(strays):
        _refuse_unknown(kind)
    # A penalty's own backward pass, after the reduction, adds the same on all ranks.
    wrappers = {id(wrapper): wrapper for wrapper, _ in ours}.values()
    may_agree = is_new and all(wrapper.is_in_use() for wrapper in wrappers)
    if not (may_agree and replicas) or differing(replicas, [each for _, each in strays]):
        _refuse_unreduced(kind, names[ours[0][1]])


def _refuse_unknown(kind: str) -> None:
    raise RuntimeError(
        f"adasum: this {kind} has a parameter that is not in the attached model, or that DDP or "
        "FSDP2 ignores, so the ranks would train apart. Wrap the model anew, and attach it. If it "
        "trains several models, give attach all of them in one nn.ModuleList."
    )


def _refuse_unreduced(kind: str, name: str) -> None:
    raise RuntimeError(
        f"adasum: the gradient of {name} was not reduced by attach, so {kind} must not step. The "
        "last backward pass of a step must follow a forward pass of the attached DDP, outside "
        "no_sync(), and reach every layer that is not frozen, unless DDP has "
        "find_unused_parameters=True. After changing the model's device or dtype, or thawing "
        "layers under a static graph or the Python reducer, wrap it anew. With a new wrapper, call "
        "attach again."
    )

"""Tells which trainer an object is, without importing any."""

from typing import Any

from torch_adasum._attach.binding import Binding
from torch_adasum._attach.trainers import hugging_face, lightning

_LIGHTNING = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


def package_of(trainer: object) -> str | None:
    """None for what is no trainer of theirs."""
    packages = [k.__module__.split(".")[0] for k in type(trainer).mro() if k.__name__ == "Trainer"]
    return next((each for each in packages if each in ("transformers", *_LIGHTNING)), None)


def attach(trainer: Any, binding: Binding) -> None:
    if (package := package_of(trainer)) in _LIGHTNING:
        trainer.callbacks.append(lightning.callback(_LIGHTNING[package], binding))
    else:
        hugging_face.attach(trainer, binding)

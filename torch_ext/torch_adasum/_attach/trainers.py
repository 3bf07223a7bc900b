"""Hugging Face's and Lightning's trainers wrap the model and make the optimizer only to train."""

import importlib
from collections.abc import Callable
from typing import Any

# Given the wrapped model and its optimizers.
Bind = Callable[[object, list[object]], None]

_LIGHTNING = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


def _package_of(trainer: object) -> str | None:
    packages = [k.__module__.split(".")[0] for k in type(trainer).mro() if k.__name__ == "Trainer"]
    return next((each for each in packages if each in ("transformers", *_LIGHTNING)), None)


def is_trainer(given: object) -> bool:
    return _package_of(given) is not None


def call_before_training(trainer: Any, bind: Bind) -> None:
    if (package := _package_of(trainer)) in _LIGHTNING:
        trainer.callbacks.append(_lightning_callback(_LIGHTNING[package], bind))
        return
    base: Any = importlib.import_module("transformers").TrainerCallback

    class AdasumCallback(base):  # type: ignore[misc]
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            bind(trainer.model_wrapped, [trainer.optimizer])

    trainer.add_callback(AdasumCallback())


def _lightning_callback(package: str, bind: Bind) -> Any:
    base: Any = importlib.import_module(package).Callback

    class AdasumCallback(base):  # type: ignore[misc]
        def on_train_start(self, trainer: Any, _: Any) -> None:
            bind(trainer.strategy.model, trainer.optimizers)

        def __reduce__(self) -> tuple[Any, ...]:  # for ddp_spawn
            return _lightning_callback, (package, bind)

    return AdasumCallback()


def refresh_wrapper(optimizer: Any) -> None:
    """With a GradScaler, Accelerate keeps the step() that it found. Unpickling takes it anew."""
    if type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer.__setstate__({})

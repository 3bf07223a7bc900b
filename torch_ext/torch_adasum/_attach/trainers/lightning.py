"""The callback that attaches Lightning's Trainer, and stores the clock in its checkpoints."""

import importlib
from typing import Any

from torch_adasum._attach.binding import Binding
from torch_adasum._attach.trainers.counts import Record
from torch_adasum._attach.trainers.lightning_loop import Run, count_ranks, total_of

_KEY = "adasum"  # not among the callbacks' states, which a trainer without this one would warn of


def callback(package: str, binding: Binding) -> Any:
    base: Any = importlib.import_module(package).Callback

    class AdasumCallback(base):  # type: ignore[misc]
        run: Run | None = None  # of the latest fit(), if the clock has led that

        def setup(self, trainer: Any, module: Any, stage: str) -> None:
            if stage == "fit":
                self.run = Run(trainer, binding, package) if binding.settings.keep else None

        def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: Any) -> None:
            if trainer.state.fn != "fit" or not (stored := checkpoint.get(_KEY)):
                return
            record = Record.of(stored)
            is_as_before = (record.batch, record.clock) == (count_ranks(trainer), None)
            if not is_as_before and module.automatic_optimization and self.run is None:
                self.run = Run(trainer, binding, package)
            if self.run:
                self.run.stored = record, stored["epoch_length"]

        def on_train_start(self, trainer: Any, _: Any) -> None:
            if self.run is None:
                binding.bind(trainer.strategy.model, trainer.optimizers)
                binding.clock.total = total_of(trainer) or None
                binding.clock.move_to(trainer.global_step, steps_taken=trainer.global_step)

        def on_train_batch_end(
            self, trainer: Any, _: Any, outputs: Any, batch: Any, __: int
        ) -> None:
            if self.run:
                self.run.latest = outputs, batch

        def on_save_checkpoint(self, trainer: Any, _: Any, checkpoint: Any) -> None:
            if (length := trainer.num_training_batches) and trainer.global_step:
                record = Record(count_ranks(trainer), binding.clock.total or 0)
                record = self.run.record() if self.run else record
                checkpoint[_KEY] = record.state_dict() | {"epoch_length": length}

        def teardown(self, *_: Any, **__: Any) -> None:
            if self.run:
                self.run.close()

        on_exception = teardown

        def __reduce__(self) -> tuple[Any, ...]:  # for ddp_spawn
            return callback, (package, binding)

    return AdasumCallback()

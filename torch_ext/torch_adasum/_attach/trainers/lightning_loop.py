"""Has Lightning count by the clock.

Its loop goes through the tuned run's steps one by one, so all that it counts keeps its meaning. A
step that the clock has already *covered* only moves the counts, and a real step that falls short of
the next count is *taken back* from them. Batches come from one endless stream.
"""

import importlib
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from torch_adasum._attach.binding import Binding
from torch_adasum._attach.clock import batches
from torch_adasum._attach.clock.clock import Place
from torch_adasum._attach.trainers import counts
from torch_adasum._attach.trainers.counts import Record

Plain = Callable[..., Any]


def count_ranks(trainer: Any) -> int:
    return int((trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1))


def total_of(trainer: Any) -> float:
    """0 for a run without an end."""
    total = trainer.estimated_stepping_batches
    return float(total if 0 < total < math.inf else 0)


class _CoveredError(Exception):
    """Leaves Lightning's step where that asks for a batch."""


class Run:
    def __init__(self, trainer: Any, binding: Binding, package: str) -> None:
        _check_module(trainer.lightning_module)
        self.stored: tuple[Record, float] | None = None  # with its length of an epoch
        self.latest: tuple[Any, Any] | None = None  # outputs, and their batch
        self._trainer, self._binding = trainer, binding
        self._call = importlib.import_module(f"{package}.trainer.call")
        self._fit, self._loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._ranks = count_ranks(trainer)
        self._batch, self._unit = counts.batch_of(binding, self._ranks), 1.0
        self._is_taken_back = False
        self._fetcher: Any = None
        self._changes = ExitStack()
        self._batches: Any = None
        replacements: dict[object, dict[str, Plain]] = {
            self._fit: {"setup_data": self._plan, "run": self._start},
            self._loop.automatic_optimization: {"run": self._step},
            self._loop: {
                "run": lambda plain, _: plain(self),
                "advance": self._advance,
                "on_advance_end": self._if_counted,
                "update_lr_schedulers": self._if_counted,
                "_broadcast_sigterm_tensor": lambda plain: self._is_covered() or plain(),
            },
        }
        for owner, methods in replacements.items():
            self._changes.enter_context(counts.replaced(owner, **methods))

    def close(self) -> None:
        self._changes.close()
        self._fetcher = self._batches = self.latest = None

    def record(self) -> Record:
        clock = self._binding.current_clock()
        return Record(self._batch, clock.total or 0, self._unit, clock.state_dict())

    def _plan(self, plain: Plain) -> None:
        """Gives an epoch the tuned run's length, also for a scheduler that asks for the total."""
        trainer, fit = self._trainer, self._fit
        interval, is_first = trainer.val_check_interval, self._fetcher is None
        if is_first and fit._data_fetcher is None:  # after an earlier fit()
            fit._combined_loader = None
        trainer.val_check_interval = 1.0 if isinstance(interval, int) else interval
        try:
            plain()
        finally:
            trainer.val_check_interval = interval
        if fit._data_fetcher is self._fetcher:
            return
        self._fetcher, clock = fit._data_fetcher, self._binding.clock
        passes = _Passes(self._fetcher)
        if not is_first:
            clock.move_to(clock.now.progress, place=Place(clock.now.place.epoch + 1))
        self._batches = batches.endless(passes, clock)
        if batches.length_of(passes):
            fit.max_batches = self._tuned_length(len(passes), fit._combined_loader.flattened[0])
        if isinstance(interval, int):
            trainer.val_check_batch = interval
        elif trainer.val_check_batch not in (None, math.inf):
            trainer.val_check_batch = max(1, int(fit.max_batches * interval))

    def _tuned_length(self, length: int, loader: Any) -> int:
        limit = self._trainer.limit_train_batches
        if isinstance(limit, int):
            length = batches.length_of(loader) if length == limit else length
            if not length:
                return limit
        size = getattr(loader, "batch_size", None) or math.inf
        in_all = batches.length_of(getattr(loader, "dataset", None)) / size
        drops = getattr(loader, "drop_last", False)
        tuned = counts.epoch_length(length, self._ranks, self._batch, in_all, drops)
        return min(tuned, limit) if isinstance(limit, int) else tuned

    def _start(self, plain: Plain) -> None:
        trainer = self._trainer
        self._fit.setup_data()
        self._binding.bind(trainer.strategy.model, trainer.optimizers)
        clock, total = self._binding.clock, total_of(trainer)
        record, length = self.stored or (Record(self._batch, total), self._fit.max_batches)
        if record.clock:
            clock.load_state_dict(record.clock)
        elif self.stored or clock.now.progress < trainer.global_step or not trainer.global_step:
            clock.reset()
            done = round(self._loop.batch_progress.current.ready * record.batch)
            in_all = round(length * record.batch) if length < math.inf else 0
            place = Place(trainer.current_epoch, 0 if done == in_all else done, in_all)
            clock.move_to(trainer.global_step, steps_taken=trainer.global_step, place=place)
        clock.total, self._unit = total or None, record.unit
        if record.batch != self._batch:
            self._recount(record, length)
        elif self._fit.max_batches == math.inf:  # the stream may not run out before this epoch does
            self._fit.max_batches = length
        for each in trainer.lr_scheduler_configs if self._unit != 1 else []:
            is_by_steps = (each.interval, each.frequency) == ("step", 1)
            if (
                is_by_steps
                and isinstance(each.scheduler, LRScheduler)
                and not each.reduce_on_plateau
            ):
                counts.follow(each.scheduler, self._binding, self._unit)
        plain()

    def _recount(self, record: Record, old_length: float) -> None:
        """The checkpoint's steps and batches were of another size."""
        trainer, progress, clock = self._trainer, self._loop.batch_progress, self._binding.clock
        length, window, before = self._fit.max_batches, self._window, trainer.global_step
        by_epochs = before * record.batch / self._batch
        if length < math.inf and old_length < math.inf:
            per_epoch, ready = math.ceil(length / window), progress.current.ready
            steps = min(max(1, round(ready / old_length * per_epoch)), per_epoch - 1) or 1
            steps = per_epoch if ready >= old_length else steps
            by_epochs = round((progress.total.ready - ready) / old_length) * per_epoch + steps
            progress.current.increment_by(min(steps * window, length) - ready)
            progress.is_last_batch = steps == per_epoch
        ends_by_epochs = by_epochs if trainer.max_steps == -1 else None
        after = max(1, round(record.carry(before, self._batch, total_of(trainer), ends_by_epochs)))
        if after != before:
            in_all = after * window
            if length < math.inf:
                epochs, steps = divmod(after, math.ceil(length / window))
                in_all = epochs * length + steps * window
            progress.total.increment_by(in_all - progress.total.ready)
            self._count_steps(after - before)
            self._loop._batches_that_stepped += after - before
            self._unit *= before / after
            clock.move_to(after)

    @property
    def _window(self) -> int:
        return int(self._trainer.accumulate_grad_batches)

    def _count_steps(self, steps: int) -> None:
        self._loop.automatic_optimization.optim_progress.optimizer.step.increment_by(steps)

    def _is_covered(self) -> bool:
        return bool(self._trainer.global_step < int(self._binding.clock.now.progress))

    def _advance(self, plain: Plain, fetcher: Any) -> None:
        self._is_taken_back = False
        try:
            plain(fetcher)
        except _CoveredError:
            self._pass_over()

    def _step(self, plain: Plain, *arguments: Any) -> Any:
        moves, count = self._binding.clock.moves, self._trainer.global_step
        outputs = plain(*arguments)
        if self._trainer.global_step > count:
            clock, progress = self._binding.current_clock(), self._loop.batch_progress
            clock.tick_unless_moved(moves)
            if int(clock.now.progress) <= count:
                progress.increment_by(-1 - (progress.current.ready - 1) % self._window)
                self._count_steps(-1)
                self._is_taken_back = True
        return outputs

    def _if_counted(self, plain: Plain, *arguments: Any, **keywords: Any) -> None:
        if not self._is_taken_back:
            plain(*arguments, **keywords)

    def _pass_over(self) -> None:
        """The end of a step, as Lightning has it."""
        trainer, loop, progress = self._trainer, self._loop, self._loop.batch_progress
        left = self._fit.max_batches - progress.current.ready
        progress.increment_by(min(self._window, left) - 1, is_last_batch=left <= self._window)
        progress.increment_ready()
        progress.increment_started()
        self._count_steps(1)
        progress.increment_processed()
        loop.update_lr_schedulers("step", update_plateau_schedulers=False)
        if progress.is_last_batch:
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        trainer._logger_connector.on_batch_start(None)
        if self.latest:  # a resumed run has no batch to show yet
            shown = *self.latest, loop.batch_idx
            self._call._call_callback_hooks(trainer, "on_train_batch_end", *shown)
            self._call._call_lightning_module_hook(trainer, "on_train_batch_end", *shown)
        trainer._logger_connector.on_batch_end()
        progress.increment_completed()
        trainer._logger_connector.update_train_step_metrics()

    # The rest is what Lightning's loop asks of its fetcher.
    fetched = 0

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._is_covered():
            raise _CoveredError
        batch, ready = next(self._batches), self._loop.batch_progress.current.ready + 1
        if self._fit.max_batches == math.inf and self._fetcher.done:  # now its length is known
            in_all = (self._binding.clock.next_place or Place()).batches
            self._fit.max_batches = max(ready, round(in_all / self._batch))
        self.done = ready >= self._fit.max_batches
        return batch


class _Passes:
    """Over the data, through Lightning's own fetcher."""

    def __init__(self, fetcher: Any) -> None:
        self._fetcher = fetcher

    def __len__(self) -> int:
        return self._fetcher.length or 0

    def __iter__(self) -> Iterator[Any]:
        fetcher = iter(self._fetcher)
        return iter(fetcher.__next__, None)  # a second iter() would start it anew

    def set_epoch(self, epoch: int) -> None:
        for loader in self._fetcher.combined_loader.flattened:
            batches.set_epoch(loader, epoch)


def _check_module(module: Any) -> None:
    takes_iterator = "dataloader_iter" in inspect.signature(module.training_step).parameters
    if takes_iterator or not module.automatic_optimization:
        raise TypeError(
            "adasum: keep= cannot count for a LightningModule with manual optimization, or whose "
            "training_step takes a dataloader_iter, since that takes its own steps. Leave keep out."
        )

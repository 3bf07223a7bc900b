"""Has Hugging Face's Trainer count by the clock.

Its epochs become the tuned run's, which draw their batches from one endless stream. After a step,
callbacks hear of the end of each of the tuned run's steps that it has covered.
"""

import functools
import importlib
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch_adasum._attach.binding import Binding
from torch_adasum._attach.clock import batches
from torch_adasum._attach.clock.clock import Place
from torch_adasum._attach.trainers import counts
from torch_adasum._attach.trainers.counts import Record

Plain = Callable[..., Any]
_KEY = "adasum"  # among the callbacks' states, the one part of a TrainerState that takes more


def attach(trainer: Any, binding: Binding) -> None:
    base: Any = importlib.import_module("transformers").TrainerCallback
    plain_loop = trainer._inner_training_loop

    class AdasumCallback(base):  # type: ignore[misc]
        def on_train_begin(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            binding.bind(trainer.model_wrapped, [trainer.optimizer])
            if not binding.clock.is_loaded:
                binding.clock.total = state.max_steps
                binding.clock.move_to(state.global_step, steps_taken=state.global_step)
                record = Record(_count_ranks(trainer), state.max_steps)
                state.stateful_callbacks[_KEY] = record.state_dict()

    @functools.wraps(plain_loop)
    def loop(*arguments: Any, **keywords: Any) -> Any:
        binding.clock.reset()
        stored = _stored_in(keywords.get("resume_from_checkpoint"))
        is_as_before = stored is None or (stored.batch, stored.clock) == (
            _count_ranks(trainer),
            None,
        )
        if is_as_before and not binding.settings.keep:
            return plain_loop(*arguments, **keywords)
        return _Run(trainer, binding, stored).lead(plain_loop, *arguments, **keywords)

    trainer.add_callback(AdasumCallback())
    trainer._inner_training_loop = loop


def _count_ranks(trainer: Any) -> int:
    """Those with data of their own."""
    sizes = (getattr(trainer, f"get_{kind}_size", lambda: 1)() for kind in ("tp", "cp", "sp"))
    return int(trainer.args.world_size // math.prod(sizes))


def _stored_in(folder: str | None) -> Record | None:
    if folder is None:
        return None
    state = json.loads(Path(folder, "trainer_state.json").read_text(encoding="utf-8"))
    if record := (state.get("stateful_callbacks") or {}).get(_KEY):
        return Record.of(record)
    ranks = len([*Path(folder).glob("rng_state*.pth")])  # each rank leaves one
    return Record(ranks, state["max_steps"]) if ranks else None


class _Run:
    def __init__(self, trainer: Any, binding: Binding, stored: Record | None) -> None:
        self._trainer, self._binding, self._stored = trainer, binding, stored
        self._ranks = _count_ranks(trainer)
        self._batch = counts.batch_of(binding, self._ranks)
        self._window: int = trainer.args.gradient_accumulation_steps
        self._unit = 1.0
        self._uncounted = 0  # steps since the count last moved

    def lead(self, loop: Plain, *arguments: Any, **keywords: Any) -> Any:
        with (
            counts.replaced(
                self._trainer,
                set_initial_training_values=self._plan,
                _init_training_state=self._resume,
                get_batch_samples=self._draw,
            ),
            counts.replaced(
                self._trainer.callback_handler,
                on_train_begin=self._begin,
                on_step_end=self._end_step,
            ),
        ):
            return loop(*arguments, **keywords)

    def _plan(self, plain: Plain, args: Any, loader: Any) -> tuple[Any, ...]:
        _, _, examples, samples, step_samples, _, total = plain(args, loader)
        self._loader, length = loader, batches.length_of(loader)
        self._length = total * self._window  # of an epoch, in batches
        if length:
            in_all = examples / self._trainer._train_batch_size
            drops = args.dataloader_drop_last
            self._length = counts.epoch_length(length, self._ranks, self._batch, in_all, drops)
        self._per_epoch = math.ceil(self._length / self._window)
        if args.max_steps < 0:
            total = math.ceil(args.num_train_epochs * self._per_epoch)
        else:
            samples *= self._batch / self._ranks
        self._total, epochs = total, math.ceil(total / self._per_epoch)
        endless = sys.maxsize  # the clock ends an epoch
        epochs = epochs if length else endless
        return epochs, endless, examples, samples, step_samples, endless * self._window, total

    def _resume(self, plain: Plain, *arguments: Any) -> tuple[int, int]:
        plain(*arguments)
        state, clock = self._trainer.state, self._binding.clock
        clock.reset()
        if state.global_step:
            self._load(self._stored or Record(self._batch, self._total))
        clock.total, clock.is_loaded = self._total, True
        state.max_steps = max(math.ceil(self._total * self._unit - 1e-6), 1)
        if clock.now.progress >= self._total:
            return state.num_train_epochs, 0
        return int(clock.now.progress // self._per_epoch), 0

    def _load(self, stored: Record) -> None:
        state, args, clock = self._trainer.state, self._trainer.args, self._binding.clock
        if stored.clock:
            clock.load_state_dict(stored.clock)
        else:
            place = Place(0, round(state.global_step * self._window * stored.batch))
            if length := batches.length_of(self._loader):
                epoch, done = divmod(round(state.epoch * length), length)
                place = Place(epoch, done, length)
            clock.move_to(state.global_step, steps_taken=state.global_step, place=place)
        before = clock.now.progress
        by_epochs = state.epoch * self._per_epoch if args.max_steps < 0 else None
        progress = stored.carry(before, self._batch, self._total, by_epochs)
        if progress != before:
            progress = max(1, round(progress))
        # The count goes on from the checkpoint's, or new checkpoints would replace older ones.
        self._unit = stored.unit * before / progress
        place = Place(clock.now.place.epoch) if args.ignore_data_skip else clock.now.place
        clock.move_to(progress, place=place)

    def _begin(self, plain: Plain, *arguments: Any) -> Any:
        control, trainer = plain(*arguments), self._trainer
        if type(trainer.lr_scheduler).__name__ not in ("ReduceLROnPlateau", "GreedyLR"):
            counts.follow(trainer.lr_scheduler, self._binding, self._unit)
        self._batches = batches.endless(
            self._loader, self._binding.clock, trainer.get_resumed_dataloader
        )
        self._note_progress()
        return control

    def _draw(self, plain: Plain, _: Any, number: int, *rest: Any) -> Any:
        clock = self._binding.clock
        self._moves, self._epoch = clock.moves, clock.now.progress // self._per_epoch
        if not self._uncounted:
            self._counted, self._loss = self._trainer.state.global_step, self._trainer._tr_loss + 0
        if self._batch == self._ranks and (clock.now.progress + 1) % self._per_epoch == 0:
            number = self._length % number or number  # an epoch's last step takes what is left
        return plain(self._batches, number, *rest)

    def _end_step(self, plain: Plain, args: Any, state: Any, control: Any) -> Any:
        clock = self._binding.current_clock()
        clock.tick_unless_moved(self._moves)
        self._note_progress()
        self._uncounted += 1
        count = min(int(clock.now.progress * self._unit + 1e-9), state.max_steps - 1)
        count = state.max_steps if clock.now.progress >= self._total else max(count, self._counted)
        for state.global_step in range(self._counted + 1, count + 1):
            control = plain(args, state, control)
        if count == self._counted:
            state.global_step = count
            control = self._without_flow(plain, args, state, control)
        else:  # it logs the sum of the losses over the count
            loss, weight = self._trainer._tr_loss, (count - self._counted) / self._uncounted
            loss.sub_(self._loss).mul_(weight).add_(self._loss)
            self._uncounted = 0
        control.should_epoch_stop |= clock.now.progress // self._per_epoch > self._epoch
        return control

    def _without_flow(self, plain: Plain, *arguments: Any) -> Any:
        """Which would evaluate and save again for the same count."""
        handler, flow = (
            self._trainer.callback_handler,
            sys.modules["transformers"].DefaultFlowCallback,
        )
        every = handler.callbacks
        handler.callbacks = [each for each in every if not isinstance(each, flow)]
        try:
            return plain(*arguments)
        finally:
            handler.callbacks = every

    def _note_progress(self) -> None:
        state, clock = self._trainer.state, self._binding.clock
        if (found := clock.now.place.length) and not batches.length_of(self._loader):
            self._per_epoch = math.ceil(found / self._batch / self._window)
        state.epoch = clock.now.progress / self._per_epoch
        record = Record(self._batch, self._total, self._unit, clock.state_dict())
        state.stateful_callbacks[_KEY] = record.state_dict()

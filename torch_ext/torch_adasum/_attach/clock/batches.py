"""A loader's batches, for as many epochs as a run needs, from the clock's place in them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch

from torch_adasum._attach.clock.clock import Clock, Place

Skip = Callable[[Any, int], Iterable[Any]]


def _drop_first(data: Iterable[Any], batches: int) -> Iterable[Any]:
    return itertools.islice(data, batches, None)


def endless(data: Iterable[Any], clock: Clock, skip: Skip = _drop_first) -> Iterator[Any]:
    """`skip` may know how to pass over batches without loading them."""
    length, start = length_of(data), clock.now.place
    skipped = start.batches // clock.count_ranks()
    if length and start.length:  # each rank's batch may have another size now
        skipped = start.batches * length // start.length
    found = start.length  # data without a length shows it by running out
    for epoch in itertools.count(start.epoch):
        set_epoch(data, epoch)
        number = skipped
        for number, batch in enumerate(_after(data, skipped, epoch, skip), skipped + 1):
            ranks = clock.count_ranks()
            clock.next_place = Place(epoch, number * ranks, length * ranks or found)
            yield batch
        if number == 0:
            raise RuntimeError(
                f"adasum: the run needs more batches, but epoch {epoch} of its data has none. Use "
                "data that can start anew, such as a DataLoader, or data that never ends."
            )
        skipped, found = 0, number * clock.count_ranks()


def _after(data: Iterable[Any], skipped: int, epoch: int, skip: Skip) -> Iterable[Any]:
    # Accelerate's loaders all have that method, and say whether it works.
    has_state = hasattr(data, "load_state_dict") and getattr(data, "use_stateful_dataloader", True)
    if not skipped or (has_state and skip is _drop_first):  # its user has loaded that
        return data
    if skipped == length_of(data):
        return []
    # The run that stopped had started its loader, and has stored its generator as it was later.
    with torch.random.fork_rng(devices=[]):
        rest = skip(data, skipped - 1)
        set_epoch(rest, epoch)
        batches = iter(rest)
        next(batches, None)
    return batches


def length_of(data: object) -> int:
    """0 if it has none. A DataLoader has __len__ even then."""
    try:
        return len(data) if isinstance(data, Sized) else 0
    except (TypeError, NotImplementedError):
        return 0


def set_epoch(data: object, epoch: int) -> None:
    """On a loader, and on whichever of its samplers and its dataset shuffle by the epoch."""
    if callable(own := getattr(data, "set_epoch", None)):
        own(epoch)
    for name in ("sampler", "batch_sampler", "dataset"):
        if (inner := getattr(data, name, None)) is not None and inner is not data:
            set_epoch(inner, epoch)

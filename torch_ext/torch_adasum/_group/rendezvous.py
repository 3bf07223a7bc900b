"""How the ranks of a new group meet at the store."""

import json
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

Settings = dict[str, Any]

# All releases meet under these keys, so that unlike ones can tell each other so.
_OWN, _ALL = "card", "cards"


def meet(
    store: dist.Store, rank: int, size: int, timeout: timedelta, own: Settings
) -> tuple[dist.Store, list[Settings]]:
    """Returns a part of the store that no earlier group has used, and every rank's settings.

    Under torchrun the store outlives groups and processes, and group names repeat, so a group made
    after a destroy or a restart would find its predecessor's addresses. Rank 0 therefore draws a
    new generation, and tells it to each rank under a ticket that the rank has just drawn.
    """
    if rank == 0:
        generation = str(store.add("generation", 1))
    else:
        answer = f"answer/{rank}/{store.add(f'ticket/{rank}', 1)}"
        try:
            store.wait([answer], timeout)
        except dist.DistStoreError as error:
            raise dist.DistStoreError(
                f"adasum: the new group's rank 0 did not join within {timeout}"
            ) from error
        generation = store.get(answer).decode()
    fresh = dist.PrefixStore(generation, store)
    fresh.set(f"{_OWN}/{rank}", json.dumps(own))

    if rank == 0:
        _answer_tickets(store, generation, size, timeout)
        everyones = [json.loads(fresh.get(f"{_OWN}/{peer}")) for peer in range(size)]
        fresh.set(_ALL, json.dumps(everyones))
    try:
        fresh.wait([_ALL], timeout)
    except (dist.DistStoreError, dist.DistNetworkError) as error:  # rank 0 may have served it
        raise type(error)(
            "adasum: the new group's ranks did not all join. If rank 0 lives, its error names them."
        ) from error
    return fresh, json.loads(fresh.get(_ALL))


def _answer_tickets(store: dist.Store, generation: str, size: int, timeout: timedelta) -> None:
    begin = time.monotonic()
    absent = list(range(1, size))
    while absent := [peer for peer in absent if not store.check([f"{generation}/{_OWN}/{peer}"])]:
        waited = time.monotonic() - begin
        if waited > timeout.total_seconds():
            raise dist.DistBackendError(
                f"adasum: the new group's ranks {absent} did not join within {timeout}"
            )
        for peer in absent:
            store.set(f"answer/{peer}/{store.add(f'ticket/{peer}', 0)}", generation)
        time.sleep(min(0.001 + waited / 20, 0.2))


def check_shared(by_rank: list[Settings], names: list[str]) -> None:
    for setting in names:
        ranks_with: dict[Any, list[int]] = {}
        for rank, settings in enumerate(by_rank):
            ranks_with.setdefault(settings.get(setting), []).append(rank)
        if len(ranks_with) > 1:
            values = "; ".join(f"{value} on ranks {ranks}" for value, ranks in ranks_with.items())
            raise ValueError(f"adasum: all ranks must have the same {setting}, but it is {values}")

"""Callbacks of futures may make and wait for calls, however many do so at once."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

from support.reference import everyones
from support.signals import late, release
from torch_adasum import ADASUM, grouped_all_reduce

STARTS = {
    "sum": lambda tensor: dist.all_reduce(tensor, async_op=True),
    "grouped": lambda tensor: grouped_all_reduce([tensor], async_op=True),
}


def start_on_both(rank, starts, callbacks):
    """Rank 0 runs the callbacks as such. Rank 1 comes late, and makes their calls in order."""
    late(rank)
    works = [STARTS[name](torch.ones(1)) for name in starts]
    if rank == 1:
        return [callback() for callback in callbacks]
    futures = [
        work.get_future().then(lambda _, callback=callback: callback())
        for work, callback in zip(works, callbacks, strict=True)
    ]
    release()
    return torch.futures.wait_all(futures)


@pytest.mark.ranks(2, timeout=10, limit=15)
@pytest.mark.parametrize("start", STARTS)
def test_a_callback_may_call_the_barrier(rank, start):
    assert start_on_both(rank, [start], [lambda: dist.barrier() or "passed"]) == ["passed"]


@pytest.mark.ranks(2, timeout=10, limit=15)
@pytest.mark.parametrize("starts", [["sum"] * 2, ["grouped", "sum"] * 10], ids=len)
def test_callbacks_make_their_calls_in_the_order_of_their_futures(rank, starts):
    def three_calls(index):
        tensor = torch.full((1,), float(index))
        dist.all_reduce(tensor)
        time.sleep(0.3 * (index == 0))  # long enough for later callbacks to start beside it
        dist.all_reduce(tensor, async_op=True).get_future().wait()
        grouped_all_reduce([tensor])
        return tensor.item()

    indices = range(len(starts))
    results = start_on_both(rank, starts, [lambda i=i: three_calls(i) for i in indices])
    assert results == [8 * index for index in indices]


@pytest.mark.ranks(2, timeout=10, limit=15)
@pytest.mark.parametrize("start", STARTS)
def test_a_callback_may_wait_for_a_later_future_or_for_another_thread(rank, start):
    late(rank)
    first, *_, last = (STARTS[start](torch.ones(1)).get_future() for _ in range(30))
    main_has_it = threading.Event()
    if rank == 0:
        first = first.then(lambda _: main_has_it.wait() and last.wait())
    release()
    last.wait()
    main_has_it.set()
    assert first.wait()[0].item() == 2


@pytest.mark.ranks(2, timeout=10, limit=15)
def test_any_number_of_callbacks_may_wait_for_a_later_future(rank):
    late(rank)
    *earlier, last = (STARTS["grouped"](torch.ones(1)).get_future() for _ in range(9))
    waiting = [each.then(lambda _: last.wait()[0].item()) for each in earlier]
    release()
    assert torch.futures.wait_all(waiting) == [2] * 8


@pytest.mark.ranks(2, timeout=10, limit=15)
def test_so_may_those_of_messages_with_one_of_a_collective(rank):
    late(rank)
    work = grouped_all_reduce([torch.ones(1)], async_op=True)
    if rank == 0:
        receives = [dist.irecv(torch.zeros(1), 1, tag=tag) for tag in range(6)]
        *earlier, last = (each.get_future() for each in receives)
        earlier.append(work.get_future())
        waiting = [each.then(lambda _: last.wait()[0].item()) for each in earlier]
    release()
    for tag in range(6):
        dist.send(torch.ones(1), 0, tag=tag) if rank else receives[tag].wait()
        dist.barrier()
    assert rank == 1 or torch.futures.wait_all(waiting) == [1] * 6


@pytest.mark.ranks(2, timeout=10, limit=15)
def test_many_callbacks_of_messages_may_wait_for_futures_of_messages(rank):
    def answer(tag, tensor):
        return lambda _: dist.isend(tensor + 1, 1, tag=tag).get_future().wait()

    tags = range(30)
    if rank == 0:
        tensors = [torch.zeros(1) for _ in tags]
        futures = [
            dist.irecv(tensors[tag], 1, tag=tag).get_future().then(answer(tag, tensors[tag]))
            for tag in tags
        ]
        release()
        torch.futures.wait_all(futures)
    else:
        late(rank)
        for tag in tags:
            dist.send(torch.full((1,), float(tag)), 0, tag=tag)
        answers = torch.zeros(len(tags))
        for work in [dist.irecv(answers[tag], 0, tag=tag) for tag in tags]:
            work.wait()
        assert answers.tolist() == [tag + 1 for tag in tags]


@pytest.mark.ranks(2, timeout=10, limit=15)
def test_a_blocked_callback_of_a_message_holds_up_no_collective(rank):
    tensor = torch.ones(1)
    if rank == 1:
        for tag in range(2):
            late(rank, f"send {tag}")
            dist.send(tensor, 0, tag=tag)
        late(rank)
        for _ in range(2):
            dist.all_reduce(tensor)
        dist.send(tensor, 0, tag=2)
        return
    last, blocked, chain = torch.zeros(1), threading.Event(), []

    def block(_):
        blocked.set()
        dist.recv(last, 1, tag=2)

    def receive_again(_):
        chain.append(dist.irecv(torch.zeros(1), 1, tag=1).get_future().then(block))
        release("send 1")

    first = dist.irecv(torch.zeros(1), 1, tag=0).get_future().then(receive_again)
    release("send 0")
    blocked.wait()
    twice = STARTS["sum"](tensor).get_future().then(lambda _: dist.all_reduce(tensor))
    release()
    torch.futures.wait_all([first, twice, *chain])
    assert last.item() == 4


@pytest.mark.ranks(2, timeout=10, limit=15)
def test_a_slow_callback_holds_up_no_call(rank):
    late(rank)
    go_on = threading.Event()
    work = dist.all_reduce(torch.ones(1), ADASUM, async_op=True)
    blocked = work.get_future().then(lambda _: rank == 1 or go_on.wait())
    release()
    tensor = torch.tensor([1.0, rank])
    dist.all_reduce(tensor, ADASUM)
    go_on.set()
    assert (tensor.tolist(), blocked.wait()) == ([1.25, 0.75], True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("start", STARTS)
def test_a_future_is_done_once_its_work_is(start):
    for _ in range(50):
        work = STARTS[start](torch.ones(1))
        future = work.get_future()
        work.wait()
        assert future.value()[0].item() == work.get_future().value()[0].item() == 2


@pytest.mark.ranks(2, timeout=10, limit=15)
def test_destroy_lets_a_callback_make_its_calls(rank):
    def slowly(_):
        time.sleep(0.2)
        return everyones(rank)

    late(rank)
    future = STARTS["sum"](torch.ones(1)).get_future().then(slowly)
    release()
    dist.group.WORLD.shutdown()
    assert future.wait() == [0, 1]

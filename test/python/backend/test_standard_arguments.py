"""Standard calls with unusual arguments, bad ones, and ones that differ between ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import ones, zeros
from torch.distributed import P2POp, ReduceOp

from torch_adasum import ADASUM, grouped_all_reduce

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.ranks(2)
def test_all_gather_and_reduce_scatter_take_uneven_sizes(rank):
    parts = [zeros(1), zeros(2)]
    dist.all_gather(parts, torch.full((1 + rank,), 1.0 + rank))
    assert [each.tolist() for each in parts] == [[1], [2, 2]]
    dist.reduce_scatter(own := zeros(1 + rank), parts)
    assert own.tolist() == [[2], [4, 4]][rank]


@pytest.mark.ranks(2)
def test_inputs_may_be_expanded(rank):
    tensor = zeros(3) if rank else ones(1).expand(3)
    dist.broadcast(tensor, 0)
    assert tensor.tolist() == [1, 1, 1]
    dist.reduce(tensor, 1)
    assert tensor.tolist() == [1 + rank] * 3


@pytest.mark.ranks(3)
@pytest.mark.parametrize("length", [1, 100_000])
def test_an_output_may_lie_in_its_input(rank, size, length):
    def rows(of):
        return (torch.arange(size) + 10.0 * of)[:, None].repeat(1, length)

    for in_place in (True, False):
        row = rank if in_place else 0
        whole = rows(rank)
        dist.reduce_scatter_tensor(whole[row], whole.view(-1))
        assert whole[row].eq(size * rank + 30).all()
        whole = rows(rank)
        dist.all_gather_into_tensor(whole.view(-1), whole[row])
        assert torch.equal(whole, (10 + in_place) * rows(0))
        whole = rows(rank)
        dist.scatter(whole[row], list(whole) if rank == 1 else None, 1)
        assert whole[row].eq(10 + rank).all()
    whole = rows(rank)
    dist.all_to_all_single(whole, whole)
    assert torch.equal(whole, 10 * rows(0) + rank)


@pytest.mark.ranks(2)
def test_a_coalesced_input_may_lie_in_a_later_output(rank):
    for _ in range(10):
        first, second = zeros(2, 100_000), ones(2, 100_000)
        outputs, inputs = [first, second], [second[rank], torch.full((100_000,), 2.0)]
        dist.group.WORLD.allgather_into_tensor_coalesced(outputs, inputs).wait()
        assert first.eq(1).all()
        assert second.eq(2).all()


# What the error says, and calls that give it when rank 2 is the odd one.
MISMATCHES = {
    "the number of elements: 4 on ranks 0, 1; 8 on rank 2": [
        lambda odd: dist.all_reduce(ones(4 + 4 * odd)),
        lambda odd: dist.broadcast(ones(4 + 4 * odd), 0),
        lambda odd: dist.reduce(ones(4 + 4 * odd), 0),
        lambda odd: dist.scatter(
            ones(4 + 4 * odd), [ones(4)] * 3 if dist.get_rank() == 0 else None
        ),
    ],
    "the number of elements: 4 on ranks 0, 1; 400000 on rank 2": [
        lambda odd: dist.all_reduce(ones(400_000 if odd else 4)),
        lambda odd: dist.broadcast(ones(400_000 if odd else 4), 2),
    ],
    "the number of elements in rank 0's part: 1 on ranks 0, 1; 2 on rank 2": [
        lambda odd: dist.all_gather_into_tensor(ones(3 + 3 * odd), ones(1 + odd)),
        lambda odd: dist.reduce_scatter_tensor(ones(1 + odd), ones(3 + 3 * odd)),
    ],
    "the number of elements that rank 0 sends to rank 2: 1 on rank 0; 2 on rank 2": [
        lambda odd: dist.all_to_all_single(ones(3 + odd), ones(3), [1 + odd, 1, 1], [1, 1, 1]),
    ],
    "the dtype: float32 on ranks 0, 1; int32 on rank 2": [
        lambda odd: dist.broadcast(ones(1, dtype=torch.int32 if odd else None), 0),
    ],
    "the root: 0 on ranks 0, 1; 1 on rank 2": [lambda odd: dist.broadcast(ones(1), int(odd))],
    "the op: MAX on rank 2; SUM on ranks 0, 1": [
        lambda odd: dist.all_reduce(ones(1), ReduceOp.MAX if odd else ReduceOp.SUM),
    ],
    "the op: ADASUM on rank 2; SUM on ranks 0, 1": [
        lambda odd: dist.all_reduce(ones(1), ADASUM if odd else ReduceOp.SUM),
    ],
    "the kind of call: ALLREDUCE on ranks 0, 1; BROADCAST on rank 2": [
        lambda odd: dist.broadcast(ones(1), 0) if odd else dist.all_reduce(ones(1)),
    ],
    "the call: all_reduce on ranks 0, 1; grouped_all_reduce on rank 2": [
        lambda odd: grouped_all_reduce([ones(1)]) if odd else dist.all_reduce(ones(1)),
    ],
}


@pytest.mark.ranks(3)
def test_every_rank_is_told_how_the_calls_differ_and_can_go_on(rank, size):
    for difference, calls in MISMATCHES.items():
        for call in calls:
            with pytest.raises(dist.DistBackendError, match=f"ranks disagree on {difference}$"):
                call(rank == 2)
    tensor = torch.full((4 + 4 * rank,), float(rank))
    with pytest.raises(dist.DistBackendError):
        dist.broadcast(tensor, 0)
    assert tensor.eq(rank).all()
    dist.all_reduce(tensor := ones(1))
    assert tensor.item() == size


@pytest.mark.ranks(9)
@pytest.mark.transports("shared")
def test_many_ranks_find_a_route_that_two_disagree_on(rank, size):
    expected = [1 + (rank == 8 and peer == 3) for peer in range(size)]
    with pytest.raises(dist.DistBackendError, match="rank 3 sends to rank 8: 1 on rank 3; 2 on"):
        dist.all_to_all_single(zeros(sum(expected)), ones(size), expected, [1] * size)


@pytest.mark.ranks(2)
def test_a_call_that_one_rank_refused_is_not_paired_with_its_next(rank):
    if rank == 0:
        with pytest.raises(RuntimeError, match="single memory location"):
            dist.all_reduce(ones(1).expand(3))
    with pytest.raises(dist.DistBackendError, match="just before were refused"):
        dist.all_reduce(ones(3))


@pytest.mark.ranks(2)
def test_a_rank_outside_the_group_is_refused():
    for call in (dist.send, dist.recv, dist.broadcast, dist.reduce):
        with pytest.raises(ValueError, match="names rank 100, but the group has the ranks 0 to 1"):
            call(ones(1), 100)
    dist.barrier()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("step", [1, -1])
def test_a_batched_send_to_oneself_is_a_copy(rank, step):
    sent, got = torch.arange(100_000.0), zeros(100_000, 2)[:, 0]
    batch = [P2POp(dist.isend, sent, rank), P2POp(dist.irecv, got, rank)]
    for work in dist.batch_isend_irecv(batch[::step]):
        work.wait()
    assert torch.equal(got, sent)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("length", [0, 3, 1_000_000])
def test_a_message_may_be_shorter_than_its_receive(rank, length):
    tensor = zeros(length + 2) if rank else ones(length)
    (dist.recv if rank else dist.send)(tensor, 1 - rank)
    assert tensor[:length].eq(1).all()
    assert tensor[length:].eq(0).all()


@pytest.mark.ranks(2)
@pytest.mark.transports("shared")
def test_a_message_that_is_too_long_is_an_error(rank):
    if rank == 0:
        dist.send(ones(8), 1)
    else:
        with pytest.raises(dist.DistBackendError, match="message: 16 on rank 1; 32 on rank 0"):
            dist.recv(zeros(4), 0)

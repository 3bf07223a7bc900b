"""The standard calls keep their meaning."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from torch_adasum import ADASUM

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def value(rank, part=0):
    return torch.arange(6.0).view(2, 3) + 10 * rank + 100 * part


def total(size, part=0):
    return sum(value(rank, part) for rank in range(size))


# Each takes a function that places a tensor, and returns its Work, outputs and expected values.
def broadcast(place, rank, size):
    tensor = place(value(rank))
    return dist.broadcast(tensor, 1, async_op=True), [tensor], [value(1)]


def all_reduce(place, rank, size):
    tensor = place(value(rank))
    return dist.all_reduce(tensor, async_op=True), [tensor], [total(size)]


def all_reduce_average(place, rank, size):
    tensor = place(value(rank))
    return dist.all_reduce(tensor, ReduceOp.AVG, async_op=True), [tensor], [total(size) / size]


def reduce_average(place, rank, size):
    tensor = place(value(rank))
    work = dist.reduce(tensor, 1, ReduceOp.AVG, async_op=True)
    return work, [tensor] * (rank == 1), [total(size) / size] * (rank == 1)


def all_gather(place, rank, size):
    outputs = [place(value(-1)) for _ in range(size)]
    work = dist.all_gather(outputs, place(value(rank)), async_op=True)
    return work, outputs, [value(peer) for peer in range(size)]


def all_gather_into_tensor(place, rank, size):
    output = place(torch.zeros(size, 2, 3))
    work = dist.all_gather_into_tensor(output, place(value(rank)), async_op=True)
    return work, [output], [torch.stack([value(peer) for peer in range(size)])]


def gather(place, rank, size):
    outputs = [place(value(-1)) for _ in range(size * (rank == 1))]
    work = dist.gather(place(value(rank)), outputs or None, 1, async_op=True)
    return work, outputs, [value(peer) for peer in range(len(outputs))]


def scatter(place, rank, size):
    output = place(value(-1))
    inputs = [place(value(peer)) for peer in range(size)] if rank == 1 else None
    return dist.scatter(output, inputs, 1, async_op=True), [output], [value(rank)]


def reduce_scatter(place, rank, size):
    output = place(value(-1))
    inputs = [place(value(rank, part)) for part in range(size)]
    return dist.reduce_scatter(output, inputs, async_op=True), [output], [total(size, rank)]


def reduce_scatter_average(place, rank, size):
    output = place(value(-1))
    whole = place(torch.cat([value(rank, part) for part in range(size)]))
    work = dist.reduce_scatter_tensor(output, whole, ReduceOp.AVG, async_op=True)
    return work, [output], [total(size, rank) / size]


def all_to_all_single(place, rank, size):
    output = place(torch.zeros(2 * size, 3))
    whole = place(torch.cat([value(rank, part) for part in range(size)]))
    work = dist.all_to_all_single(output, whole, async_op=True)
    return work, [output], [torch.cat([value(peer, rank) for peer in range(size)])]


def all_to_all_uneven(place, rank, size):
    outputs = [place(torch.zeros(2, peer + 1)) for peer in range(size)]
    inputs = [place(value(rank, part)[:, : rank + 1]) for part in range(size)]
    work = dist.all_to_all(outputs, inputs, async_op=True)
    return work, outputs, [value(peer, rank)[:, : peer + 1] for peer in range(size)]


def receive(place, rank, size):
    output = place(value(-1))
    dist.isend(place(value(rank)), (rank + 1) % size)  # dropping its Work must not lose it
    return dist.irecv(output, (rank - 1) % size), [output], [value((rank - 1) % size)]


MOVES = [
    broadcast,
    all_gather,
    all_gather_into_tensor,
    gather,
    scatter,
    all_to_all_single,
    all_to_all_uneven,
    receive,
]
REDUCTIONS = [
    all_reduce,
    all_reduce_average,
    reduce_average,
    reduce_scatter,
    reduce_scatter_average,
]


def check(work, outputs, expected):
    work.get_future().wait()
    assert work.is_completed()
    assert [output.tolist() for output in outputs] == [each.tolist() for each in expected]
    assert work.wait()
    assert work.wait()
    assert work.exception() is None


@pytest.mark.ranks(3)
@pytest.mark.parametrize("call", MOVES + REDUCTIONS)
def test_contiguous_and_strided(rank, size, call):
    check(*call(lambda tensor: tensor.contiguous(), rank, size))

    surroundings = []

    def strided(tensor):
        base = torch.stack([tensor, torch.full_like(tensor, -7)], -1)
        surroundings.append(base[..., 1])
        return base[..., 0]

    check(*call(strided, rank, size))
    assert all(each.eq(-7).all() for each in surroundings)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.int16, torch.float8_e5m2, torch.bfloat16], ids=str)
def test_any_dtype_can_be_moved(rank, size, dtype):
    for call in MOVES:
        work, outputs, expected = call(lambda tensor: tensor.to(dtype), rank, size)
        check(work, outputs, [each.to(dtype) for each in expected])


@pytest.mark.ranks(2)
def test_parameters_and_inference_tensors(rank, size):
    for call in REDUCTIONS:
        check(*call(lambda tensor: torch.nn.Parameter(tensor.mT.contiguous().mT), rank, size))
        with torch.inference_mode():
            check(*call(lambda tensor: tensor.mT.contiguous().mT, rank, size))


@pytest.mark.ranks(3)
def test_objects_and_sparse_tensors(rank, size):
    gathered = [None] * size
    dist.all_gather_object(gathered, {"rank": rank})
    assert gathered == [{"rank": peer} for peer in range(size)]
    objects = ["x" * rank]
    dist.broadcast_object_list(objects, 2)
    assert objects == ["xx"]
    dist.scatter_object_list(objects, list(range(size)), 0)
    assert objects == [rank]

    sparse = torch.eye(size)[rank].to_sparse()
    dist.all_reduce(sparse)
    assert sparse.to_dense().tolist() == [1] * size


@pytest.mark.ranks(3)
def test_point_to_point(rank, size):
    if rank == 0:
        sources = {dist.recv(got := torch.zeros(1)): got.item() for _ in range(size - 1)}
        assert sources == {1: 1, 2: 2}
    else:
        dist.send(torch.tensor([float(rank)]), 0)

    after, before = (rank + 1) % size, (rank - 1) % size
    first, second = torch.zeros(2, 3), torch.zeros(2, 3)
    operations = [
        dist.P2POp(dist.isend, value(rank, 1), after, tag=1),
        dist.P2POp(dist.isend, value(rank, 2), after, tag=2),
        dist.P2POp(dist.irecv, second, before, tag=2),
        dist.P2POp(dist.irecv, first, before, tag=1),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    assert torch.equal(first, value(before, 1))
    assert torch.equal(second, value(before, 2))
    with pytest.raises(ValueError, match="reserved"):
        dist.send(first, after, tag=0x7ADA5000)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("device", [None, torch.device("cpu")], ids=str)
def test_the_coalescing_manager(rank, size, device):
    gathered = [torch.zeros(4, 3), torch.zeros(2, dtype=torch.int64)]
    with dist._coalescing_manager(device=device):
        dist.all_gather_into_tensor(gathered[0], value(rank))
        dist.all_gather_into_tensor(gathered[1], torch.tensor([rank]))
    assert torch.equal(gathered[0], torch.cat([value(0), value(1)]))
    assert gathered[1].tolist() == [0, 1]

    parts = [torch.zeros(2, 3), torch.zeros(1, dtype=torch.int64)]
    with dist._coalescing_manager(device=device):
        for part, whole in zip(parts, gathered, strict=True):
            dist.reduce_scatter_tensor(part, whole)
    assert torch.equal(parts[0], size * value(rank))
    assert parts[1].item() == size * rank

    with pytest.raises(TypeError, match="int64"), dist._coalescing_manager(device=device):
        dist.all_reduce(parts[1], op=ADASUM)
    check(*all_reduce(torch.clone, rank, size))


@pytest.mark.ranks(2)
def test_a_batch_of_different_calls_has_one_work(rank):
    first, second = value(rank), value(rank, 1)
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        dist.broadcast(first, 0, async_op=True)
        dist.broadcast(second, 1, async_op=True)
    (work,) = manager.works
    check(work, work.get_future().wait(), [value(0), value(1, 1)])


@pytest.mark.ranks(2)
def test_all_gather_coalesced(rank, size):
    outputs = [[torch.zeros(2, 3), torch.zeros(1)] for _ in range(size)]
    dist.all_gather_coalesced(outputs, [value(rank), torch.tensor([float(rank)])])
    for peer in range(size):
        assert torch.equal(outputs[peer][0], value(peer))
        assert outputs[peer][1].item() == peer


@pytest.mark.ranks(2)
def test_bad_arguments_leave_the_group_usable(rank, size):
    with pytest.raises(ValueError, match="pairs a tensor of 6 elements with one of 12, but got 5"):
        dist.all_gather_into_tensor(torch.zeros(5), value(rank))
    with pytest.raises(TypeError, match="BAND"):
        dist.all_reduce(value(rank), ReduceOp.BAND)
    with pytest.raises(RuntimeError, match="single memory location"):
        dist.all_reduce(torch.ones(1).expand(3))
    check(*all_reduce(torch.clone, rank, size))


@pytest.mark.ranks(4)
def test_split_group(rank):
    # dist.split_group insists on a GPU, but this is the call that it makes.
    members = [rank % 2, rank % 2 + 2]
    group = dist.group.WORLD.split_group(members, group_name=f"split{rank % 2}")
    tensor = torch.tensor([1.0, rank // 2]) * (1 + rank % 2)
    group.allreduce([tensor], ADASUM).wait()
    assert (group.rank(), group.size()) == (rank // 2, 2)
    assert (tensor / (1 + rank % 2)).tolist() == [1.25, 0.75]
    group.shutdown()


@pytest.mark.ranks(2)
def test_two_threads_split_one_group_at_once():
    def total_on(name):
        group, total = dist.group.WORLD.split_group([0, 1], group_name=name), torch.ones(1)
        group.allreduce([total]).wait()
        group.shutdown()
        return total.item()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(total_on, ["one", "other"])) == [2, 2]


@pytest.mark.ranks(2)
def test_sequence_numbers_and_profiler_events():
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1), op=ADASUM)
        dist.barrier()
    assert backend._get_sequence_number_for_group() == 3
    names = [event.name for event in profile.events() if event.name.startswith("adasum:")]
    names = [name for name in names if not name.endswith((":wait", ":work"))]
    assert names == ["adasum:all_reduce", "adasum:all_reduce(ADASUM)", "adasum:barrier"]

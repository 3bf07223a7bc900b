"""One rank's gradient that is far too long does not take over the step."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from support import reference
from support.attached import stretch_of, whole
from support.clocked import logged
from torch_adasum import attach

pytestmark = pytest.mark.transports("shared")


class Probe:
    """A layer whose gradient is its input."""

    def __init__(self, wrap=DistributedDataParallel, **arguments):
        self.model = wrap(nn.Linear(200, 1, bias=False))
        self.optimizer = torch.optim.SGD(self.model.parameters())
        self.attachment = attach(self.model, self.optimizer, **arguments)

    def step(self, gradient):
        self.optimizer.zero_grad()
        self.model(gradient).sum().backward()
        self.optimizer.step()
        return whole(next(self.model.parameters()).grad)[0].double()

    def cut(self):
        return [self.attachment.stats()[f"adasum/cut_{each}"] for each in ("rank", "share")]


@pytest.mark.ranks(4)
@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard], ids=["ddp", "fsdp"])
def test_it_is_cut_to_the_median_and_its_rank_is_named_once(rank, size, wrap):
    inputs = reference.gradients(size, (200,))
    noise = torch.randn(200, generator=torch.Generator().manual_seed(0))
    healthy, faulty = Probe(wrap, keep="loss"), Probe(wrap, keep="loss")
    with logged() as lines:
        for _ in range(2):
            healthy.step(inputs[rank])
            result = faulty.step(1000 * noise if rank == 2 else inputs[rank])
    median = sorted(inputs[i].norm() for i in (0, 1, 3))[2]
    expected, length = reference.normalized([*inputs[:2], noise * median / noise.norm(), inputs[3]])
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-5)
    assert stretch_of(faulty.attachment) == pytest.approx(length)
    assert faulty.attachment.advance == pytest.approx(healthy.attachment.advance, rel=0.03)
    assert (faulty.cut(), healthy.cut()) == ([2, 1], [-1, 0])
    assert ["rank 2 was far longer" in each for each in lines] == [True] * (rank == 0)


@pytest.mark.ranks(4)
def test_what_it_lets_through(rank, size):
    inputs, probe = reference.gradients(size, (200,)), Probe()
    cases = {
        "a rare token": [1, 0, 0, 0],
        "too few to tell": [1000, 1, 0, 0],
        "as many long as short": [1000, 1000, 1, 1],
        "a hard batch": [20, 1, 1, 1],
    }
    for name, factors in cases.items():
        given = [each * factor for each, factor in zip(inputs, factors, strict=True)]
        expected, _ = reference.normalized(given)
        torch.testing.assert_close(
            probe.step(given[rank]), expected, rtol=1e-5, atol=1e-3, msg=name
        )
        assert probe.cut() == [-1, 0]
    assert probe.step(inputs[rank] * (torch.inf if rank == 1 else 1)).isnan().all()

"""Under Elastic, the clock follows the members."""

import pytest
import torch
import torch.distributed as dist
import torchft  # noqa: F401  (forked workers then have it for free)
from torch.optim.lr_scheduler import LambdaLR

from backend.test_reconfigure import needs_reconfigure
from support.attached import RATE, attached_ddp, batch
from support.clocked import ClockedRun
from support.elastic import (  # noqa: F401
    History,
    die,
    own_lighthouse,
    start_alone,
    until_all_have_joined,
)
from torch_adasum import Elastic

pytestmark = [needs_reconfigure, pytest.mark.transports("shared")]

TOTAL = 14


def join_and_lose(rank, lighthouse):
    """Rank 0 starts alone, the others join it, and rank 2 is lost in the middle of a step."""
    shared, history = start_alone(), History()
    model, optimizer, attachment = attached_ddp(tuned_for=2, keep="loss")
    schedule = attachment.follow(LambdaLR(optimizer, lambda step: 1 - step / TOTAL))
    if rank > 0:
        shared.wait([f"may join {rank}"])
    elastic = Elastic(
        model, optimizer, state={"schedule": schedule, "history": history}, lighthouse=lighthouse
    )

    def take_step():
        with elastic:
            optimizer.zero_grad()
            loss = model(batch(dist.get_rank(), attachment.steps_taken))
            if rank == 2 and history.has_been(3):
                die()
            loss.backward()
            optimizer.step()
            schedule.step()
            history.sizes.append(dist.get_world_size())

    for _ in range(0 if rank else 3):
        take_step()
    shared.set(f"may join {rank + 1}", "")
    until_all_have_joined(elastic, 3)
    for _ in attachment.steps(TOTAL):
        take_step()

    assert history.sizes[:6] == [1, 1, 1, 3, 3, 2]
    expected = ClockedRun(1, tuned_for=2)
    for expected.size in history.sizes:
        assert expected.progress < TOTAL
        expected.run(expected.progress + 0.1, lambda step: RATE * (1 - step / TOTAL))
    assert expected.progress >= TOTAL
    torch.testing.assert_close([*model.parameters()], [*expected.model.parameters()])


def test_a_job_that_loses_a_rank_takes_more_steps(workers, lighthouse):
    workers.run(3, join_and_lose, {"rank": None, "lighthouse": lighthouse}, victim=2)

"""What the flight recorder, the profiler and the warning of a straggler say."""

import contextlib
import json
import pickle
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from backend.test_failures import captured_stderr
from backend.test_losses import CALLS
from backend.test_waiting import barrier_within, exchange
from support.attached import Model, attached_ddp, batch
from support.launch import python
from support.signals import late, release, store
from torch_adasum import ADASUM, DistributedOptimizer, grouped_all_reduce

pytestmark = pytest.mark.transports("shared")
c10d = torch._C._distributed_c10d


def make_calls_and_dump(rank, folder, skips):
    x, y = torch.ones(3, 4), torch.ones(3, 4)
    for call in CALLS.values():
        call(x, y, rank)
    grouped_all_reduce([x, y], op=ADASUM)
    dist.gather(x[0], list(y) if rank == 0 else None)
    dist.scatter(y[0], list(x) if rank == 0 else None, src=0)
    dist.all_gather([torch.ones(1), torch.ones(1), torch.ones(2)], torch.ones(1 + rank // 2))
    dist.barrier()
    if skips and rank != 1:
        with pytest.raises(dist.DistBackendError):
            barrier_within(0.3)
        store().set("failed", "")
    elif skips:
        store().wait(["failed"])
    Path(folder, f"trace_{rank}").write_bytes(c10d._dump_fr_trace())


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.long
def test_torchs_analyser_finds_the_rank_that_skipped_a_call_and_no_other(workers, tmp_path, skips):
    workers.stop()  # a recorder keeps the calls of earlier tests, which differ between workers
    workers.run(3, make_calls_and_dump, {"rank": None, "folder": tmp_path, "skips": skips})
    analyser = ["-m", "torch.distributed.flight_recorder.fr_trace", tmp_path, "--prefix", "trace_"]
    result = python(tmp_path.parent, *analyser)
    said = result.stdout + result.stderr
    assert "Collective" not in said.replace("Collective sequence number: 14", ""), said
    assert ("missing ranks: {1}" in said.lower()) == skips, said


@pytest.mark.ranks(2)
def test_the_dump_has_gloos_calls_in_order_and_keeps_the_latest(rank):
    gloo = dist.new_group(backend="gloo")
    for _ in range(2100):
        dist.barrier()
    dist.all_reduce(torch.ones(2), group=gloo)
    dist.all_reduce(torch.ones(2, 3), ADASUM)
    for dump in pickle.loads(c10d._dump_fr_trace()), json.loads(c10d._dump_fr_trace_json()):
        first, *_, theirs, ours = entries = dump["entries"]
        assert len(entries) == 2001
        assert ours["record_id"] - first["record_id"] == 2000
        assert (theirs["profiling_name"], theirs["input_sizes"]) == ("gloo:all_reduce", [[2]])
        assert (ours["adasum_call"], ours["input_sizes"]) == ("all_reduce(ADASUM)", [[6]])
        assert (ours["collective_seq_id"], ours["state"]) == (2101, "completed")
        assert dump["pg_config"][ours["process_group"][0]]["ranks"] == "[0, 1]"

    if rank == 0:
        work = dist.barrier(async_op=True)
        entries = pickle.loads(c10d._dump_fr_trace(onlyActive=True))["entries"]
        assert [each["adasum_call"] for each in entries if "adasum_call" in each] == ["barrier"]
        store().set("dumped", "")
        work.wait()
    else:
        store().wait(["dumped"])
        dist.barrier()


@pytest.mark.ranks(2)
@pytest.mark.transports("shared", "gloo")
def test_the_profiler_shows_waiting_apart_from_work(rank):
    weight = nn.Parameter(torch.ones(3))
    optimizer = DistributedOptimizer(torch.optim.SGD([weight], 1))
    optimizer.step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.barrier()
        time.sleep(0.6 * rank)
        dist.broadcast(torch.ones(1), 0, async_op=True).wait()
        time.sleep(0.6 * rank)
        optimizer.step()
    seconds = {each.key: each.cpu_time_total / 1e6 for each in profile.key_averages()}
    if rank == 0:
        assert seconds["adasum:broadcast:wait"] > seconds["adasum:broadcast:work"]
        assert seconds["adasum:census"] > seconds["adasum:grouped_all_reduce:work"]
    assert {"adasum:broadcast", "adasum:barrier:wait"} <= seconds.keys()


@pytest.mark.ranks(2)
def test_a_call_may_outlive_the_profiler(rank):
    for round in range(5):
        late(rank, f"stopped {round}")
        with torch.profiler.profile() if rank == 0 else contextlib.nullcontext():
            work = dist.all_reduce(total := torch.ones(4), async_op=True)
            message = exchange(torch.ones(1), rank)
            time.sleep(0.05)
        release(f"stopped {round}")
        work.wait()
        message.wait()
        assert total.tolist() == [2] * 4


@pytest.mark.ranks(2)
def test_a_call_may_end_under_a_profiler_of_all_threads(rank):
    late(rank)
    with torch.profiler.profile():
        work = dist.all_reduce(total := torch.ones(4), async_op=True)
    everywhere = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=everywhere):
        release()
        work.wait()
    assert total.tolist() == [2] * 4


@pytest.mark.ranks(3)
@pytest.mark.transports("shared", "gloo")
def test_a_rank_that_is_late_on_every_step_is_named_once(rank):
    model, optimizer, attachment = attached_ddp(Model(), ddp={"bucket_cap_mb": 1e-4})
    assert attachment.stats()["adasum/late_rank"] == -1
    with captured_stderr() as stderr:
        verdicts, step, begin = set(), 0, time.monotonic()
        while len(verdicts - {0}) < 2:
            time.sleep(0.1 * (rank == 1))
            model(batch(rank, step)).backward()
            optimizer.step()
            verdicts.add((stats := attachment.stats())["adasum/late_seconds"])
            step += 1
        assert stderr().count("rank 1 is late again and again") == (rank == 0)
    assert stats["adasum/late_rank"] == 1
    assert 0.1 <= stats["adasum/late_share"] <= 1
    # It is not counted again for each of the three buckets.
    assert 2 <= stats["adasum/late_seconds"] <= time.monotonic() - begin

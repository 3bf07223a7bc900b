"""A process that was dropped, paused or started late never trains as a job of its own."""

import ctypes
import logging
import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchft  # noqa: F401  (forked workers then have it for free)

from backend.test_reconfigure import needs_reconfigure
from support.attached import batch
from support.elastic import (
    DECAY,
    History,
    die,
    forked_lighthouse,
    make_replica,
    reference_weights,
    start_alone,
    until_all_have_joined,
    wait_until,
)
from torch_adasum import Elastic, JobFinished
from torch_adasum._elastic import probe, record
from torch_adasum._elastic.lighthouse import Lighthouse

pytestmark = [needs_reconfigure, pytest.mark.transports("shared")]


class Process:
    """One of a job's, with the manual's loop. A stopped one could hold a FileStore's lock, so they
    tell each other of events through files.
    """

    def __init__(self, rank, lighthouse, folder, kind="attach"):
        self.rank, self.lighthouse, self.folder = rank, lighthouse, folder
        self.tell(f"pid {rank}", os.getpid())
        start_alone(timeout=1800)
        self.model, self.optimizer = make_replica(kind, "cpu")
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, DECAY)
        self.history = History()

    def tell(self, event, value=""):
        (self.folder / f"new {self.rank}").write_text(str(value))
        (self.folder / f"new {self.rank}").replace(self.folder / event)

    def has_heard(self, event):
        return (self.folder / event).exists()

    def hear(self, event):
        wait_until(lambda: self.has_heard(event))
        return (self.folder / event).read_text()

    def signal(self, rank, how):
        os.kill(int(self.hear(f"pid {rank}")), how)

    def await_stop_of(self, rank):
        status = Path(f"/proc/{self.hear(f'pid {rank}')}/status")
        wait_until(lambda: "(stopped)" in status.read_text())

    def join(self, step=0):
        state = {"schedule": self.schedule, "history": self.history}
        self.elastic = Elastic(
            self.model, self.optimizer, state=state, step=step, lighthouse=self.lighthouse
        )

    def train(self, is_done, reach=lambda place: None):
        while not is_done():
            with self.elastic:
                reach("start")
                self.optimizer.zero_grad()
                self.model(batch(dist.get_rank(), self.elastic.step)).backward()
                reach("reduced")
                self.optimizer.step()
                self.schedule.step()
                self.history.sizes.append(dist.get_world_size())
                reach("stepped")

    def train_through(self, *sizes, reach=lambda place: None):
        self.train(lambda: self.history.has_been(*sizes), reach)

    def finish(self):
        """Returns what a program would save."""
        dist.destroy_process_group()
        self.tell("finished")
        self.tell(f"finished {self.rank}")
        return self.history.sizes, [each.tolist() for each in self.model.parameters()]


def run(workers, count, function, folder, min_replicas=1, victim=None, limit=60, **arguments):
    with forked_lighthouse(min_replicas) as address:
        arguments |= {"rank": None, "lighthouse": address, "folder": folder}
        return workers.run(count, function, arguments, victim=victim, limit=limit)


def check_one_job(workers, results, kind="attach"):
    saved = [each for each in results.values() if each is not None]
    assert all(each == saved[0] for each in saved)
    workers.run(1, check_weights, {"kind": kind, "sizes": saved[0][0], "weights": saved[0][1]})


def check_weights(kind, sizes, weights):
    saved = [torch.tensor(each, dtype=torch.float64) for each in weights]
    torch.testing.assert_close(saved, reference_weights(kind, sizes), rtol=0, atol=1e-7)


def start_after_the_end(**place):
    process = Process(**place)
    if process.rank == 0:
        process.join()
        process.train(lambda: process.elastic.step == 5)
        process.finish()
        return
    process.hear("finished")
    for step in 0, 4:
        with pytest.raises(JobFinished, match=r"finished at step 5.*ADASUM_JOB"):
            process.join(step)
    if process.rank == 1:  # the last checkpoint is the job's own state
        process.hear("refused")
        process.join(5)
        process.train(lambda: process.elastic.step == 6)
        process.finish()
        process.tell("finished again")
    else:
        process.tell("refused")
        process.hear("finished again")
        os.environ["ADASUM_JOB"] = "another"
        process.join()
        assert (process.elastic.step, dist.get_world_size()) == (0, 1)


def test_a_late_start_needs_the_last_checkpoint_or_a_new_name(workers, tmp_path):
    run(workers, 3, start_after_the_end, tmp_path)


def start_after_all_were_lost(how, **place):
    process = Process(**place)
    if process.rank == 0:
        process.join()
        process.train(lambda: process.elastic.step == 5)
        process.tell("trained")
        if how == "killed":
            die()
        with pytest.raises(ZeroDivisionError), process.elastic:
            _ = 1 / 0
        dist.destroy_process_group()
        return
    process.hear("trained")
    with pytest.raises(ConnectionError, match=r"lost all its members.*load a checkpoint"):
        process.join()
    process.join(3)
    assert process.elastic.step == 3


@pytest.mark.parametrize("how", ["killed", "raised"])
def test_a_job_that_has_lost_all_goes_on_only_from_a_checkpoint(workers, tmp_path, how):
    victim = 0 if how == "killed" else None
    run(workers, 2, start_after_all_were_lost, tmp_path, victim=victim, how=how)


def stop_until_the_others_have_finished(size, moment, **place):
    process = Process(**place)
    process.join()
    if process.rank > 0:
        process.train_through(size, size - 1)
        saved = process.finish()
        for each in range(1, size):
            process.hear(f"finished {each}")
        process.signal(0, signal.SIGCONT)
        return saved

    def reach(place):
        assert not process.has_heard("finished")
        if place == moment and process.history.has_been(size):
            die(signal.SIGSTOP)

    with pytest.raises(JobFinished):
        process.train(lambda: process.has_heard("finished"), reach)


@pytest.mark.transports("gloo")
@pytest.mark.parametrize(("min_replicas", "moment"), [(1, "stepped"), (2, "start")])
def test_the_others_go_on_without_a_stopped_rank_which_raises_later(
    workers, tmp_path, min_replicas, moment
):
    """The group's timeout is 30 minutes."""
    size, function = min_replicas + 1, stop_until_the_others_have_finished
    results = run(workers, size, function, tmp_path, min_replicas, size=size, moment=moment)
    check_one_job(workers, results)


def pause_while_others_start(step, **place):
    process = Process(**place)
    if process.rank < 2:

        def reach(place):
            if process.history.has_been(2) and not process.has_heard(f"paused {process.rank}"):
                process.tell(f"paused {process.rank}")
                die(signal.SIGSTOP)

        process.join()
        process.train_through(2, 4, reach=reach)
        return process.finish()

    process.await_stop_of(0)
    process.await_stop_of(1)
    ask, answers = Lighthouse.ask, []

    def continue_them_after_some_answers(*arguments):
        answers.append(ask(*arguments))
        if len(answers) == 3 and process.rank == 2:
            process.signal(0, signal.SIGCONT)
            process.signal(1, signal.SIGCONT)
        return answers[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Lighthouse, "ask", continue_them_after_some_answers)
        process.join(step)
    assert process.history.has_been(2)
    process.train_through(2, 4)
    return process.finish()


@pytest.mark.parametrize("step", [0, 1])
def test_processes_that_start_while_the_members_pause_wait_and_join(workers, tmp_path, step):
    check_one_job(workers, run(workers, 4, pause_while_others_start, tmp_path, step=step))


def form_beside_another_note(other, **place):
    process = Process(**place)
    process.join()
    write, written = Lighthouse.write, []

    def write_the_other_first(lighthouse, note, **keywords):
        if not written:
            number = int(note[1]) - 1 if other == "a rival's" else 1
            write(lighthouse, record.note_of_members(number, [lighthouse.address]))
            write(lighthouse, record.note_of_withdrawal(number))
        written.append(note[0])
        write(lighthouse, note, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Lighthouse, "write", write_the_other_first)
        with process.elastic:
            dist.group.WORLD.abort()
    assert written == ["members"] + ["withdrawn", "members"] * (other == "a rival's")
    process.train_through(1)


@pytest.mark.parametrize("other", ["a rival's", "an old one"])
def test_members_that_form_beside_others_try_again(workers, tmp_path, other):
    """A lighthouse that has restarted gets the old note again, and may answer ranks one by one."""
    run(workers, 1, form_beside_another_note, tmp_path, other=other)


def be_slow(**place):
    process, dropped = Process(**place), []
    process.join()
    until_all_have_joined(process.elastic, 2)

    def reach(place):
        if process.rank == 1:
            ctypes.PyDLL(None).usleep(1_800_000)  # with the GIL, and so without heartbeats

    last, log = process.elastic.step + 1, logging.getLogger("torch_adasum")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probe, "PATIENCE", 1)
        patch.setattr(log, "info", lambda *message: dropped.append(message))
        process.train(lambda: process.elastic.step == last, reach)
        with process.elastic:
            pass
    assert (dropped, process.history.sizes) == ([], [2])


def test_a_rank_that_is_only_slow_stays(workers, tmp_path):
    run(workers, 2, be_slow, tmp_path)


STEPS = 30


def draw_faults(seed):
    """For ranks 0 to 2, which start the job, and 3, which is late. Rank 0 is never lost."""
    choose = random.Random(seed)
    faults = []  # each begins at a step, or at most 50 ms later
    for step in sorted(choose.sample(range(3, STEPS), 3)):
        name = choose.choice(["pause", "pause", "pause all", "kill", "stop to the end"])
        faults.append((name, step, choose.uniform(0, 0.05), choose.choice([0.3, 1.3, 2.5])))
    start = choose.choice([faults[0][1], faults[1][1], STEPS - 1, STEPS])
    return choose.choice(["attach", "attach", "adasum", "mean"]), faults, start


def cause_faults(director, faults, start):
    def has_reached(step):
        return director.has_heard(f"step {step}") or director.has_heard("finished")

    alive, stopped, choose = [0, 1, 2], [], random.Random(str(faults))
    for name, step, delay, seconds in faults:
        wait_until(lambda step=step: has_reached(step))
        time.sleep(delay)
        running = [each for each in alive if each not in stopped]
        if name == "kill" and 2 in alive:
            alive.remove(2)
            director.signal(2, signal.SIGKILL)
        elif name == "stop to the end":
            stopped.append(1)
            director.signal(1, signal.SIGSTOP)
        paused = {"pause all": running, "pause": [choose.choice(running)]}.get(name, [])
        for each in paused:
            director.signal(each, signal.SIGSTOP)
        if step == start:
            director.tell("start")
        time.sleep(seconds * bool(paused))
        for each in paused:
            director.signal(each, signal.SIGCONT)
    wait_until(lambda: has_reached(start))
    director.tell("start")
    director.hear("ended 0")
    for each in stopped:
        director.signal(each, signal.SIGCONT)


def suffer_faults(seed, **place):
    kind, faults, start = draw_faults(seed)
    process = Process(kind=kind, **place)
    if process.rank == 4:
        return cause_faults(process, faults, start)
    if process.rank == 3:
        process.hear("start")

    def reach(place):
        if place == "start":
            process.tell(f"step {process.elastic.step}")
            time.sleep(0.02)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probe, "PATIENCE", 1)
        try:
            process.join()
            process.train(lambda: process.elastic.step >= STEPS, reach)
            return process.finish()
        except JobFinished:
            return None
        finally:
            process.tell(f"ended {process.rank}")


def random_faults(workers, folder, seed):
    kind, faults, _ = draw_faults(seed)
    victim = 2 if any(name == "kill" for name, *_ in faults) else None
    results = run(workers, 5, suffer_faults, folder, victim=victim, limit=120, seed=seed)
    check_one_job(workers, results, kind)
    assert {len(each[0]) for each in results.values() if each} == {STEPS}


@pytest.mark.parametrize("seed", range(2))
def test_there_is_one_job_after_random_pauses_losses_and_late_starts(workers, tmp_path, seed):
    random_faults(workers, tmp_path, seed)


@pytest.mark.soak
@pytest.mark.transports("shared", "gloo")
@pytest.mark.parametrize("seed", range(2, 52))
def test_so_there_is_in_many_trials(workers, tmp_path, seed):
    random_faults(workers, tmp_path, seed)

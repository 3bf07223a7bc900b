"""This process's place in the job: its votes, and how it gets into the next membership.

A call can succeed on some ranks and fail on others. So after each reduction a rank *votes* for the
step at the lighthouse, and takes it only if all members have. A rank that has seen a failure, or
is new, says instead that it is *ready*. Once all are, they form the next membership.

One job stays one job because that needs a process from the latest membership on record. Only when
all of those have gone may a checkpoint stand in for them.
"""

import contextlib
import logging
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial

import torch.distributed as dist

from torch_adasum._elastic import probe
from torch_adasum._elastic.heartbeat import Heartbeat
from torch_adasum._elastic.lighthouse import QUORUM_TIMEOUT, Lighthouse, Quorum, Report
from torch_adasum._elastic.record import (
    Record,
    Steps,
    note_of_leaving,
    note_of_members,
    note_of_withdrawal,
)
from torch_adasum._group import reconfigure
from torch_adasum._native import C

_log = logging.getLogger("torch_adasum")

# A rank may die while they meet, so it starts short, and doubles for a meeting that is only slow.
_MEETING_TIMEOUT = timedelta(seconds=3)
# In a row and among the same processes, which shows that no loss is the cause.
_MOST_FAILURES = 5
_SECONDS_OF_SILENCE = 10
_SECONDS_BETWEEN_ASKS = 0.1


class Dropped(RuntimeError):
    """Leaves the user's step."""


class Member:
    """A process of the job.

    Attributes:
        step: how many blocks have been finished.
        agreed_step: the same, without local steps that a loss would undo.
        whole: no block has been cut short after its vote.
        failed: the latest block ended with an error that reached the user.
        awaited: a process has asked to join.
    """

    def __init__(
        self,
        backend: C.Backend,
        lighthouse: str | None,
        fingerprint: dict[str, str],
        step: int,
        catch_up: Callable[[int, list[int]], None],
    ) -> None:
        self._backend, self._catch_up = backend, catch_up
        self._lighthouse = Lighthouse(lighthouse)
        self._fingerprint = {"the job's name, ADASUM_JOB": self._lighthouse.job} | fingerprint
        self.step = self.agreed_step = self._furthest = step
        self.whole, self.failed, self.awaited = True, False, False
        self.failures: list[Exception] = []
        self._membership = 0
        self._members: dict[str, str] = {}  # their addresses, by process
        self._watch = probe.Watch(backend, {})
        self._waiting_since, self._has_reminded = 0.0, False
        self.heartbeat = Heartbeat(self._lighthouse, backend, self._note_leaving)

    def _note_leaving(self, failed: bool) -> None:
        self._watch.stop()
        if self._membership:
            steps, address = Steps(self.step, self.agreed_step), self._lighthouse.address
            note = note_of_leaving(self._membership, address, steps, failed or self.failed)
            with contextlib.suppress(ConnectionError):  # the record has gone with the lighthouse
                self._lighthouse.write(note, retries=False)

    def disband(self) -> None:
        """Which fails the peers' calls too."""
        self._watch.stop()
        self._backend.disband(timedelta())

    def group_has_failed(self) -> bool:
        try:
            self._backend.throw_if_unusable()
        except dist.DistBackendError:
            return not self._backend.closed
        return False

    def note_failure(self, error: Exception) -> None:
        _log.info("adasum: leaving the present members: %s", error)
        self.failures.append(error.with_traceback(None))  # which would keep the step's tensors

    def was_left_behind(self) -> bool:
        """Whether the others have gone on during a pause of this process."""
        return self.heartbeat.take_gap() and self._lighthouse.read().latest > self._membership

    def vote(self) -> None:
        """All members have just met in a barrier."""
        self._start_waiting()
        for _ in range(round(probe.PATIENCE / _SECONDS_BETWEEN_ASKS)):
            try:
                reports = self._ask(votes=True).reports
            except ConnectionError as error:  # the others may have been answered
                raise Dropped(str(error)) from None
            own = reports[self._lighthouse.process]
            if any(reports.get(member, own) != own for member in self._members):
                break
            absent = [address for each, address in self._members.items() if each not in reports]
            if not absent:
                self.awaited = sum(map(self._fits, reports.values())) > len(self._members)
                return
            # The lighthouse does not wait for one whose heartbeats a long call has held up.
            if any(probe.probe(each, probe.PATIENCE) is not probe.Answer.RUNS for each in absent):
                break
            time.sleep(_SECONDS_BETWEEN_ASKS)
        raise Dropped("adasum: another rank did not finish this step")

    def regroup(self) -> None:
        """Returns once this process is in a new membership, and has its state."""
        if self._members:
            with contextlib.suppress(dist.DistBackendError):
                dist.barrier()  # so that the calls of a healthy group end first
        timeout = _MEETING_TIMEOUT
        while True:
            quorum, record = self._wait_until_all_are_ready()
            if quorum.addresses != self._members:
                self.failures.clear()
            elif len(self.failures) >= _MOST_FAILURES:
                raise RuntimeError(
                    f"adasum: {_MOST_FAILURES} tries of a step failed, and no rank was lost"
                ) from self.failures[-1]
            try:
                return self._form(quorum, record, timeout)
            except RuntimeError as error:
                if not self.group_has_failed():
                    raise
                self.disband()
                self.note_failure(error)
                timeout *= 2

    def _wait_until_all_are_ready(self) -> tuple[Quorum, Record]:
        self._start_waiting()
        while True:
            quorum = self._ask(votes=False)
            reports = quorum.reports.values()
            if any(each.votes for each in reports):
                continue  # they have now seen us, and will be ready after their step
            # A process that does not fit is leaving, and must not count towards --min_replicas.
            if all(map(self._fits, reports)) and not quorum.strangers:
                record = self._lighthouse.read()
                furthest = max(each.membership for each in reports)
                if self._membership < record.latest <= furthest or self._check_standing(record):
                    return quorum, record
            self._keep_waiting()
            time.sleep(_SECONDS_BETWEEN_ASKS)

    def _check_standing(self, record: Record) -> bool:
        """Whether the job may go on from this process's state. Raises if it has ended."""
        if self._membership >= record.latest:
            record.check_member(self.step)
            return True
        if record.members_may_return():
            return False
        # They write their last note before they end.
        if (final := self._lighthouse.read()).latest != record.latest:
            return False
        final.check_checkpoint(0 if self._membership else self.step)
        return True

    def _start_waiting(self) -> None:
        self._waiting_since, self._has_reminded = time.monotonic(), False

    def _keep_waiting(self) -> None:
        self._check_standing(self._lighthouse.read())
        self.heartbeat.note_progress()
        waited = time.monotonic() - self._waiting_since
        if waited > QUORUM_TIMEOUT.total_seconds():
            raise ConnectionError("adasum: the job's members have not come for a day")
        if waited > _SECONDS_OF_SILENCE and not self._has_reminded:
            self._has_reminded = True
            _log.warning(
                "adasum: waiting for the job's members, or for the lighthouse's --min_replicas. "
                "If their hosts are gone for good, restart the lighthouse."
            )

    def _ask(self, votes: bool) -> Quorum:
        """Raises if this process does not fit the job."""
        self.heartbeat.note_progress()
        own = Report(self._fingerprint, self.step, self._membership, self.whole, votes)
        quorum = self._lighthouse.ask(own, self._keep_waiting)
        job = max(quorum.reports.values(), key=lambda each: (each.membership > 0, each.step))
        unlike = [
            name for name, value in self._fingerprint.items() if job.fingerprint.get(name) != value
        ]
        # Nothing that a stranger says can be trusted, so it never turns away a job that has begun.
        is_younger = any(each < min(quorum.reports) for each in quorum.strangers)
        if is_younger and not job.membership and not self._lighthouse.read().latest:
            unlike = ["the job's key, ADASUM_JOB_KEY, or the release of adasum"]
        if unlike:
            self.heartbeat.stop(failed=True)
            raise ValueError(
                "adasum: this process cannot join the job at this lighthouse, from which it "
                f"differs in {unlike[0]}"
            )
        self._furthest = max(self._furthest, job.step)
        return quorum

    def _fits(self, report: Report) -> bool:
        return report.fingerprint == self._fingerprint

    def _form(self, quorum: Quorum, record: Record, timeout: timedelta) -> None:
        reports, before = list(quorum.reports.values()), set(self._members)
        # One that was left behind may be further only in a run that the job has given up.
        newest = max(record.latest, *(each.membership for each in reports))
        best = max(
            (each for each in reports if each.membership in (0, newest)),
            key=lambda each: each.progress,
        )
        self.disband()
        if best.step < self._furthest and not best.membership and not record.latest:
            raise ConnectionError(
                f"adasum: the ranks that had reached step {self._furthest} have all ended, before "
                "this one got their weights"
            )
        self._members = quorum.addresses
        processes, addresses = list(self._members), list(self._members.values())
        rank, size = processes.index(self._lighthouse.process), len(reports)
        store = partial(self._lighthouse.open_store, quorum, processes[0], timeout)
        reconfigure.replace_members(self._backend, store, rank, size, timeout, names_missing=False)
        peers = {peer: address for peer, address in enumerate(addresses) if peer != rank}
        self._watch = probe.Watch(self._backend, peers)

        source = reports.index(best)
        is_shared = best.whole and best.membership > 0
        behind = [
            i for i, each in enumerate(reports) if i != source and (each != best or not is_shared)
        ]
        self._catch_up(source, behind)
        self.step = self.agreed_step = best.step
        self.whole, self.awaited = True, False
        self._put_on_record(max(quorum.time, newest + 1), newest, record)

        if rank == source and not best.membership:
            _log.warning("adasum: starting a job at step %d, in a world of %d", self.step, size)
        elif rank == source:  # another may have missed a membership
            lost, new = len(before - {*processes}), len({*processes} - before)
            _log.warning(
                "adasum: going on from step %d in a world of %d: %d lost, %d new",
                *(self.step, size, lost, new),
            )

    def _put_on_record(self, membership: int, parent: int, before: Record) -> None:
        earlier, self._membership = self._membership, membership
        dist.barrier()  # so that each member on record has the state
        note = note_of_members(membership, list(self._members.values()))
        self._lighthouse.write(note)
        now = self._lighthouse.read().memberships
        # Others may have formed one meanwhile. Of two such, at least one sees the other.
        rivals = {each for each in now if each > parent and each not in before.memberships}
        if membership not in now or rivals - {membership}:
            self._lighthouse.write(note_of_withdrawal(membership))
            self._membership = earlier
            self.disband()
            raise Dropped("adasum: the lighthouse's status page does not show these members alone")
        self.heartbeat.note = note

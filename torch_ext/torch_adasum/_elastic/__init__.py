"""`Elastic`: training that goes on when ranks are lost, and takes new ones in.

A call can succeed on some ranks and fail on others. So after each reduction a rank *votes* for the
step at the lighthouse, and takes it only if all members have. A rank that has seen a failure, or
is new, says instead that it is *ready*. Once all are, they form the next membership.
"""

import contextlib
import logging
import threading
from collections.abc import Iterable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from torch_adasum import _compat
from torch_adasum._elastic.lighthouse import Lighthouse, Quorum, Report, open_store
from torch_adasum._elastic.pulse import Pulse
from torch_adasum._elastic.replica import Replica
from torch_adasum._group import connection, reconfigure, registry
from torch_adasum._options import whole_number

_log = logging.getLogger("torch_adasum")

# A rank may die while they meet, so it starts short, and doubles for a meeting that is only slow.
_MEETING_TIMEOUT = timedelta(seconds=3)
# In a row and among the same processes, which shows that no loss is the cause.
_MOST_FAILURES = 5
_SECONDS_OF_SILENCE = 10


class _Dropped(RuntimeError):
    """Leaves the user's step."""


class Elastic:
    """Joins this process to a job whose members can change. Run each step in `with elastic:`.

    When a rank is lost, the block is left early and its step is dropped. So read `elastic.step`,
    `dist.get_rank()` and `dist.get_world_size()` inside it. The constructor returns once this
    process has the job's weights and state.

    Args:
        model: a model under DDP, or any model with a DistributedOptimizer.
        optimizer: its optimizer, or a list of them.
        state: other objects that all ranks have alike, by name, such as a scheduler or a
            GradScaler. Each needs state_dict() and load_state_dict().
        step: the steps taken so far, after loading a checkpoint. The highest one's state wins.
        lighthouse: the address of torchft's lighthouse; TORCHFT_LIGHTHOUSE if None.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Iterable[Optimizer],
        *,
        state: Mapping[str, Any] | None = None,
        step: int = 0,
        lighthouse: str | None = None,
    ) -> None:
        if not registry.world_can_change():
            raise RuntimeError(
                "adasum: Elastic needs dist.init_process_group('adasum', enable_reconfigure=True), "
                "which torch has from 2.14 on"
            )
        self._step = self._furthest = whole_number("step", step, least=0)
        self._backend = registry.backend_of(None)
        if not registry.serves_all_devices(_compat.c10d.default_group()):
            raise ValueError(
                "adasum: Elastic needs the backend 'adasum' for all devices, since another "
                "backend's half of the group would not get the new members"
            )
        self._replica = Replica(model, optimizer, {} if state is None else state)
        options = registry.spec_of(self._backend).options
        self._fingerprint = self._replica.fingerprint(connection.shared_settings(options))
        self._lineage = ""
        self._whole = True
        self._members: list[str] = []
        self._inside = self._has_voted = False
        self._must_regroup = True
        self._failures: list[Exception] = []

        self._pulse = Pulse(self._backend)
        self._lighthouse = Lighthouse(lighthouse, self._pulse)
        try:
            self._regroup()
        except BaseException:
            self._lighthouse.leave()
            raise
        self._replica.call_before_steps(self._vote_in_step)

    @property
    def step(self) -> int:
        """How many blocks the job has finished, the same on all ranks."""
        return self._step

    def __enter__(self) -> "Elastic":
        if self._inside:
            raise RuntimeError("adasum: `with elastic:` cannot be nested")
        self._regroup_if_due()  # the caller may have caught an error of its own
        self._pulse.note_progress()
        self._inside, self._has_voted = True, False
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._inside = False
        own = error
        if error is None and not self._has_voted and not self._replica.has_local_steps():
            try:
                self._vote()
            except BaseException as failure:
                error = failure
        if error is None or self._has_voted:
            self._step += 1
        if error is None and self._has_voted:
            self._failures.clear()
        if error is not None and not self._drop(error):
            if own is None:
                raise error
            return False
        self._regroup_if_due()
        return True

    def _regroup_if_due(self) -> None:
        if self._must_regroup and not self._replica.has_local_steps():
            self._regroup()

    def _drop(self, error: BaseException) -> bool:
        """Returns whether the group's failure was the cause."""
        recovers = isinstance(error, RuntimeError) and (
            isinstance(error, _Dropped) or self._group_has_failed()
        )
        self._must_regroup = True
        self._whole = not self._has_voted
        self._backend.disband(timedelta())  # which fails the peers' calls too
        self._replica.drop_step()
        if recovers:
            assert isinstance(error, Exception)
            self._note_failure(error)
            if self._has_voted:
                _log.warning("adasum: step %d counts, but its block was cut short", self._step - 1)
        return recovers

    def _group_has_failed(self) -> bool:
        try:
            self._backend.throw_if_unusable()
        except dist.DistBackendError:
            return not self._backend.closed
        return False

    def _note_failure(self, error: Exception) -> None:
        _log.info("adasum: leaving the present members: %s", error)
        self._failures.append(error.with_traceback(None))  # which would keep the step's tensors

    def _ask(self, votes: bool) -> Quorum:
        """Raises if this process does not fit the job."""
        quorum = self._lighthouse.ask(
            Report(self._fingerprint, self._step, self._lineage, self._whole, votes)
        )
        job = max(quorum.reports.values(), key=lambda each: (each.lineage != "", each.step))
        if unlike := [k for k, own in self._fingerprint.items() if job.fingerprint.get(k) != own]:
            self._lighthouse.leave()
            raise ValueError(
                "adasum: this process cannot join the job at this lighthouse, from which it "
                f"differs in {unlike[0]}"
            )
        self._furthest = max(self._furthest, job.step)
        return quorum

    def _fits(self, report: Report) -> bool:
        return report.fingerprint == self._fingerprint

    def _vote_in_step(self) -> None:
        if self._inside:
            self._vote()

    def _vote(self) -> None:
        self._replica.wait_for_reductions()
        self._backend.throw_if_unusable()
        # For another optimizer. Only on a GPU can a peer that has failed have sent wrong data.
        if self._has_voted and not self._replica.gpus:
            return
        try:
            reports = self._ask(votes=True).reports
        except ConnectionError as error:  # the others may have been answered
            raise _Dropped(str(error)) from None
        own = reports[self._lighthouse.process]
        if any(reports.get(member) != own for member in self._members):
            raise _Dropped("adasum: another rank did not finish this step")
        self._has_voted = True
        self._must_regroup = sum(map(self._fits, reports.values())) > len(self._members)

    def _regroup(self) -> None:
        if self._members:
            with contextlib.suppress(dist.DistBackendError):
                dist.barrier()  # so that the calls of a healthy group end first
        message = "adasum: waiting for the job's members, or for the lighthouse's --min_replicas"
        reminder = threading.Timer(_SECONDS_OF_SILENCE, _log.warning, [message])
        reminder.start()
        try:
            self._form_once_all_are_ready(reminder)
        finally:
            reminder.cancel()

    def _form_once_all_are_ready(self, reminder: threading.Timer) -> None:
        timeout = _MEETING_TIMEOUT
        while True:
            quorum = self._ask(votes=False)
            if any(each.votes for each in quorum.reports.values()):
                continue  # they have now seen us, and will be ready after their step
            if not all(map(self._fits, quorum.reports.values())):
                continue  # it is leaving, and must not count towards --min_replicas
            reminder.cancel()
            if list(quorum.reports) != self._members:
                self._failures.clear()
            elif len(self._failures) >= _MOST_FAILURES:
                raise RuntimeError(
                    f"adasum: {_MOST_FAILURES} tries of a step failed, and no rank was lost"
                ) from self._failures[-1]
            try:
                return self._form(quorum, timeout)
            except RuntimeError as error:
                if not self._group_has_failed():
                    raise
                self._note_failure(error)
                timeout *= 2

    def _form(self, quorum: Quorum, timeout: timedelta) -> None:
        reports, before = list(quorum.reports.values()), set(self._members)
        best = max(reports, key=lambda each: each.progress)
        self._backend.disband(timedelta())
        if best.step < self._furthest and not best.lineage:
            raise ConnectionError(
                f"adasum: the ranks that had reached step {self._furthest} have all ended, before "
                "this one got their weights"
            )
        self._members = list(quorum.reports)
        rank, size = self._members.index(self._lighthouse.process), len(reports)
        store = partial(open_store, quorum, self._members[0], timeout)
        reconfigure.replace_members(self._backend, store, rank, size, timeout, names_missing=False)

        source = reports.index(best)
        is_shared = best.whole and best.lineage != ""
        behind = [
            i for i, each in enumerate(reports) if i != source and (each != best or not is_shared)
        ]
        self._replica.catch_up(source, behind)
        self._step, self._lineage, self._whole = best.step, quorum.name, True
        self._must_regroup = False
        if rank == source and not best.lineage:
            _log.warning("adasum: starting a job at step %d, in a world of %d", self._step, size)
        elif rank == source:  # another may have missed a membership
            lost, new = len(before - {*self._members}), len({*self._members} - before)
            _log.warning(
                "adasum: going on from step %d in a world of %d: %d lost, %d new",
                *(self._step, size, lost, new),
            )

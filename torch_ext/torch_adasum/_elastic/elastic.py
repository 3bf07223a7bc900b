"""The block around each step, which is either taken or undone."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from torch_adasum import _compat
from torch_adasum._elastic.member import Dropped, Member
from torch_adasum._elastic.record import JobFinished
from torch_adasum._elastic.replica import Replica
from torch_adasum._elastic.snapshot import Snapshot
from torch_adasum._group import connection, registry
from torch_adasum._options import whole_number

_log = logging.getLogger("torch_adasum")

_BLOCKS_TO_LEARN = 20


class _Start(NamedTuple):
    """Where a dropped step goes back to."""

    step: int
    snapshot: Snapshot
    has_weights: bool


class Elastic:
    """Joins this process to a job whose members can change. Run each step in `with elastic:`.

    When a rank is lost, the block is left early and its step is undone. So read `elastic.step`,
    `dist.get_rank()` and `dist.get_world_size()` inside it. The constructor returns once this
    process has the job's weights and state.

    Args:
        model: a model under DDP, or any model with a DistributedOptimizer.
        optimizer: its optimizer, or a list of them.
        state: other objects that all ranks have alike, by name, such as a scheduler or a
            GradScaler. Each needs load_state_dict(), and a state_dict() that
            torch.load(weights_only=True) could read.
        step: the steps taken so far, after loading a checkpoint. The highest one's state wins.
        lighthouse: the address of torchft's lighthouse; TORCHFT_LIGHTHOUSE if None.

    Raises:
        JobFinished: here or from a block, if the job has finished without this process.
        ConnectionError: if the lighthouse is gone, or all members are and there is no checkpoint.
        ValueError: if this process differs from the job's.

    Example:
        >>> dist.init_process_group("adasum", enable_reconfigure=True, store=dist.HashStore(),
        ...                         rank=0, world_size=1)
        >>> model = DistributedDataParallel(model)
        >>> elastic = adasum.Elastic(model, optimizer)
        >>> while elastic.step < STEPS:
        ...     with elastic:
        ...         optimizer.zero_grad()
        ...         batch = batch_for(elastic.step, dist.get_rank(), dist.get_world_size())
        ...         model(batch).backward()
        ...         optimizer.step()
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
        step = whole_number("step", step, least=0)
        self._backend = registry.backend_of(None)
        if not registry.serves_all_devices(_compat.c10d.default_group()):
            raise ValueError(
                "adasum: Elastic needs the backend 'adasum' for all devices, since another "
                "backend's half of the group would not get the new members"
            )
        self._replica = Replica(model, optimizer, {} if state is None else state)
        options = registry.spec_of(self._backend).options
        fingerprint = self._replica.fingerprint(connection.shared_settings(options))
        self._inside = self._has_voted = self._has_checked_state = False
        self._must_regroup = True
        self._start: _Start | None = None
        self._calls_at_vote = 0
        self._stepped: set[Optimizer] = set()
        self._blocks = 0  # that this process has finished
        # Whether a loss can come between two optimizers' steps. None until a block has shown it.
        self._calls_between_steps = None if self._replica.optimizer_count > 1 else False

        self._member = Member(self._backend, lighthouse, fingerprint, step, self._replica.catch_up)
        try:
            self._regroup_if_due()
        except BaseException:
            self._member.heartbeat.stop(failed=True)
            raise
        self._replica.call_before_steps(self._vote_in_step)

    @property
    def step(self) -> int:
        """How many blocks the job has finished, the same on all ranks."""
        return self._member.step

    def __enter__(self) -> "Elastic":
        if self._inside:
            raise RuntimeError("adasum: `with elastic:` cannot be nested")
        self._regroup_if_due()  # the caller may have caught an error of its own
        if self._start is None or not self._replica.has_local_steps():
            self._mark_start()
        self._member.heartbeat.note_progress()
        self._inside, self._has_voted = True, False
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._inside, self._member.failed = False, True
        own = error
        if error is None:
            try:
                self._conclude()
            except BaseException as failure:
                error = failure
        if error is None:
            self._count_step()
        elif not self._drop(error):
            if own is None:
                raise error
            return False
        self._regroup_if_due()
        self._member.failed = False
        return True

    def _mark_start(self) -> None:
        # With one vote a step, the weights move only once nothing can drop it.
        with_weights = self._replica.syncs_rarely or self._calls_between_steps is not False
        # A copy of the weights stays on their device only where every step is known to need one.
        on_host = self._replica.syncs_rarely or self._calls_between_steps is None
        self._start = None  # its memory goes first
        self._start = _Start(self.step, self._replica.snapshot(with_weights, on_host), with_weights)
        self._member.agreed_step = self.step

    def _conclude(self) -> None:
        if not self._has_voted and not self._replica.has_local_steps():
            self._vote()
        # What follows the block may save a checkpoint.
        if self._member.was_left_behind():
            raise Dropped("adasum: the others have gone on without this rank")

    def _count_step(self) -> None:
        self._member.step += 1
        if not self._replica.has_local_steps():
            self._member.agreed_step = self.step
            self._member.failures.clear()
        self._blocks += 1
        if len(self._stepped) == self._replica.optimizer_count or self._blocks == _BLOCKS_TO_LEARN:
            self._calls_between_steps = bool(self._calls_between_steps)
        if self._stepped and not self._has_checked_state:  # an optimizer makes its state late
            self._has_checked_state = True
            self._replica.check_can_be_sent()

    def _drop(self, error: BaseException) -> bool:
        """Returns whether the group's failure was the cause."""
        recovers = isinstance(error, RuntimeError) and (
            isinstance(error, Dropped) or self._member.group_has_failed()
        )
        self._must_regroup = True
        self._member.disband()
        self._replica.drop_step()
        start, self._start = self._start, None
        assert start is not None
        if start.has_weights or not self._has_voted:
            start.snapshot.restore()
            self._member.step = start.step
        else:
            self._member.step += 1
            self._member.whole = False
            if recovers:
                _log.warning("adasum: step %d counts, but its block was cut short", self.step - 1)
        if recovers:
            assert isinstance(error, Exception)
            self._member.note_failure(error)
        return recovers

    def _regroup_if_due(self) -> None:
        if self._must_regroup or (self._member.awaited and not self._replica.has_local_steps()):
            self._must_regroup, self._start, self._member.failed = True, None, True
            try:
                self._member.regroup()
            except JobFinished:
                self._member.heartbeat.stop(failed=True)  # a new job must not wait for it
                raise
            self._must_regroup = self._member.failed = False

    def _vote_in_step(self, optimizer: Optimizer) -> None:
        if not self._inside:
            return
        if not self._has_voted:
            self._vote()
        elif _compat.c10d.calls_made(self._backend) != self._calls_at_vote:
            if self._replica.optimizer_count > 1:
                self._calls_between_steps = True
            # Only on a GPU can a peer that has failed have sent wrong data.
            if self._replica.gpus:
                self._vote()
            self._backend.throw_if_unusable()
        self._stepped.add(optimizer)

    def _vote(self) -> None:
        # A slow rank has the group's timeout here. On a GPU it also tells of a failed reduction.
        dist.barrier()
        self._backend.throw_if_unusable()
        self._member.vote()
        self._has_voted, self._calls_at_vote = True, _compat.c10d.calls_made(self._backend)

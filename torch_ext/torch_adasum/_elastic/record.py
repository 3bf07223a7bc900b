"""What is known of a job when its members are away: paused, lost or finished.

Only the lighthouse outlives them, so they leave *notes* there. One names each membership, before it
takes a step. Another says that a process has left, and whether in good order.
"""

import dataclasses
from typing import NamedTuple

from torch_adasum._elastic.probe import Answer, probe

Note = tuple[str, ...]

_MEMBERS, _WITHDRAWN, _FINISHED, _FAILED = "members", "withdrawn", "finished", "failed"
_NEW_JOB = (
    "To start a new job, give its processes a new name in ADASUM_JOB, or restart the lighthouse."
)


class JobFinished(RuntimeError):
    """The job has finished without this process, whose weights must not be saved as the job's.

    `Elastic` raises it, from its constructor or from a block.

    Example:
        >>> try:
        ...     train()
        ... except adasum.JobFinished:
        ...     raise SystemExit(0)  # so that a supervisor does not start it again
    """

    __module__ = "torch_adasum"


class Steps(NamedTuple):
    taken: int
    agreed: int  # without the local steps that a loss would undo


def note_of_members(membership: int, addresses: list[str]) -> Note:
    return _MEMBERS, str(membership), *addresses


def note_of_withdrawal(membership: int) -> Note:
    return _WITHDRAWN, str(membership)


def note_of_leaving(membership: int, address: str, steps: Steps, failed: bool) -> Note:
    return _FAILED if failed else _FINISHED, str(membership), address, *map(str, steps)


@dataclasses.dataclass(frozen=True)
class Record:
    notes: frozenset[Note]

    @property
    def memberships(self) -> dict[int, Note]:
        """Their members' addresses. A later one has a greater number."""
        return {int(note[1]): note[2:] for note in self.notes if note[0] == _MEMBERS}

    @property
    def latest(self) -> int:
        """0 if there is no job yet."""
        standing = (each for each in self.memberships if note_of_withdrawal(each) not in self.notes)
        return max(standing, default=0)

    @property
    def end(self) -> Steps | None:
        """Where the latest members have finished, if any have."""
        failed = self._left(_FAILED)  # a `finally` may have destroyed the group in good order first
        finished = (steps for each, steps in self._left(_FINISHED).items() if each not in failed)
        return max(finished, default=None)

    def _left(self, *kinds: str) -> dict[str, Steps]:
        """By address."""
        latest = str(self.latest)
        notes = (each for each in self.notes if each[0] in kinds and each[1] == latest)
        return {each[2]: Steps(*map(int, each[3:])) for each in notes}

    def members_may_return(self) -> bool:
        left = self._left(_FINISHED, _FAILED)
        staying = (each for each in self.memberships[self.latest] if each not in left)
        return any(probe(each, 1) is not Answer.ENDED for each in staying)

    def check_member(self, step: int) -> None:
        """One of the latest members may have missed the answer to their last vote."""
        if (end := self.end) and step < end.agreed:
            raise _finished(end)

    def check_checkpoint(self, step: int) -> None:
        """Once all members have gone. Raises unless the job may go on from this step, or 0."""
        if (end := self.end) is None and not step:
            raise ConnectionError(
                "adasum: the job at this lighthouse has lost all its members, and this process "
                "does not have their weights. To go on, start it again, load a checkpoint and "
                f"give Elastic its step. {_NEW_JOB}"
            )
        if end and step < max(end.taken, 1):
            raise _finished(end)


def _finished(end: Steps) -> Exception:
    return JobFinished(
        f"adasum: the job at this lighthouse has finished at step {end.taken}, without this "
        f"process. {_NEW_JOB}"
    )

"""Who runs next. Pure: time is whatever the caller charges.

Sessions share the device's time equally, and so do the jobs within a session. The member that has
had the least goes next. A newcomer starts from the clock of an ideal equal split, so being idle
earns nothing, and a stream of newcomers cannot starve anybody.
"""

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class _Shares(Generic[T]):
    def __init__(self) -> None:
        self.used: dict[T, float] = {}
        self._clock = 0.0
        self._ahead: dict[T, float] = {}  # members that left after more than their share

    def join(self, member: T) -> None:
        self._clock = max(self._clock, min(self.used.values(), default=0))
        self.used[member] = max(self._clock, self._ahead.pop(member, 0))

    def leave(self, member: T) -> None:
        self._ahead[member] = self.used.pop(member)
        self._ahead = {each: used for each, used in self._ahead.items() if used > self._clock and self.used}

    def charge(self, member: T, seconds: float) -> None:
        self.used[member] += seconds
        self._clock += seconds / len(self.used)

    def next(self) -> T:
        return min(self.used, key=self.used.__getitem__)


class FairQueue(Generic[T]):
    """A job stays in the queue while it runs."""

    def __init__(self) -> None:
        self._sessions = _Shares[str]()
        self._jobs: dict[str, _Shares[T]] = {}
        self.session_of: dict[T, str] = {}

    def __len__(self) -> int:
        return len(self.session_of)

    def add(self, job: T, session: str) -> None:
        if session not in self._jobs:
            self._jobs[session] = _Shares()
            self._sessions.join(session)
        self._jobs[session].join(job)
        self.session_of[job] = session

    def remove(self, job: T) -> None:
        session = self.session_of.pop(job)
        self._jobs[session].leave(job)
        if not self._jobs[session].used:
            del self._jobs[session]
            self._sessions.leave(session)

    def charge(self, job: T, seconds: float) -> None:
        session = self.session_of[job]
        self._sessions.charge(session, seconds)
        self._jobs[session].charge(job, seconds)

    def next(self) -> T:
        return self._jobs[self._sessions.next()].next()


def time_slice(switch_seconds: float) -> float:
    """Long enough that saving and restoring take about a twentieth of the time."""
    return min(max(20 * switch_seconds, 0.4), 30)

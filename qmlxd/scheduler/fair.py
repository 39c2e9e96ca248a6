"""Who runs next. Pure: time is whatever the caller charges.

An agent can act only on a whole reply, so short jobs should not wait, and long ones should not be interleaved.
A job is *young* during its head start, and *long* after it. The worker goes to the first of these that there is:

1. A young job that has not run yet, of the session that has had the least.
2. The oldest young job.
3. The long job whose stretch is under way.
4. The next long job in line that is not ahead of its share, for a new stretch. The oldest is first in line.

Two bounds keep that fair. A stretch ends when its session is too far ahead of an equal split among the
sessions, or its job of one among that session's jobs. And what young jobs take from the long ones' share is a
debt: while that is too large they wait, however many new names they come under.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from qmlxd.scheduler.shares import LONGEST_STRETCH_SECONDS, Shares

T = TypeVar("T", bound=Hashable)

_SWITCHES_A_SLICE = 20
_SHORTEST_SLICE_SECONDS = 0.4
_LONGEST_SLICE_SECONDS = 30
_HEAD_START = 1 / 4  # of the most that an open job has had: beside that one, a job is still short


@dataclass
class _Entry:
    session: str
    head_start: float
    slice_seconds: float = 0  # known once it has run
    served: float = 0

    @property
    def is_young(self) -> bool:
        return not self.served or self.served < self.head_start


class FairQueue(Generic[T]):
    """A job stays in the queue while it runs."""

    def __init__(self) -> None:
        self._entries: dict[T, _Entry] = {}  # the oldest first
        self._sessions = Shares[str]()
        self._jobs: dict[str, Shares[T]] = {}
        self._debt = 0.0

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[T]:
        return iter(self._entries)

    def add(self, job: T, session: str) -> None:
        if session not in self._jobs:
            self._jobs[session] = Shares()
            self._sessions.join(session)
        self._jobs[session].join(job)
        most_served = max((entry.served for entry in self._entries.values()), default=0)
        self._entries[job] = _Entry(session, head_start=_HEAD_START * most_served)

    def remove(self, job: T) -> None:
        session = self._entries.pop(job).session
        jobs = self._jobs[session]
        if job == jobs.in_stretch and session == self._sessions.in_stretch:
            self._sessions.in_stretch = None  # here a switch costs nothing
        jobs.leave(job)
        if not jobs:
            del self._jobs[session]
            self._sessions.leave(session)
        if not self._entries:
            self._debt = 0

    def begin(self, job: T, slice_seconds: float) -> None:
        """The job has its cache, and will not be asked to give way for this long."""
        entry = self._entries[job]
        entry.slice_seconds = slice_seconds
        if not entry.served:
            entry.head_start = max(entry.head_start, slice_seconds)

    def charge(self, job: T, seconds: float) -> None:
        entry = self._entries[job]
        self._account_for(entry, seconds)
        entry.served += seconds
        self._sessions.charge(entry.session, seconds)
        self._jobs[entry.session].charge(job, seconds)

    def next(self) -> T:
        """The job that should be running now."""
        for choose in (self._first_slice, self._head_start, self._stretch):
            if (job := choose()) is not None:
                return job
        # Only young jobs are left, or every long one is ahead: no debt is worth an idle worker.
        return min(self._entries, key=self._lead)

    def _first_slice(self) -> T | None:
        if self._debt >= self._largest_debt():
            return None
        new = [job for job, entry in self._entries.items() if not entry.served]
        return min((job for job in new if self._lead(job) < LONGEST_STRETCH_SECONDS), key=self._lead, default=None)

    def _head_start(self) -> T | None:
        longest_lead = self._longest_lead()
        if self._debt >= longest_lead:
            return None
        young = (job for job, entry in self._entries.items() if entry.is_young)
        return next((job for job in young if self._lead(job) < longest_lead), None)

    def _stretch(self) -> T | None:
        long: dict[str, list[T]] = {}
        for job, entry in self._entries.items():
            if not entry.is_young:
                long.setdefault(entry.session, []).append(job)
        slice_seconds = self._slice_seconds()
        session = self._sessions.stretch(long, slice_seconds)
        if session is None:
            return None
        jobs = self._jobs[session]
        in_stretch = jobs.stretch(long[session], slice_seconds)
        return min(long[session], key=jobs.lead) if in_stretch is None else in_stretch

    def _account_for(self, running: _Entry, seconds: float) -> None:
        """Young jobs run up the debt, and pay it back with the share that they leave to the long ones."""
        long = [entry for entry in self._entries.values() if not entry.is_young]
        long_share = sum(1 / len(self._jobs[entry.session]) for entry in long) / len(self._sessions)
        if running.is_young:
            self._debt = min(self._debt + seconds * long_share, self._largest_debt())
        else:
            a_newcomers_share = 1 / (len(self._sessions) + 1)
            self._debt = max(self._debt - seconds * max(1 - long_share, a_newcomers_share), 0)

    def _lead(self, job: T) -> float:
        return self._sessions.lead(self._entries[job].session)

    def _longest_lead(self) -> float:
        return self._sessions.longest_lead(self._slice_seconds())

    def _largest_debt(self) -> float:
        """Head starts may use half of it, so that some is left for first slices."""
        return 2 * self._longest_lead()

    def _slice_seconds(self) -> float:
        return max(entry.slice_seconds for entry in self._entries.values()) or _SHORTEST_SLICE_SECONDS


def time_slice(switch_seconds: float, chunk_seconds: float) -> float:
    """Long enough that saving and restoring take a small share of the time.

    A chunk of a prefill cannot be cut short either, and it tells a slow model from a quick one.
    """
    wanted = max(_SWITCHES_A_SLICE * switch_seconds, chunk_seconds)
    return min(max(wanted, _SHORTEST_SLICE_SECONDS), _LONGEST_SLICE_SECONDS)

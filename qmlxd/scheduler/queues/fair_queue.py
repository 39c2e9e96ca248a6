"""Chooses the job that runs next: short jobs first, over weighted fair queuing. Pure: the caller charges the time.

Sessions share the worker by their priorities, a session's jobs share equally, and idle time earns no credit. But an
agent can act only on a whole reply, so short jobs should not wait, and long ones should not be finely interleaved.

A job is *short* during its first time slice, and while its next would end within the *threshold*. That is a quarter
of the most time that an open job has had, rounded down to 60 s, 30 s, 15 s and so on. So a job that waits behind a
long one becomes short again. The worker goes to the first of these that there is:

1. A job that has not run yet, of the session with the least lead over its share.
2. The oldest short job, of those with the highest priority.
3. The long job whose *quantum*, a turn of many slices, is under way.
4. The next long job in line that is not ahead of its share, for a new quantum. The oldest is first in line, and each
   goes to the back with its quantum.

When several jobs run, each slot chooses in this way among the jobs that no other slot holds, and a pass is charged to
its jobs by their rows. A session whose jobs are all in the passes can use no more time, so it is owed none.

The bounds, for equal priorities and one slot:

- A time slice is 20 times what the job's last switch cost, or a short prefill chunk if longer; from 0.25 to 30 s.
  It ends early for a job that has arrived during a whole chunk.
- A quantum ends after 120 s, or when its session is ahead of an equal split by three slices for each other session.
  The same holds for a job among its session's jobs.
- A session's lead over its share is at most 120 s, plus the slice, chunk and switch then under way.
- What short jobs take from the long ones' share is a *deficit*, of at most twice the lead that ends a quantum. At
  that they wait, however many new session names they come under.
- A session waits at most two rounds of longest quanta: one until its lead is gone, and one in line. The longest wait
  in 150 simulations was 1.4 rounds. A job that outlasts the threshold may wait a whole round.

These bounds need preemption, and a job is not preempted while its checkpoint cannot be saved: the cache has no room,
the disk fails or is behind, the model has no checkpoints, or the cache has already failed this job. The worker tries
again after each slice. So add to every wait and lead above, a short job's too, the time that such a job runs on: at
worst the rest of its prefill and of its `max_tokens`. That time is charged, so among n sessions its own may then wait
n times as long again, until the others have caught up.

A reply that outlasts a quantum is interleaved after all. In simulation at 40 tokens a second, six replies of 4,000
tokens are whole after 1.1 times the mean wait of a plain queue, and six of 8,000 after 1.5 times.
"""

import math
from collections import Counter
from collections.abc import Collection, Container, Hashable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Generic, TypeVar

from qmlxd.core.monitoring.status import Priority
from qmlxd.scheduler.queues.virtual_clock import MAX_QUANTUM_SECONDS, VirtualClock

T = TypeVar("T", bound=Hashable)

WEIGHTS: dict[Priority, float] = {"high": 4, "normal": 1, "low": 1 / 4}
_SWITCHES_PER_SLICE = 20
_MIN_SLICE_SECONDS = 0.25
_MAX_SLICE_SECONDS = 30
_THRESHOLD_SHARE = 1 / 4  # of the most time that an open job has had
_MAX_THRESHOLD_SECONDS = MAX_QUANTUM_SECONDS / 2


def time_slice(switch_seconds: float, chunk_seconds: float) -> float:
    """Compute how long a run is left alone, so that saving and restoring take a small share of the time.

    It is at least a short prefill chunk, which cannot be cut short, and which tells a slow model from a quick one.
    """
    wanted = max(_SWITCHES_PER_SLICE * switch_seconds, chunk_seconds)
    return min(max(wanted, _MIN_SLICE_SECONDS), _MAX_SLICE_SECONDS)


@dataclass
class _JobAccount:
    session: str
    first_slice_seconds: float = math.inf  # both slices are known once it has been restored
    slice_seconds: float = 0
    served_seconds: float = 0

    @property
    def is_in_first_slice(self) -> bool:
        return not self.served_seconds or self.served_seconds < self.first_slice_seconds

    def is_short(self, threshold: float) -> bool:
        return self.is_in_first_slice or self.served_seconds + self.slice_seconds <= threshold


class FairQueue(Generic[T]):
    """Orders jobs by the module's policy. A job stays in the queue while it runs. The caller does any locking."""

    def __init__(self) -> None:
        self._accounts: dict[T, _JobAccount] = {}  # the oldest first
        self._sessions = VirtualClock[str]()
        self._jobs: dict[str, VirtualClock[T]] = {}  # by session
        self._deficit = 0.0

    def __len__(self) -> int:
        return len(self._accounts)

    def __iter__(self) -> Iterator[T]:
        return iter(self._accounts)

    def add(self, job: T, session: str, priority: Priority = "normal") -> None:
        if session not in self._jobs:
            self._jobs[session] = VirtualClock()
            self._sessions.join(session, WEIGHTS[priority])
        self._jobs[session].join(job)
        self._accounts[job] = _JobAccount(session)

    def set_priority(self, session: str, priority: Priority) -> None:
        if session in self._jobs:
            self._sessions.weights[session] = WEIGHTS[priority]

    def remove(self, job: T) -> None:
        session = self._accounts.pop(job).session
        jobs = self._jobs[session]
        # End the session's quantum here, where a switch costs nothing.
        self._sessions.end_quanta(jobs.slots_of(job) & self._sessions.slots_of(session))
        jobs.leave(job)
        if not jobs:
            del self._jobs[session]
            self._sessions.leave(session)
        if not self._accounts:
            self._deficit = 0

    def begin(self, job: T, slice_seconds: float) -> None:
        """Record the time slice of a job whose run is starting."""
        account = self._accounts[job]
        account.slice_seconds = slice_seconds
        if account.first_slice_seconds == math.inf:
            account.first_slice_seconds = slice_seconds

    def charge(self, shares: Mapping[T, float], decoding: Iterable[T] = ()) -> None:
        """Record the seconds that each job has had of one step. `decoding` are the jobs that share the passes."""
        self._update_deficit(shares)
        for job, seconds in shares.items():
            self._accounts[job].served_seconds += seconds
        max_lag = self._longest_slice()
        decoding_by_session = self._by_session(decoding)
        session_shares = {}
        for session, jobs in self._by_session(shares).items():
            job_shares = {job: shares[job] for job in jobs}
            self._jobs[session].charge(job_shares, decoding_by_session.get(session, ()), max_lag)
            session_shares[session] = sum(job_shares.values())
        saturated = [session for session, jobs in decoding_by_session.items() if len(jobs) == len(self._jobs[session])]
        self._sessions.charge(session_shares, saturated, max_lag)

    def next(self, among: Container[T] | None = None, slot: int = 0) -> T:
        """Choose the job that should have a slot now, of all or `among` some. This may begin a quantum there."""
        jobs = [job for job in self._accounts if among is None or job in among]
        if (job := self._new_job(jobs)) is not None:
            return job
        if (job := self._short_job(jobs)) is not None:
            return job
        if (job := self._long_job(jobs, slot)) is not None:
            return job
        # Only short jobs are left, or every long one is ahead: no deficit is worth an idle worker.
        return min(jobs, key=self._lead)

    def next_after(self, running: Collection[T]) -> T | None:
        """Return the job that would run if the running ones ended now. This changes nothing."""
        if len(self._accounts) <= len(running):
            return None
        without = copy(self)
        without._accounts = dict(self._accounts)
        without._sessions = self._sessions.copy()
        without._jobs = {session: jobs.copy() for session, jobs in self._jobs.items()}
        for job in running:
            without.remove(job)
        return without.next()

    def urgent_jobs(self, among: Collection[T]) -> list[T]:
        """List those that go before long jobs now: all that are in their first slice, or else the next short one."""
        in_first_slice = self._not_ahead(list(filter(self.is_in_first_slice, among)), among, MAX_QUANTUM_SECONDS)
        if in_first_slice and self._deficit < self._max_deficit():
            return in_first_slice
        short = self._short_job([job for job in self._accounts if job in among])
        return [] if short is None else [short]

    def is_in_first_slice(self, job: T) -> bool:
        return self._accounts[job].is_in_first_slice

    def is_behind(self, job: T) -> bool:
        """Whether a job's session is owed more than a slice."""
        return self._lead(job) < -self._longest_slice()

    def weight(self, jobs: Iterable[T], among: Iterable[T]) -> float:
        """Sum the weights of some jobs, when each session's weight is split `among` these of its jobs."""
        num_jobs = Counter(self._accounts[job].session for job in among)
        sessions = (self._accounts[job].session for job in jobs)
        return sum(self._sessions.weights[session] / num_jobs[session] for session in sessions)

    def least_owed_first(self, jobs: Iterable[T]) -> list[T]:
        """Sort jobs into the order in which they should give way: the long ones first, and those by their leads."""
        threshold = self._threshold()

        def claim(job: T) -> tuple[bool, float, float]:
            account = self._accounts[job]
            return account.is_short(threshold), -self._lead(job), -self._jobs[account.session].lead(job)

        return sorted(jobs, key=claim)

    def _new_job(self, jobs: list[T]) -> T | None:
        if self._deficit >= self._max_deficit():
            return None
        new = [job for job in jobs if not self._accounts[job].served_seconds]
        return min(self._not_ahead(new, jobs, MAX_QUANTUM_SECONDS), key=self._lead, default=None)

    def _short_job(self, jobs: list[T]) -> T | None:
        max_lead = self._max_lead()
        if self._deficit >= max_lead:
            return None
        threshold = self._threshold()
        short = [job for job in jobs if self._accounts[job].is_short(threshold)]
        not_ahead = self._not_ahead(short, jobs, max_lead)
        return max(not_ahead, key=lambda job: self._sessions.weights[self._accounts[job].session], default=None)

    def _not_ahead(self, jobs: list[T], rivals: Iterable[T], max_lead: float) -> list[T]:
        """Keep the jobs whose lead is under `max_lead`. If even the last rival has one, what exceeds that counts."""
        least_lead = max(min(map(self._lead, rivals)), 0) if jobs else 0
        return [job for job in jobs if self._lead(job) - least_lead < max_lead]

    def _long_job(self, jobs: list[T], slot: int) -> T | None:
        threshold = self._threshold()
        rivals = self._by_session(jobs)
        long = self._by_session(job for job in jobs if not self._accounts[job].is_short(threshold))
        slice_seconds = self._longest_slice()
        session = self._sessions.choose(slot, long, rivals, slice_seconds)
        if session is None:
            return None
        clock = self._jobs[session]
        chosen = clock.choose(slot, long[session], rivals[session], slice_seconds)
        return min(long[session], key=clock.lead) if chosen is None else chosen

    def _update_deficit(self, shares: Mapping[T, float]) -> None:
        """Add what a short job's step took from the long jobs outside it, or take off the others' share of a long's."""
        threshold = self._threshold()
        long = [job for job, account in self._accounts.items() if not account.is_short(threshold)]
        seconds = sum(shares.values())
        num_long = sum(job in shares for job in long)
        if not num_long or (num_long < len(shares) and self.urgent_jobs(shares)):
            passed_over = self._ideal_share(job for job in long if job not in shares)
            self._deficit = min(self._deficit + seconds * passed_over, self._max_deficit())
        elif self._deficit:
            newcomer_share = 1 / (self._sessions.total_weight + 1)
            self._deficit = max(self._deficit - seconds * max(1 - self._ideal_share(long), newcomer_share), 0)

    def _ideal_share(self, jobs: Iterable[T]) -> float:
        sessions = (self._accounts[job].session for job in jobs)
        weight = sum(self._sessions.weights[session] / len(self._jobs[session]) for session in sessions)
        return weight / self._sessions.total_weight

    def _by_session(self, jobs: Iterable[T]) -> dict[str, list[T]]:
        by_session: dict[str, list[T]] = {}
        for job in jobs:
            by_session.setdefault(self._accounts[job].session, []).append(job)
        return by_session

    def _threshold(self) -> float:
        """The seconds within which a job is short. They grow by doubling: each rise costs each waiting job a switch."""
        limit = _THRESHOLD_SHARE * max(account.served_seconds for account in self._accounts.values())
        threshold = _MAX_THRESHOLD_SECONDS
        while threshold > max(limit, _MIN_SLICE_SECONDS):
            threshold /= 2
        return threshold

    def _lead(self, job: T) -> float:
        return self._sessions.lead(self._accounts[job].session)

    def _max_lead(self) -> float:
        return self._sessions.max_lead(self._longest_slice())

    def _max_deficit(self) -> float:
        """The deficit at which even new jobs wait. Those that have run stop at half, to leave some for first slices."""
        return 2 * self._max_lead()

    def _longest_slice(self) -> float:
        return max(account.slice_seconds for account in self._accounts.values()) or _MIN_SLICE_SECONDS

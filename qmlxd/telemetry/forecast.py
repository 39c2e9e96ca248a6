"""When a job's work will be done, given that it shares the worker. Pure.

The fair queue splits the worker's time equally among sessions, and a session's among its jobs. So by
the time a job has had `seconds`, each job beside it has had as much or has ended, and each other
session has had as much as the job's own or has run out of work. Long jobs take turns in stretches,
so that holds to within a stretch of each.
"""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate


class _Rivals:
    """Those who share alike, by the seconds of work that each has left."""

    def __init__(self, seconds: Iterable[float]) -> None:
        self._seconds = sorted(seconds)
        self._sums = [0.0, *accumulate(self._seconds)]

    def spent(self, each: float) -> float:
        """The seconds that pass until all have had `each`, or have ended."""
        ended = bisect_right(self._seconds, each)
        return self._sums[ended] + each * (len(self._seconds) - ended)


class Forecast:
    def __init__(self, work: dict[str, list[float]]) -> None:
        """`work` holds the seconds that each session's jobs still need."""
        self._jobs = {session: _Rivals(jobs) for session, jobs in work.items()}
        self._sessions = _Rivals(sum(jobs) for jobs in work.values())

    def wait(self, session: str, seconds: float) -> float:
        """The time until one of the session's jobs has had `seconds` of the worker."""
        return self._sessions.spent(self._jobs[session].spent(seconds))

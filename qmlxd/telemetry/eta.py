"""Estimates how long each open request will wait for its first token, at the speeds seen so far. Pure.

The fair queue splits the worker's time equally among sessions, and a session's among its jobs. So by the time a job
has had some seconds, each job beside it has had as many or has ended, and each other session has had as many as the
job's own or has run out of work. Long jobs take turns in quanta, so an estimate can be off by a quantum of each.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate

from qmlxd.core.monitoring.progress import Progress
from qmlxd.telemetry.collector import StatsSnapshot

_DEFAULT_REPLY_TOKENS = 256  # until a reply has ended


class _EqualShares:
    """Models parties that share the worker equally, given the seconds of work that each has left."""

    def __init__(self, seconds: Iterable[float]) -> None:
        self._seconds = sorted(seconds)
        self._sums = [0.0, *accumulate(self._seconds)]

    def elapsed(self, each: float) -> float:
        """Compute the seconds that pass until all have had `each`, or have ended."""
        ended = bisect_right(self._seconds, each)
        return self._sums[ended] + each * (len(self._seconds) - ended)


class Forecast:
    """Models both levels of the fair queue. `work` holds the seconds that each session's jobs still need."""

    def __init__(self, work: dict[str, list[float]]) -> None:
        self._jobs = {session: _EqualShares(jobs) for session, jobs in work.items()}
        self._sessions = _EqualShares(sum(jobs) for jobs in work.values())

    def wait(self, session: str, seconds: float) -> float:
        """Compute the time until one of the session's jobs has had `seconds` of the worker."""
        return self._sessions.elapsed(self._jobs[session].elapsed(seconds))


class TimeLeft:
    """Estimates the seconds until each first token. They are None once it has come, and until a speed is known."""

    def __init__(self, snapshot: StatsSnapshot) -> None:
        ended = snapshot.totals
        self._mean_reply_tokens = ended.generated / ended.requests if ended.generated else _DEFAULT_REPLY_TOKENS
        self._totals = ended
        for request in snapshot.open:
            self._totals = self._totals.plus(request)
        self._prefills = {request: self._prefill_seconds(request) for request in snapshot.open}
        work = defaultdict[str, list[float]](list)
        for request in snapshot.open:
            work[request.session].append(self._prefills[request] + self._decode_seconds(request))
        self._forecast = Forecast(work)

    def alone(self, request: Progress) -> float | None:
        """Estimate the wait if the request had the worker to itself."""
        if not self._can_estimate(request):
            return None
        return round(self._prefills[request], 1)

    def among_others(self, request: Progress) -> float | None:
        """Estimate the wait with the worker shared among the open requests."""
        if not self._can_estimate(request):
            return None
        return round(self._forecast.wait(request.session, self._prefills[request]), 1)

    def _can_estimate(self, request: Progress) -> bool:
        return request in self._prefills and not request.generated and self._totals.computed > 0

    def _prefill_seconds(self, request: Progress) -> float:
        measured = request if request.computed else self._totals
        if not measured.computed:
            return 0
        start = request.position or request.cached_on_arrival
        return (request.prompt_tokens - start) * measured.prefill_seconds / measured.computed

    def _decode_seconds(self, request: Progress) -> float:
        """Guess the decode time left: for a reply of the mean length, or one that goes on for as long again."""
        if not self._totals.generated:
            return 0
        length = min(max(self._mean_reply_tokens, 2 * request.generated), request.max_tokens)
        tokens_left = max(length - request.generated, 0)
        return tokens_left * self._totals.decode_seconds / self._totals.generated

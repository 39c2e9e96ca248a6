"""Collects what each request cost, for the log, the metrics, the history and qmlxctl."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import structlog
from cachetools import FIFOCache, LRUCache

from qmlxd.core.monitoring.progress import Progress
from qmlxd.telemetry.history import Owner
from qmlxd.telemetry.history_writer import HistoryWriter
from qmlxd.telemetry.metrics import Metrics

log = structlog.get_logger()
INTERVAL_SECONDS = 5
_NUM_CHART_INTERVALS = 72
MAX_RECENT = 256  # entries in each table of recent requests or sessions
_MAX_OWNERS = 2048  # more than there can be open requests


@dataclass(frozen=True)
class Totals:
    """Sums over some requests. The counts are of tokens, but for `requests` and `passes`."""

    requests: int = 0
    reused: int = 0
    computed: int = 0
    generated: int = 0
    decoded: int = 0  # all generated tokens but each reply's first, which is part of its prefill
    passes: int = 0
    prefill_seconds: float = 0
    decode_seconds: float = 0  # of the device: a pass counts once, however many jobs shared it
    device_seconds: float = 0
    context: int = 0  # of the last request

    def plus(self, request: Progress) -> "Totals":
        return Totals(
            requests=self.requests + 1,
            reused=self.reused + request.reused,
            computed=self.computed + request.computed,
            generated=self.generated + request.generated,
            decoded=self.decoded + max(request.generated - 1, 0),
            passes=self.passes + request.passes,
            prefill_seconds=self.prefill_seconds + request.prefill_seconds,
            decode_seconds=self.decode_seconds + request.decode_device_seconds,
            device_seconds=self.device_seconds + request.device_seconds,
            context=request.prompt_tokens + request.generated,
        )


@dataclass
class Interval:
    """The prompt tokens of one bar of the chart."""

    reused: int = 0
    computed: int = 0


@dataclass(frozen=True)
class StatsSnapshot:
    """A copy of the collector's tables at one moment. In each, the newest comes last."""

    uptime_seconds: float
    totals: Totals  # of the requests that have ended
    open: list[Progress]
    recent: list[Progress]
    missed: list[Progress]  # kept apart, so that many hits do not push a miss out
    updated: list[Progress]  # likewise, those that got an update message
    sessions: dict[str, Totals]
    chart: list[Interval]
    open_of_benchmark: list[Progress]  # which only the status shows


class StatsCollector:
    """Receives requests' progress from the scheduler, which never reads it back.

    Any thread may call it, the event loop too. `_lock` guards every table, and is held only to update or copy them.
    Each table is bounded. A benchmark's requests are listed while they are open, and counted nowhere.
    """

    def __init__(self, history_writer: HistoryWriter) -> None:
        self.metrics = Metrics()
        self.history_writer = history_writer
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._totals = Totals()
        self._open: dict[str, Progress] = {}
        self._open_of_benchmark: dict[str, Progress] = {}
        self._recent: deque[Progress] = deque(maxlen=MAX_RECENT)
        self._missed: deque[Progress] = deque(maxlen=MAX_RECENT)
        self._updated: deque[Progress] = deque(maxlen=MAX_RECENT)
        self._sessions = FIFOCache[str, Totals](MAX_RECENT)
        self._owners = LRUCache[str, Owner](_MAX_OWNERS)  # by session
        self._intervals = FIFOCache[int, Interval](_NUM_CHART_INTERVALS)
        self.metrics.open_requests.set_function(lambda: len(self._open))

    def record_arrival(self, request: Progress) -> None:
        with self._lock:
            if request.is_benchmark:
                self._open_of_benchmark[request.id] = request
                return
            self._open[request.id] = request
            if not request.is_ephemeral:
                self._owners[request.session] = Owner(request.client, request.model, request.session)
        if request.kept:
            kept = request.kept
            log.info("the prompt goes on from its last", id=request.id, changed=kept.changed, notes=kept.notes)
        if request.not_kept:
            log.info("the prompt is rendered as sent", id=request.id, why=request.not_kept)

    def record_prompt_tokens(self, request: Progress, reused: int = 0, computed: int = 0) -> None:
        """Add prompt tokens that have just been restored or computed to the chart."""
        if request.is_benchmark:
            return
        with self._lock:
            interval = self._intervals.setdefault(_interval_now(), Interval())
            interval.reused += reused
            interval.computed += computed

    def record_pass(self, requests: Sequence[Progress]) -> None:
        """Count a decoding pass of these requests, unless all are a benchmark's."""
        if not all(request.is_benchmark for request in requests):
            self.metrics.batch_size.observe(len(requests))

    def record_miss(self, request: Progress) -> None:
        miss = request.miss
        if miss and not request.is_benchmark:
            where = {"position": miss.position, "message": miss.message, "role": miss.role}
            if miss.image:
                where["image"] = miss.image
            log.info("miss", id=request.id, cause=miss.cause, **where, restored=miss.restored, to_compute=miss.tokens)

    def record_end(self, request: Progress) -> None:
        if request.is_benchmark:
            with self._lock:
                self._open_of_benchmark.pop(request.id, None)
            return
        self.metrics.count_request(request)
        with self._lock:  # in one step, or a snapshot could find the request neither open nor recent
            self._open.pop(request.id, None)
            self._totals = self._totals.plus(request)
            if request.is_ephemeral:
                return
            self._recent.append(request)
            if request.miss:
                self._missed.append(request)
            if request.kept and request.kept.note:
                self._updated.append(request)
            earlier = self._sessions.pop(request.session, Totals())  # so that it moves to the end
            self._sessions[request.session] = earlier.plus(request)
        self.history_writer.submit(lambda history: history.add_request(request))
        _log_request(request)

    async def counted(self) -> None:
        """Wait until the requests that have ended are in the history, but only for a moment."""
        await self.history_writer.caught_up()

    def record_write(self, session: str, is_state: bool, size: int, seconds: float) -> None:
        """Count a record that the store has written for a session."""
        self.metrics.count_write(is_state, size, seconds)
        with self._lock:
            owner = self._owners.get(session, Owner("unknown", "", ""))
        self.history_writer.submit(lambda history: history.add_written(owner, size))

    def forget(self, session: str | None) -> None:
        """Drop a session's requests, whose update messages hold bits of its text; with None, every session's."""
        with self._lock:
            for requests in (self._recent, self._missed, self._updated):
                remaining = [request for request in requests if session not in (None, request.session)]
                requests.clear()
                requests.extend(remaining)
            if session is not None:
                self._sessions.pop(session, None)
                self._owners.pop(session, None)

    def snapshot(self) -> StatsSnapshot:
        now = _interval_now()
        charted = range(now - _NUM_CHART_INTERVALS + 1, now + 1)
        with self._lock:
            return StatsSnapshot(
                uptime_seconds=time.monotonic() - self._started,
                totals=self._totals,
                open=list(self._open.values()),
                recent=list(self._recent),
                missed=list(self._missed),
                updated=list(self._updated),
                sessions=dict(self._sessions),
                chart=[replace(self._intervals.get(number, Interval())) for number in charted],
                open_of_benchmark=list(self._open_of_benchmark.values()),
            )


def _interval_now() -> int:
    return int(time.monotonic() // INTERVAL_SECONDS)


def _log_request(request: Progress) -> None:
    unusual = {
        "pauses": request.pauses,
        "loop": request.looped,
        "saved": request.saved_by_keeping,
        "images_encoded": request.images_encoded,
    }
    log.info(
        "request",
        id=request.id,
        session=request.session,
        client=request.client,
        model=request.model,
        finish=request.finish,
        offered=request.prompt_tokens,
        reused=request.reused,
        computed=request.computed,
        generated=request.generated,
        tokens_per_pass=round(request.generated / max(request.passes, 1), 2),
        queued_s=round(request.queued_seconds, 4),
        restore_s=round(request.restore_seconds, 4),
        prefill_s=round(request.prefill_seconds, 4),
        decode_s=round(request.decode_seconds, 4),
        **{name: value for name, value in unusual.items() if value},
    )

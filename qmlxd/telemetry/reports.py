"""Builds the reports of `qmlxctl status`, `sessions` and `why` from a snapshot of the collector."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import msgspec

from qmlxd.core.errors import UserError
from qmlxd.core.monitoring.progress import Miss, Progress
from qmlxd.core.monitoring.status import Chart, RequestStatus, StoredSession, TotalsStatus
from qmlxd.core.request import Json
from qmlxd.telemetry.collector import INTERVAL_SECONDS, StatsSnapshot, Totals
from qmlxd.telemetry.eta import TimeLeft


class Activity(NamedTuple):
    """The collector's part of the status."""

    uptime_seconds: float
    running: list[RequestStatus]  # the oldest first, and a benchmark's last
    queue: list[RequestStatus]
    totals: TotalsStatus
    chart: Chart


def activity(snapshot: StatsSnapshot) -> Activity:
    snapshot = replace(snapshot, open=snapshot.open + snapshot.open_of_benchmark)
    time_left = TimeLeft(snapshot)
    requests = [_request_status(request, time_left) for request in snapshot.open]
    waiting = [request for request in requests if request.phase in ("queued", "paused")]
    running = [request for request in requests if request.phase in ("restore", "prefill", "decode")]
    chart = Chart(
        interval_seconds=INTERVAL_SECONDS,
        reused_tokens=[interval.reused for interval in snapshot.chart],
        computed_tokens=[interval.computed for interval in snapshot.chart],
    )
    return Activity(
        uptime_seconds=round(snapshot.uptime_seconds, 1),
        running=running,
        queue=waiting,
        totals=_totals_status(snapshot.totals),
        chart=chart,
    )


def sessions(snapshot: StatsSnapshot, stored: Mapping[str, StoredSession]) -> list[Json]:
    """List the sessions that are open or were served since the start, newest first, then those only on disk."""
    served = dict(snapshot.sessions)
    for request in snapshot.open:
        earlier = served.pop(request.session, Totals())  # so that it moves to the end
        served[request.session] = earlier.plus(request)
    only_stored = [name for name in stored if name not in served]
    only_stored.sort(key=lambda name: stored[name].saved_at, reverse=True)
    device_seconds = snapshot.totals.device_seconds + sum(request.device_seconds for request in snapshot.open)

    def row(name: str) -> Json:
        totals = served.get(name, Totals())
        on_disk = stored.get(name, StoredSession(name))
        return {
            "session": name,
            "requests": totals.requests,
            "context_tokens": totals.context or on_disk.tokens,
            "reuse": _ratio(totals.reused, totals.reused + totals.computed),
            "gpu_share": _ratio(totals.device_seconds, device_seconds),
            "bytes": on_disk.bytes,
            "warm": on_disk.warm,
        }

    return [row(name) for name in [*reversed(served), *only_stored]]


def why(
    snapshot: StatsSnapshot, earlier: list[Progress], request_id: str | None, words_of: Callable[[Miss], Json]
) -> Json:
    """Explain a request's miss. By default it is the latest, beside the costliest and the latest spliced prompt.

    `earlier` are misses from the history. `words_of` reads a miss's excerpts from the cache.
    """
    known = [*earlier, *snapshot.missed, *snapshot.updated, *snapshot.recent, *snapshot.open]
    requests = list({request.id: request for request in known}.values())
    time_left = TimeLeft(snapshot)

    def explained(request: Progress | None) -> Json:
        if request is None:
            return dict.fromkeys(("request", "miss", "kept", "not_kept"))
        return {
            "request": _request_status(request, time_left),
            "miss": _miss_json(request, words_of),
            "kept": _kept_json(request),
            "not_kept": request.not_kept,
        }

    if request_id is not None:
        return explained(pick(requests, request_id)) | {"costliest": None, "last_kept": None}
    missed = [request for request in requests if request.miss]
    costliest = max(missed, key=lambda request: (_miss_tokens(request), request.arrived), default=None)
    last_kept = _latest([request for request in requests if request.kept and request.kept.changed])
    return explained(_latest(missed)) | {
        "costliest": explained(costliest) if costliest else None,
        "last_kept": explained(last_kept) if last_kept else None,
    }


def _latest(requests: list[Progress]) -> Progress | None:
    return max(requests, key=lambda request: request.arrived, default=None)


def pick(requests: list[Progress], request_id: str) -> Progress:
    """Find the one request whose id holds `request_id`. Raises UserError."""
    found = {request.id: request for request in requests if request_id and request_id in request.id}
    if len(found) != 1:
        problem = "several requests have" if found else "no such request has"
        raise UserError(f"{problem} an id with {request_id!r}; `qmlxctl status` lists the open ones")
    return next(iter(found.values()))


def _request_status(request: Progress, time_left: TimeLeft) -> RequestStatus:
    return RequestStatus(
        id=request.id,
        session=request.session,
        phase=request.phase,
        finish=request.finish,
        prompt_tokens=request.prompt_tokens,
        reused_tokens=request.reused,
        computed_tokens=request.computed,
        generated_tokens=request.generated,
        max_tokens=request.max_tokens,
        progress=_ratio(request.position, request.prompt_tokens),
        seconds_left=time_left.among_others(request),
        seconds_left_alone=time_left.alone(request),
        age_seconds=round(time.monotonic() - request.arrived, 1),
        queued_seconds=round(request.queued_seconds, 3),
        restore_seconds=round(request.restore_seconds, 3),
        prefill_seconds=round(request.prefill_seconds, 3),
        decode_seconds=round(request.decode_seconds, 3),
        pauses=request.pauses,
        tokens_per_pass=_ratio(request.generated, request.passes),
        model=request.model,
        client=request.client,
    )


def _totals_status(totals: Totals) -> TotalsStatus:
    return TotalsStatus(
        requests=totals.requests,
        reused_tokens=totals.reused,
        computed_tokens=totals.computed,
        generated_tokens=totals.generated,
        reuse=_ratio(totals.reused, totals.reused + totals.computed),
        prefill_tokens_per_second=_ratio(totals.computed, totals.prefill_seconds),
        decode_tokens_per_second=_ratio(totals.decoded, totals.decode_seconds),
        tokens_per_pass=_ratio(totals.generated, totals.passes),
    )


def _miss_json(request: Progress, words_of: Callable[[Miss], Json]) -> Json | None:
    if not request.miss:
        return None
    miss: Json = msgspec.to_builtins(request.miss) | words_of(request.miss)
    del miss["sent_at"], miss["cached_at"]
    miss["seconds"] = round(request.prefill_seconds, 3)
    miss["tokens"] = _miss_tokens(request)
    if request.finish:
        miss["restored"] = request.reused
    return miss


def _kept_json(request: Progress) -> Json | None:
    kept = request.kept
    if not kept:
        return None
    return {"changed": kept.changed, "notes": kept.notes, "note": kept.note, "saved_tokens": request.saved_by_keeping}


def _miss_tokens(request: Progress) -> int:
    """Count a miss's tokens: as expected while it is open, and then as computed, which may be fewer.

    The request may have been cancelled, or helped by another job's checkpoints.
    """
    if request.miss and not request.finish:
        return request.miss.tokens
    return request.computed


def _ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole else None

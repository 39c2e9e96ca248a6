"""Builds the report of `qmlxctl stats` and the page from the history. On the history's thread."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import date, datetime, timedelta

from qmlxd.core.errors import UserError
from qmlxd.core.monitoring.progress import Progress
from qmlxd.core.request import Json
from qmlxd.telemetry.history import HistoryDB
from qmlxd.telemetry.turns import unix_time

METHOD = (
    "Time saved is each model's reused tokens at the speed of its own prefills of 256 tokens or more, "
    "less the time spent restoring. Long contexts prefill more slowly, so it is an estimate."
)
_NUM_COSTLIEST = 10
_COUNTS = {
    "requests": "requests",
    "unfinished": "unfinished_requests",
    "reused": "reused_tokens",
    "computed": "computed_tokens",
    "generated": "generated_tokens",
    "written_bytes": "written_bytes",
}


def stats(history: HistoryDB, days: int | None) -> Json:
    """Sum up the last `days`, today among them; with None, all that is kept."""
    rows = history.days()
    if history.error:
        raise UserError(history.error)
    speeds = {model: _seconds_per_token(own) for model, own in _grouped(rows, "model").items()}
    for row in rows:
        row["saved_seconds"] = row["reused"] * speeds[row["model"]] - row["restore_seconds"]
    first_day = date.today() - timedelta(days - 1) if days else date.fromtimestamp(0)
    rows = [row for row in rows if row["day"] >= first_day.isoformat()]
    since = datetime.combine(first_day, datetime.min.time()).timestamp() if days else 0
    return {
        "totals": _sums(rows),
        "days": [{"day": day, **_sums(own)} for day, own in _grouped(rows, "day").items()],
        "clients": [{"client": client, **_sums(own)} for client, own in sorted(_grouped(rows, "client").items())],
        "costliest_misses": [_miss(request) for request in history.costliest_misses(_NUM_COSTLIEST, since)],
        "method": METHOD,
    }


def _grouped(rows: list[Json], key: str) -> dict[str, list[Json]]:
    groups = defaultdict[str, list[Json]](list)
    for row in rows:
        groups[str(row[key])].append(row)
    return groups


def _total(rows: Iterable[Json], name: str) -> float:
    return float(sum(row[name] for row in rows))


def _seconds_per_token(rows: list[Json]) -> float:
    """Measure a model's prefill speed by its long prefills, or by any until there has been a long one."""
    if _total(rows, "timed_tokens"):
        return _total(rows, "timed_seconds") / _total(rows, "timed_tokens")
    return _total(rows, "prefill_seconds") / max(_total(rows, "computed"), 1)


def _sums(rows: list[Json]) -> Json:
    sums: Json = {shown: int(_total(rows, name)) for name, shown in _COUNTS.items()}
    return sums | {"saved_seconds": round(max(_total(rows, "saved_seconds"), 0), 2)}


def _miss(request: Progress) -> Json:
    assert request.miss
    return {
        "id": request.id,
        "day": date.fromtimestamp(unix_time(request.arrived)).isoformat(),
        "session": request.session,
        "client": request.client,
        "cause": request.miss.cause,
        "position": request.miss.position,
        "tokens": request.computed,
        "seconds": round(request.prefill_seconds, 3),
    }

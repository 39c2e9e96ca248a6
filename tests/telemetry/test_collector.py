"""What another thread can see of the collector's tables while they change."""

import sys
from types import SimpleNamespace

from qmlxd.core.monitoring.progress import Progress
from qmlxd.telemetry import reports
from qmlxd.telemetry.collector import StatsCollector


def snapshots_during(collector, change):
    """Take a snapshot at every call that `change` makes while the lock is free."""
    snapshots = []

    def look(*_):
        if not collector._lock.locked():
            snapshots.append(collector.snapshot())

    sys.setprofile(look)
    try:
        change()
    finally:
        sys.setprofile(None)
    return snapshots


def test_a_request_is_found_and_counted_once_at_every_moment_of_its_end():
    collector = StatsCollector(SimpleNamespace(submit=lambda write: None))
    request = Progress("chatcmpl-1", "a", 10, 5, max_tokens=3)
    collector.record_arrival(request)
    request.record_end("cancelled")
    snapshots = snapshots_during(collector, lambda: collector.record_end(request))
    for snapshot in snapshots:
        assert reports.why(snapshot, [], request.id, dict)["request"].finish == "cancelled"
    counts = {(len(each.open), len(each.recent), len(each.sessions), each.totals.requests) for each in snapshots}
    assert counts == {(1, 0, 0, 0), (0, 1, 1, 1)}

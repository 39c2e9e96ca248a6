"""The reports that only the owner's page reads. They block, so never call them on the event loop."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from qmlxd.core.monitoring.status import Status
from qmlxd.core.request import Json
from qmlxd.daemon.admin import excerpts
from qmlxd.daemon.admin.queries import AdminQueries
from qmlxd.daemon.admin.routes import AdminHandler
from qmlxd.daemon.models.loader import ModelLoader
from qmlxd.telemetry import turns
from qmlxd.telemetry.collector import StatsCollector
from qmlxd.telemetry.history import HistoryDB

MAX_QUEUED = 50  # requests that the page lists, beside the running ones
NUM_LATEST_TURNS = 100  # of a session; its older misses are listed too


@dataclass(frozen=True)
class PageReports:
    daemon_status: Callable[[], Status]
    queries: AdminQueries
    loader: ModelLoader
    collector: StatsCollector

    def by_name(self) -> dict[str, AdminHandler]:
        own: dict[str, AdminHandler] = {"status": self.status, "sessions": self.sessions, "turns": self.turns}
        return own | {"why": self.queries.why, "stats": self.queries.stats}

    def status(self) -> Json:
        """Report the status, with the front of its queue, and each listed request's opening by its id."""
        status = self.daemon_status()
        queue = status.queue[:MAX_QUEUED]
        ids = {request.id for request in status.running_requests + queue}
        openings = excerpts.openings_of_open_requests(self.loader.served_models, ids)
        report: Json = msgspec.to_builtins(msgspec.structs.replace(status, queue=queue))
        return report | {"num_queued": len(status.queue), "openings": openings}

    def sessions(self) -> Json:
        """List the sessions of `qmlxctl sessions`, and those that only the history remembers, with their misses."""
        first_seen = self.collector.history_writer.ask(HistoryDB.first_seen)
        rows = self.queries.sessions_with_openings(also=first_seen)
        return {"sessions": [row | {"first_seen": first_seen.get(row["session"])} for row in rows]}

    def turns(self, session: str | None) -> Json:
        """List a session's latest turns and all of its misses, the oldest first."""
        snapshot = self.collector.snapshot()  # first, so that a request that ends meanwhile is in one or both
        stored = self.collector.history_writer.ask(lambda history: history.turns(session or "", NUM_LATEST_TURNS))
        unstored = [*snapshot.missed, *([] if stored else snapshot.recent), *snapshot.open]
        return {"turns": turns.merged(stored, [request for request in unstored if request.session == session])}

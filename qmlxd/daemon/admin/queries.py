"""The admin commands that only read, for qmlxctl and the page. They block, so never call them on the event loop."""

import time
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

from qmlxd.core.monitoring.progress import Progress
from qmlxd.core.monitoring.status import StoredSession
from qmlxd.core.request import Json
from qmlxd.daemon.admin import excerpts
from qmlxd.daemon.models.loader import ModelLoader
from qmlxd.scheduler.diagnostics.excerpts import first_words
from qmlxd.telemetry import reports, stats
from qmlxd.telemetry.collector import MAX_RECENT, StatsCollector
from qmlxd.telemetry.history import ConversationRow, HistoryDB
from qmlxd.util.ids import without_secret

_RECENT_SECONDS = 3600


class AdminQueries:
    """Handles `sessions`, `why` and `stats`."""

    def __init__(self, loader: ModelLoader, collector: StatsCollector) -> None:
        self._loader = loader
        self._collector = collector

    def sessions(self) -> Json:
        """List the sessions that the collector, the stores or the session settings know, the latest first."""
        rows = self.sessions_with_openings()
        for row in rows:
            opening = row.pop("opening")
            row["first_words"] = opening and first_words(opening)
        return {"sessions": rows}

    def sessions_with_openings(self, also: Iterable[str] = ()) -> list[Json]:
        """List those sessions and the ones named in `also`, each with all that is known of its opening."""
        snapshot = self._collector.snapshot()
        stored = self._stored()
        session_settings = self._loader.stores.session_settings
        for name in [*session_settings.by_session, *also]:
            stored.setdefault(name, StoredSession(name))
        known = self._conversations_by_session()
        longest_open = {each.session: each for each in sorted(snapshot.open, key=lambda each: each.prompt_tokens)}
        open_ids = {request.id for request in longest_open.values()}
        saved_openings = self._openings(known)
        unsaved_openings = excerpts.openings_of_open_requests(self._loader.served_models, open_ids)

        def about(name: str, last_context: int) -> Json:
            setting = session_settings.of(name)
            request = longest_open.get(name)
            conversations = known.get(name, [])
            return _last_seen(request, conversations, stored.get(name)) | {
                "context_tokens": _longest_context(last_context, request, conversations),
                "opening": saved_openings.get(name, unsaved_openings.get(request.id) if request else None),
                "pinned": setting.pinned,
                "priority": setting.priority,
            }

        rows = [row | about(row["session"], row["context_tokens"]) for row in reports.sessions(snapshot, stored)]
        return sorted(rows, key=lambda row: -(row["last_seen"] or 0))

    def why(self, id: str | None = None) -> Json:
        request_id = without_secret(id) if id else id
        earlier = self._collector.history_writer.ask(
            lambda history: history.misses_with(request_id) if request_id else history.latest_misses(MAX_RECENT)
        )
        words_of = partial(excerpts.words_of, self._loader.served_models)
        return reports.why(self._collector.snapshot(), earlier, request_id, words_of)

    def stats(self, days: int | None = None) -> Json:
        return self._collector.history_writer.ask(lambda history: stats.stats(history, days))

    def _conversations_by_session(self) -> dict[str, list[ConversationRow]]:
        """Group the history's conversations by session, the latest first."""
        known = defaultdict[str, list[ConversationRow]](list)
        for conversation in self._collector.history_writer.ask(HistoryDB.conversations):
            known[conversation.owner.session].append(conversation)
        return known

    def _openings(self, known: dict[str, list[ConversationRow]]) -> dict[str, str]:
        """Return each session's opening, if the cache still holds it."""
        spans = [each.first_words_at for conversations in known.values() for each in conversations]
        words = excerpts.openings(self._loader.served_models, [span for span in spans if span])
        chosen: dict[str, str] = {}
        for session, conversations in known.items():
            for conversation in _main_first(conversations):
                if conversation.first_words_at in words:
                    chosen.setdefault(session, words[conversation.first_words_at])
        return chosen

    def _stored(self) -> dict[str, StoredSession]:
        """Merge the stores' rows by session. One that used several models is as warm as its latest tree keeps it."""
        rows = [row for store in self._loader.stores.open for row in store.sessions().values()]
        merged: dict[str, StoredSession] = {}
        for row in sorted(rows, key=lambda row: row.saved_at):
            row.bytes += merged[row.session].bytes if row.session in merged else 0
            merged[row.session] = row
        return merged


def _main_first(latest_first: list[ConversationRow]) -> list[ConversationRow]:
    """Put a session's main conversation first: the longest of its last hour. Titles and sub-agents share its name."""
    recent = [each for each in latest_first if latest_first[0].seen - each.seen < _RECENT_SECONDS]
    return sorted(recent, key=lambda each: -each.tokens) + latest_first[len(recent) :]


def _longest_context(last_context: int, request: Progress | None, latest_first: list[ConversationRow]) -> int:
    """Measure a session by its main conversation. `last_context` is of its last request or checkpoint, or 0."""
    if last_context and not request and len(latest_first) <= 1:
        return last_context
    main_context = _main_first(latest_first)[0].tokens if latest_first else 0
    return max(last_context, main_context, request.prompt_tokens if request else 0)


def _last_seen(request: Progress | None, latest_first: list[ConversationRow], stored: StoredSession | None) -> Json:
    if request:
        return {"client": request.client, "model": request.model, "last_seen": time.time()}
    if latest_first:
        owner, seen, _, _ = latest_first[0]
        return {"client": owner.client, "model": owner.model, "last_seen": seen}
    return {"client": None, "model": None, "last_seen": (stored and stored.saved_at) or None}

"""The admin commands that change the cache, requests and sessions. They block, so each runs on its own thread."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from anyio import from_thread

from qmlxd.api.openai.responses.store import ResponseStore
from qmlxd.core import session_names
from qmlxd.core.errors import UserError
from qmlxd.core.request import Json
from qmlxd.daemon.models.loader import ModelLoader
from qmlxd.daemon.sidecar.sidecar import Sidecar
from qmlxd.store.admin import listing, prune
from qmlxd.store.admin.maintenance import Maintenance
from qmlxd.store.store import Store
from qmlxd.telemetry import reports
from qmlxd.telemetry.collector import StatsCollector
from qmlxd.util.ids import without_secret

_LAST_SAVE_SECONDS = 60  # for the chunk that a stopped job is in, and its checkpoint


class AdminCommands:
    """Handles `cancel`, `sessions pin`, `unpin` and `priority`, and `cache`."""

    def __init__(
        self, loader: ModelLoader, collector: StatsCollector, responses: ResponseStore, sidecar: Sidecar | None = None
    ) -> None:
        self._loader = loader
        self._sidecar = sidecar
        self._stores = loader.stores
        self._folder = loader.stores.folder
        self._collector = collector
        self._responses = responses
        self._maintenance_lock = threading.Lock()  # one change to the cache folder at a time
        self._settings_lock = threading.Lock()

    def cancel(self, id: str) -> Json:
        """Cancel one request, or all of a session's."""
        open_requests = [request for model in self._loader.served_models for request in model.jobs.open_requests()]
        open_requests += self._sidecar.open_requests() if self._sidecar else []
        open_requests.sort(key=lambda request: request.arrived)
        names = session_names.stored_spellings(id)
        chosen = [request for request in open_requests if request.session in names]
        if not chosen and self._session_names().intersection(names):
            raise UserError(f"session {id!r} has no open request")
        ids = [request.id for request in chosen or [reports.pick(open_requests, without_secret(id))]]
        cancelled = []
        for request_id in reversed(ids):  # the newest first, or one that waits would start when the running one ends
            is_of_worker = any(served_model.cancel(request_id) for served_model in self._loader.served_models)
            if is_of_worker or (self._sidecar and from_thread.run_sync(self._sidecar.cancel, request_id)):
                cancelled.append(request_id)
        return {"id": ids[0], "cancelled": bool(cancelled), "ids": cancelled[::-1]}

    def update_session(self, session: str, **change: Any) -> Json:
        """Pin or unpin a session, or set its priority. The start of its name is enough."""
        names = self._find_session(session)
        with self._settings_lock:
            for name in names:
                self._stores.session_settings.change(name, **change)
            self._stores.apply_pins()
        name = names[0]
        for served_model in self._loader.served_models:
            served_model.jobs.update_priority(name)
        setting = self._stores.session_settings.of(name)
        return {"session": name, "pinned": setting.pinned, "priority": setting.priority}

    def cache(self, action: str, arguments: list[Any]) -> Json:
        """Run an action of `qmlxctl cache` on the open stores."""
        if action in ("preview", "prune"):
            with self._settings_lock:
                if self._stores.session_settings.reload_if_unread():
                    self._stores.apply_pins()
        match action:
            case "ls":
                return listing.ls(self._folder.root, self._stores.open)
            case "preview":
                return prune.PrunePlan(self._folder.root, self._served_stores(), *arguments).report(dry_run=True)
            case "forget":
                return self._clear_session(arguments[0])
            case "clear":
                return self._clear_all()
        with self._maintenance_lock:
            stores = self._stores.open if action == "remove_model" else self._served_stores()  # it picks by name
            return Maintenance(self._folder, stores).run(action, arguments)

    def _clear_all(self) -> Json:
        """Remove all that can go, and fail if an open request has kept its conversation."""
        self._wait_for_last_saves()
        remaining = self._open_sessions()
        with self._erasing([None]) as maintenance:
            report = maintenance.clear()
        remaining |= self._sessions_since_erasing()
        if remaining:
            names = ", ".join(sorted(repr(name) if name else "one with no name" for name in remaining))
            raise UserError(
                f"the conversations of these sessions remain, because they had open requests: {names}. "
                "All else is cleared. Run this again once they have ended"
            )
        return report

    def _clear_session(self, session: str) -> Json:
        """Erase one session from memory, the cache and the history. Fail if it has an open request."""
        names = session_names.stored_spellings(session)
        self._wait_for_last_saves()
        if _may_be_among(names, self._open_sessions()):
            raise UserError(f"session {session!r} has an open request, so all of it remains; cancel that first")
        with self._erasing(names) as maintenance:
            report = maintenance.forget(session, self._forget_history_and_settings)
        if _may_be_among(names, self._sessions_since_erasing()):
            raise UserError(f"session {session!r} has sent a request meanwhile, whose conversation remains")
        return report

    @contextmanager
    def _erasing(self, names: Sequence[str | None]) -> Iterator[Maintenance]:
        """Erase these sessions from memory, while the block erases them from disk. None stands for every session."""
        # First, because the store may fail, or hold nothing of them.
        for name in names:
            self._responses.forget(name)
            self._collector.forget(name)
        if self._sidecar:
            from_thread.run_sync(self._sidecar.supervisor.forget_prompts)
        self._loader.images.forget()  # all of them: a digest does not say whose it is
        try:
            with self._maintenance_lock:
                yield Maintenance(self._folder, self._served_stores(), self._loader.documents.forget)
        finally:  # last, or a request in between could bring it back from the store
            loaded = self._loader.loaded
            if loaded and (worker := loaded.worker):
                for name in names:
                    worker.drop_resident_cache(name)

    def _wait_for_last_saves(self) -> None:
        """Wait for ended requests' checkpoints. A client has its reply before the save, and may clear at once."""
        for served_model in self._loader.served_models:
            served_model.jobs.wait_for_ending(_LAST_SAVE_SECONDS)

    def _open_sessions(self) -> set[str | None]:
        return {name for served_model in self._loader.served_models for name in served_model.open_sessions()}

    def _sessions_since_erasing(self) -> set[str | None]:
        """Return the sessions with a request that is open or recent. Erasing emptied their recent ones."""
        still_open = self._open_sessions()
        return still_open | {request.session for request in self._collector.snapshot().recent}

    def _forget_history_and_settings(self, session: str) -> bool:
        """Delete a session's history, pin and priority, and return whether it had any."""
        with self._settings_lock:
            had_a_setting = self._stores.session_settings.forget(session)
            if had_a_setting:
                self._stores.apply_pins()
        return self._collector.history_writer.ask(lambda history: history.forget(session)) or had_a_setting

    def _find_session(self, typed: str) -> list[str]:
        """Return the stored spellings of one session's name, given the name or its start."""
        known = self._session_names()
        spellings = session_names.stored_spellings(typed)
        if whole := [name for name in spellings if name in known]:
            return whole
        begun = [name for name in known if typed and name.startswith(tuple(spellings))]
        if len(begun) != 1:
            problem = "several sessions' names begin with" if begun else "no session is named"
            raise UserError(f"{problem} {typed!r}; `qmlxctl sessions` lists them")
        return begun

    def _session_names(self) -> set[str]:
        snapshot = self._collector.snapshot()
        stored = {name for store in self._stores.open for name in store.sessions()}
        return {
            *stored,
            *snapshot.sessions,
            *(each.session for each in snapshot.open),
            *self._stores.session_settings.by_session,
        }

    def _served_stores(self) -> tuple[Store, ...]:
        """Return the open stores, or raise while a tree is being opened: it would be taken for an unused one."""
        if self._stores.is_expecting_a_tree or not self._stores.open:
            raise UserError("the model is still loading; try again when `qmlxctl status` says ready")
        return self._stores.open


def _may_be_among(names: list[str], sessions: set[str | None]) -> bool:
    """Return whether a session may be one of `sessions`. An unnamed request may belong to any `lineage-` session."""
    return not sessions.isdisjoint(names) or (None in sessions and names[0].startswith("lineage-"))

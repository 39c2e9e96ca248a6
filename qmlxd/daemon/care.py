"""What the owner does to the cache and to sessions. These block, so each runs on a thread of the admin socket."""

import threading
from typing import Any

from qmlxd.api.responses_memory import Memory
from qmlxd.core.errors import UserError
from qmlxd.core.ids import without_secret
from qmlxd.core.request import Json
from qmlxd.daemon.lifecycle import Lifecycle
from qmlxd.store import listing, prune
from qmlxd.store.maintenance import Maintenance
from qmlxd.store.store import Store
from qmlxd.telemetry import reports
from qmlxd.telemetry.ledger import Ledger


class Care:
    def __init__(self, lifecycle: Lifecycle, ledger: Ledger, responses: Memory) -> None:
        self._lifecycle = lifecycle
        self._stores = lifecycle.stores
        self._folder = lifecycle.stores.folder
        self._ledger = ledger
        self._responses = responses
        self._maintaining = threading.Lock()  # one change to the cache folder at a time
        self._wishing = threading.Lock()

    def cancel(self, id: str) -> Json:
        """A request, or all of a session's."""
        open_requests = self._ledger.snapshot().open
        chosen = [request for request in open_requests if request.session == id]
        if not chosen and id in self._session_names():
            raise UserError(f"session {id!r} has no open request")
        ids = [request.id for request in chosen or [reports.pick(open_requests, without_secret(id))]]
        # The newest first, or one that waits would start when the running one ends.
        cancelled = [
            each for each in reversed(ids) if any(service.cancel(each) for service in self._lifecycle.services)
        ]
        return {"id": ids[0], "cancelled": bool(cancelled), "ids": cancelled[::-1]}

    def wish(self, session: str, **change: Any) -> Json:
        """Pin a session, or give it a priority. The start of its name is enough."""
        names = self._session_names()
        found = [session] if session in names else [name for name in names if session and name.startswith(session)]
        if len(found) != 1:
            problem = "several sessions' names begin with" if found else "no session is named"
            raise UserError(f"{problem} {session!r}; `qmlxctl sessions` lists them")
        (name,) = found
        with self._wishing:
            self._stores.wishes.change(name, **change)
            self._stores.follow_pins()
        for service in self._lifecycle.services:
            service.jobs.prioritise(name)
        wish = self._stores.wishes.of(name)
        return {"session": name, "pinned": wish.pinned, "priority": wish.priority}

    def cache(self, action: str, arguments: list[Any]) -> Json:
        match action:
            case "ls":
                return listing.ls(self._folder.root, self._stores.open)
            case "preview":
                return prune.Plan(self._folder.root, self._served(), *arguments).report(dry_run=True)
            case "forget":
                return self._erase(arguments[0])
            case "clear":
                self._lifecycle.images.forget()
                return self._erase(None)
        with self._maintaining:
            return Maintenance(self._folder, self._served()).run(action, arguments)

    def _erase(self, session: str | None) -> Json:
        """A session's text is in memory too. None stands for every session."""
        if any(request.session == session for request in self._ledger.snapshot().open):
            raise UserError(f"session {session!r} has an open request; cancel it first")
        # First, because the store may fail, or hold nothing of this session.
        self._responses.forget(session)
        self._ledger.forget(session)
        try:
            with self._maintaining:
                maintenance = Maintenance(self._folder, self._served())
                return maintenance.clear() if session is None else maintenance.forget(session, self._forget_rows)
        finally:  # last, or a request in between could bring it back from the store
            loaded = self._lifecycle.loaded
            if loaded and (worker := loaded.worker):
                worker.drop_live_cache(session)

    def _forget_rows(self, session: str) -> bool:
        with self._wishing:
            had_a_wish = self._stores.wishes.forget(session)
            self._stores.follow_pins()
        return self._ledger.chronicle.ask(lambda history: history.forget(session)) or had_a_wish

    def _session_names(self) -> set[str]:
        snapshot = self._ledger.snapshot()
        stored = {name for store in self._stores.open for name in store.sessions()}
        return {*stored, *snapshot.sessions, *(each.session for each in snapshot.open), *self._stores.wishes.by_session}

    def _served(self) -> tuple[Store, ...]:
        """While a tree is being opened, it would be taken for another model's."""
        if self._lifecycle.is_opening or not self._stores.open:
            raise UserError("the model is still loading; try again when `qmlxctl status` says ready")
        return self._stores.open

"""The routes of the admin socket. Only qmlxctl speaks them; they are no public interface.

Each command runs on a thread of its own, so that a slow one holds up no other.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio
from starlette.applications import Starlette
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from qmlxd.api.exchange import json_response
from qmlxd.api.responses_memory import Memory
from qmlxd.core.errors import UserError
from qmlxd.core.ids import without_secret
from qmlxd.core.request import Json
from qmlxd.core.status import Status
from qmlxd.daemon.lifecycle import Lifecycle
from qmlxd.daemon.service import Service
from qmlxd.store import listing, prune
from qmlxd.store.disk.folder import Folder
from qmlxd.store.maintenance import Maintenance
from qmlxd.telemetry import reports
from qmlxd.telemetry.ledger import Ledger


class Admin:
    def __init__(self, lifecycle: Lifecycle, folder: Folder, ledger: Ledger, responses: Memory) -> None:
        self._lifecycle = lifecycle
        self._folder = folder
        self._ledger = ledger
        self._responses = responses
        self._maintaining = threading.Lock()  # one change to the cache folder at a time

    def app(self, status: Callable[[], Status]) -> Starlette:
        routes = [
            _route("/status", status),
            _route("/sessions", self.sessions),
            _route("/why", self.why),
            _route("/cancel", self.cancel),
            _route("/check", self.check),
            _route("/cache", self.cache),
        ]
        return Starlette(routes=routes)

    def sessions(self) -> Json:
        service = self._lifecycle.service
        stored = service.store.sessions() if service else {}
        return {"sessions": reports.sessions(self._ledger.snapshot(), stored)}

    def why(self, id: str | None = None) -> Json:
        return reports.why(self._ledger.snapshot(), without_secret(id) if id else id)

    def cancel(self, id: str) -> Json:
        request = reports.pick(self._ledger.snapshot().open, without_secret(id))
        return {"id": request.id, "cancelled": self._loaded().cancel(request.id)}

    def check(self) -> Json:
        return self._loaded().check_restore()

    def cache(self, action: str, arguments: list[Any]) -> Json:
        match action:
            case "ls":
                service = self._lifecycle.service
                return listing.ls(self._folder.root, service.store if service else None)
            case "preview":
                return prune.Plan(self._folder.root, self._loaded().store, *arguments).report(dry_run=True)
            case "forget":
                return self._erase(arguments[0], action, arguments)
            case "clear":
                return self._erase(None, action, arguments)
        return self._maintain(action, arguments)

    def _erase(self, session: str | None, action: str, arguments: list[Any]) -> Json:
        """A session's text is in memory too. None stands for every session."""
        # First, because the store may fail, or hold nothing of this session.
        self._responses.forget(session)
        self._ledger.forget(session)
        try:
            return self._maintain(action, arguments)
        finally:  # last, or a request in between could bring it back from the store
            self._loaded().worker.drop_live_cache(session)

    def _maintain(self, action: str, arguments: list[Any]) -> Json:
        with self._maintaining:
            return Maintenance(self._folder, self._loaded().store).run(action, arguments)

    def _loaded(self) -> Service:
        service = self._lifecycle.service
        if not service:
            raise UserError("the model is still loading; try again when `qmlxctl status` says ready")
        return service


def _route(path: str, command: Callable[..., object]) -> Route:
    async def handle(http: HttpRequest) -> Response:
        call = partial(command, **await http.json())
        own_thread = anyio.CapacityLimiter(1)
        try:
            answer = await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=own_thread)
        except (UserError, OSError) as error:
            return json_response({"error": str(error)}, 400)
        return json_response(answer)

    return Route(path, handle, methods=["POST"])

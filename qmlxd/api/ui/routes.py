"""Serves the page at /ui: its files, which hold no data and need no key, and reports that only the owner may read.

The owner is whoever has a token. `qmlxctl ui` gets a link from the admin socket, which works once: the page trades its
fragment for a token, so that what stays in a browser's history is worthless. A token counts only on loopback and from
the page's own origin, whatever `allow_origins` says, and lets the page read, chat and cancel.
"""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import anyio
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from qmlxd.api.handler import json_response
from qmlxd.api.http import auth
from qmlxd.api.ui import chat_routes
from qmlxd.api.ui.tokens import LINK_SECONDS, PageTokens
from qmlxd.core.errors import RequestError, UserError
from qmlxd.core.request import Json

TOKEN_HEADER = "x-qmlxd-token"
_FILES = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cache-control": "no-store",
}
_REPORTS = "/ui/api/"
_ROUTES_OPEN_TO_TOKEN = ("/v1/chat/completions", "/v1/requests/", chat_routes.PREFIX)  # the page chats, and cancels
_ARGUMENTS = {"why": ["id"], "turns": ["session"]}  # by report, those that it takes from the query


class Page:
    """The page's routes. They run on the event loop, and any thread may ask for a link."""

    def __init__(self, reports: Mapping[str, Callable[..., object]], tokens: PageTokens, on_loopback: bool) -> None:
        """`on_loopback`: whether the port can be reached there at all."""
        self._on_loopback = on_loopback
        self._reports = reports
        self._files = {file.name: file.read_bytes() for file in _FILES.iterdir() if file.suffix in _TYPES}
        self._tokens = tokens
        self._threads = anyio.CapacityLimiter(4)

    def routes(self) -> list[Route]:
        return [
            Route("/ui", self._file),
            Route("/ui/", self._file),
            Route(f"{_REPORTS}enter", self._enter, methods=["POST"]),
            Route(f"{_REPORTS}{{report}}", self._report, methods=["POST"]),
            *chat_routes.ChatRoutes().routes(),
            Route("/ui/{file}", self._file),
        ]

    def new_link(self) -> Json:
        """Issue the token for a link. It is None if the port cannot be reached on loopback."""
        return {"token": self._tokens.new_link() if self._on_loopback else None, "seconds": LINK_SECONDS}

    def admits(self, http: HttpRequest) -> bool:
        """Whether a request needs no further check. The reports check their token themselves."""
        path: str = http.scope["path"]
        if path.startswith(_ROUTES_OPEN_TO_TOKEN):
            return self._has_valid_token(http)
        return path == "/ui" or path.startswith("/ui/")

    async def _file(self, http: HttpRequest) -> Response:
        name = http.path_params.get("file", "index.html")
        if name not in self._files:
            raise RequestError("the page has no such file", status=404, code="not_found")
        return Response(self._files[name], headers=_HEADERS, media_type=_TYPES[Path(name).suffix])

    async def _enter(self, http: HttpRequest) -> Response:
        """Trade a link's token for the page's own."""
        token = await self._tokens.redeem(_token_of(http))
        if not token:
            raise _no_token()
        return json_response({"token": token}, headers=_HEADERS)

    async def _report(self, http: HttpRequest) -> Response:
        if not self._has_valid_token(http):
            raise _no_token()
        name = http.path_params["report"]
        if name not in self._reports:
            raise RequestError("the page has no such report", status=404, code="not_found")
        arguments = {key: http.query_params.get(key) for key in _ARGUMENTS.get(name, [])}
        try:
            report = await anyio.to_thread.run_sync(partial(self._reports[name], **arguments), limiter=self._threads)
        except UserError as error:
            raise RequestError(str(error)) from error
        return json_response(report, headers=_HEADERS)

    def _has_valid_token(self, http: HttpRequest) -> bool:
        return self._tokens.use(_token_of(http))


def _token_of(http: HttpRequest) -> str:
    """Read a request's token. It is empty unless the page itself has sent it, on this machine."""
    is_local = http.client is not None and auth.is_loopback(http.client.host)
    return http.headers.get(TOKEN_HEADER, "") if is_local and auth.is_from_our_page(http.headers) else ""


def _no_token() -> RequestError:
    return RequestError("only the daemon's owner may see this; run `qmlxctl ui`", status=403, code="no_token")

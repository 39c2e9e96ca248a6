"""Builds the ASGI app of the HTTP port: its routes, errors and access check. It runs on the event loop."""

import time
from datetime import UTC, datetime
from functools import partial

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from qmlxd.api.adapter import Adapter
from qmlxd.api.anthropic.messages import Messages
from qmlxd.api.backend import Backend, ModelCard
from qmlxd.api.handler import RequestHandler, json_response, until_hang_up
from qmlxd.api.http import auth, refusals
from qmlxd.api.http.drain import with_lingering_close
from qmlxd.api.openai.chat import Chat
from qmlxd.api.openai.completions import Completions
from qmlxd.api.openai.responses.adapter import Responses
from qmlxd.api.openai.responses.routes import StoredResponseRoutes
from qmlxd.api.openai.responses.store import ResponseStore
from qmlxd.api.pooling import Embeddings, PoolingAdapter, Rerank
from qmlxd.api.ui.routes import Page
from qmlxd.core.errors import RequestError, one_line
from qmlxd.core.request import Json
from qmlxd.settings.settings import Settings
from qmlxd.util.ids import without_secret

_ADAPTERS: dict[str, type[Adapter]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
_POOLING_ADAPTERS: dict[str, type[PoolingAdapter]] = {
    "/v1/embeddings": Embeddings,
    "/v1/rerank": Rerank,
    "/v2/rerank": Rerank,  # Cohere's SDK, and so LangChain's reranker
    "/rerank": Rerank,  # vLLM's clients, when they are given no path
}


def _adapter_for(path: str) -> type[Adapter]:
    for route, adapter in _ADAPTERS.items():
        if path.startswith(route):
            return adapter
    return Chat


def _error_response(http: HttpRequest, error: Exception) -> Response:
    """Render any exception in the shape of the route's protocol."""
    headers = {}
    if isinstance(error, HTTPException):
        headers = dict(error.headers or {})
        error = RequestError(f"{error.detail}: {http.method} {http.scope['path']}", status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = RequestError("the client hung up", status=499)
    elif not isinstance(error, RequestError):
        error = RequestError(f"internal error: {one_line(error)}", status=500)
    if error.status == 429:
        headers["Retry-After"] = "1"
    refusals.record(http, error)
    adapter = _adapter_for(http.scope["path"])
    return json_response(adapter.error(error), error.status, headers)


async def _on_error(http: HttpRequest, error: Exception) -> Response:
    return _error_response(http, error)  # Starlette would give a plain function a thread


class _Handlers:
    """The endpoints, apart from those of the page at /ui."""

    def __init__(self, backend: Backend, response_store: ResponseStore, model_name: str) -> None:
        self._backend = backend
        self._response_store = response_store
        self._name = model_name
        self._started = int(time.time())
        self._requests = RequestHandler(backend, self._translate)

    def routes(self) -> list[Route]:
        return [
            *(Route(path, self._requests, methods=["POST"]) for path in _ADAPTERS),
            *(
                Route(path, partial(self._requests.pool, adapter), methods=["POST"])
                for path, adapter in _POOLING_ADAPTERS.items()
            ),
            Route("/v1/messages/count_tokens", self._count_tokens, methods=["POST"]),
            Route("/v1/responses/input_tokens", self._count_tokens, methods=["POST"]),
            *StoredResponseRoutes(self._response_store).routes(),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            *(Route(path, self._health) for path in ("/health", "/health/ready", "/healthz", "/readyz")),
            *(Route(path, self._live) for path in ("/", "/livez")),
            Route("/v1/status", self._status),
            Route("/v1/requests/{id}/cancel", self._cancel, methods=["POST"]),
            Route("/v1/requests/{id}", self._cancel, methods=["DELETE"]),
            Route("/metrics", self._metrics),
        ]

    def _translate(self, path: str, body: Json) -> Adapter:
        adapter = _adapter_for(path)
        name = self._backend.name_for(body.get("model"))
        if path.endswith("/count_tokens"):
            body.pop("compaction", None)  # Anthropic counts the conversation as it was sent
        if adapter is Responses:
            return Responses(body, name, self._response_store)
        return adapter(body, name)

    async def _count_tokens(self, http: HttpRequest) -> Response:
        adapter = await self._requests.read(http)
        async with until_hang_up(http):
            count = await self._backend.count_tokens(adapter.request)
            kind = {"object": "response.input_tokens"} if isinstance(adapter, Responses) else {}
            return json_response({**kind, "input_tokens": count})
        raise ClientDisconnect

    def _card(self, card: ModelCard) -> Json:
        """Describe a model with the fields of both OpenAI's and Anthropic's API."""
        name, context, reads_images, task = card
        openai = {"id": name, "object": "model", "created": self._started, "owned_by": "qmlxd"}
        anthropic = {
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._started, UTC),
            "lifecycle": "active",
            "max_input_tokens": context,
            "max_tokens": context,
            **dict.fromkeys(("capabilities", "line", "deprecated_at", "retires_at")),
        }
        modalities = ["text", "image", "pdf"] if reads_images else ["text", "pdf"]
        if task in ("embed", "rerank"):
            modalities = ["text"]
        others = {"context_length": context, "max_model_len": context, "input_modalities": modalities, "task": task}
        return openai | anthropic | others

    async def _models(self, http: HttpRequest) -> Response:
        cards = await self._backend.cards()
        page = {"has_more": False, "first_id": cards[0].name, "last_id": cards[-1].name}
        return json_response({"object": "list", "data": list(map(self._card, cards)), **page})

    async def _model(self, http: HttpRequest) -> Response:
        name = self._backend.name_for(http.path_params["name"])
        (card,) = [card for card in await self._backend.cards() if card.name == name]
        return json_response(self._card(card))

    async def _health(self, http: HttpRequest) -> Response:
        state = self._backend.state
        ready = state == "ready"
        # As in qMLX, /healthz is a liveness check, and passes while the model loads.
        passes = ready or (state == "loading" and http.scope["path"] == "/healthz")
        if passes:
            status = "healthy"
        elif state == "stopping":
            status = "draining"
        else:
            status = state
        fields = {
            "status": status,
            "ready": ready,
            "model_loaded": ready,  # scripts wait for it before their first request, so it stays true while unloaded
            "residence": self._backend.residence,
            "model": self._name,
            "model_name": self._name,
        }
        return json_response(fields, 200 if passes else 503)

    async def _live(self, http: HttpRequest) -> Response:
        if self._backend.state == "failed":
            return json_response({"status": "failed"}, 503)
        return json_response({"status": "alive"})

    async def _status(self, http: HttpRequest) -> Response:
        return json_response(self._backend.qmlx_status())

    async def _cancel(self, http: HttpRequest) -> Response:
        request_id = http.path_params["id"]
        if not await self._backend.cancel(without_secret(request_id)):
            raise RequestError(f"no open request has the id {request_id!r}", status=404, code="not_found")
        return json_response({"object": "request.cancel", "id": request_id, "cancelled": True})

    async def _metrics(self, http: HttpRequest) -> Response:
        return Response(self._backend.metrics(), media_type="text/plain; version=0.0.4")


def _with_auth(app: ASGIApp, settings: Settings, loopback: bool, page: Page) -> ASGIApp:
    """Wrap an app so that it sees only the requests that pass the access check."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                if not page.admits(HttpRequest(scope)):
                    auth.check(settings, loopback, scope["path"], Headers(scope=scope))
            except RequestError as error:
                refusal = _error_response(HttpRequest(scope), error)
                await refusal(scope, receive, send)
                return
        await app(scope, receive, send)

    return serve


def make_app(
    backend: Backend, response_store: ResponseStore, page: Page, settings: Settings, loopback: bool
) -> ASGIApp:
    """Build the app. `loopback` says whether the port listens only on this machine."""
    handlers = _Handlers(backend, response_store, settings.model_name)
    errors = (RequestError, HTTPException, ClientDisconnect, Exception)
    routed = Starlette(routes=handlers.routes() + page.routes(), exception_handlers=dict.fromkeys(errors, _on_error))
    app = _with_auth(routed, settings, loopback, page)
    if settings.allow_origins:
        app = CORSMiddleware(app, settings.origins, allow_methods=["*"], allow_headers=["*"])
    return with_lingering_close(app)

"""Serves one request to a model over HTTP: submits it, relays its answer, and cancels it when the client hangs up.

It runs on the event loop, but for `_OutputQueue.put`, which the worker's thread calls.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any

import anyio
import msgspec
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from qmlxd.api.adapter import Adapter
from qmlxd.api.backend import Backend
from qmlxd.api.http import body, naming
from qmlxd.api.pooling import PoolingAdapter
from qmlxd.core import session_names
from qmlxd.core.errors import RequestError
from qmlxd.core.events import Done, Event, Failed, merged
from qmlxd.core.request import Json, Request
from qmlxd.core.units import GiB
from qmlxd.util.ids import without_secret

KEEP_ALIVE_SECONDS = 2.0
MAX_OPEN = 1024
MAX_OPEN_IMAGE_BYTES = 2 * GiB  # a request holds its images until it ends
_FLUSH_SECONDS = 0.02  # tokens that come faster share a chunk, which leaves the interpreter to the worker
_UNSTREAMED_FLUSH_SECONDS = 1  # only the end is awaited, and that wakes the loop at once
_MAX_EVENTS_ON_LOOP = 1000  # to render as one answer
_MAX_NUMBERS_ON_LOOP = 4096  # of vectors or scores
_SSE_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def json_response(data: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(data), status, headers, "application/json")


class _OutputQueue:
    """Carries events from the worker's thread to the event loop. It never blocks, and the output limit bounds it.

    It needs no lock. The worker appends and then reads `_wake_at_next`; the loop sets that and then looks for events.
    So one of the two always sees what the other did.
    """

    def __init__(self) -> None:
        self.ended = False
        self._loop = asyncio.get_running_loop()
        self._wake = asyncio.Event()
        self._events: deque[Event] = deque()
        self._wake_at_next = True  # otherwise only the last event wakes the loop

    def put(self, events: list[Event]) -> None:
        self._events.extend(events)
        if self._wake_at_next or isinstance(events[-1], Done | Failed):
            self._wake_at_next = False
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._wake.set)

    async def take(self, seconds: float | None, batch_seconds: float = 0) -> list[Event]:
        """Return the events that have come after `batch_seconds`, or sooner at the reply's end.

        If there are none, wait up to `seconds` for the next.
        """
        if batch_seconds:
            await self._wait(batch_seconds)
        self._wake_at_next = True
        if not self._events:
            await self._wait(seconds)
        self._wake_at_next = False
        events = [self._events.popleft() for _ in range(len(self._events))]
        self.ended = bool(events) and isinstance(events[-1], Done | Failed)
        return events

    async def _wait(self, seconds: float | None) -> None:
        timer = self._loop.call_later(seconds, self._wake.set) if seconds else None
        await self._wake.wait()
        self._wake.clear()
        if timer:
            timer.cancel()


class RequestHandler:
    """The ASGI app behind each of the generating routes, and the pooling routes' endpoint, with shared limits."""

    def __init__(self, backend: Backend, translate: Callable[[str, Json], Adapter]) -> None:
        """`translate` takes a route's path and a body."""
        self._backend = backend
        self._translate = translate
        self._body_reader = body.BodyReader()
        self._num_open = 0
        self._image_bytes = 0

    async def read(self, http: HttpRequest) -> Adapter:
        """Receive and translate a request, with the names of its session and its client."""
        path = http.scope["path"]
        may_block = path.startswith("/v1/responses")  # it may recall stored responses from disk
        adapter, is_large = await self._body_reader.read(http, partial(self._translate, path), may_block)
        adapter.request.large = is_large
        adapter.request.session = naming.session_name(http.headers, adapter.request.session)
        if adapter.request.cache_key:
            adapter.request.cache_key = session_names.normalize(adapter.request.cache_key)
        adapter.request.client = naming.client_name(http.headers)
        return adapter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._counted_as_open():
            await self._serve(HttpRequest(scope, receive), send)

    async def pool(self, translate: Callable[[Json], PoolingAdapter], http: HttpRequest) -> Response:
        """Serve a request to embed or to rerank."""
        with self._counted_as_open():
            adapter, is_large = await self._body_reader.read(http, translate)
            async with until_hang_up(http):
                try:
                    result = await self._backend.pool(adapter.request)
                except RequestError as error:
                    raise adapter.explain_overflow(error) from None

                def render() -> Response:
                    return json_response(adapter.response(result), 200, {"x-request-id": adapter.id})

                is_short = result.values.size <= _MAX_NUMBERS_ON_LOOP and not is_large
                return render() if is_short else await anyio.to_thread.run_sync(render)
            raise ClientDisconnect

    @contextmanager
    def _counted_as_open(self) -> Iterator[None]:
        if self._num_open >= MAX_OPEN:
            raise RequestError(f"more than {MAX_OPEN} requests are open", status=429, code="too_many_requests")
        self._num_open += 1
        try:
            yield
        finally:
            self._num_open -= 1

    async def _serve(self, http: HttpRequest, send: Send) -> None:
        arrived = time.monotonic()
        adapter = await self.read(http)
        with self._holding_images(adapter.request):
            await self._generate(adapter, arrived, http, send)

    @contextmanager
    def _holding_images(self, request: Request) -> Iterator[None]:
        """Count a request's images against the limit on all open requests' images."""
        size = sum(len(image.source) for image in request.images)
        if self._image_bytes + size > MAX_OPEN_IMAGE_BYTES:
            raise RequestError("the open requests hold too many images", status=429, code="too_many_requests")
        self._image_bytes += size
        try:
            yield
        finally:
            self._image_bytes -= size

    async def _generate(self, adapter: Adapter, arrived: float, http: HttpRequest, send: Send) -> None:
        outputs = _OutputQueue()
        request_id = without_secret(adapter.id)
        try:
            async with until_hang_up(http):
                adapter.accepted = await self._backend.submit(adapter.request, request_id, arrived, outputs.put)
                await _relay(adapter, outputs, http, send)
        except RequestError as error:
            raise adapter.explain_overflow(error) from None
        finally:
            if not outputs.ended:  # it was refused, the client hung up, or the server is stopping
                with anyio.CancelScope(shield=True):
                    await self._backend.cancel(request_id)


@asynccontextmanager
async def until_hang_up(http: HttpRequest) -> AsyncIterator[None]:
    """Cancel the block as soon as the client hangs up. The request's body must have been read."""
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_cancel_at_hang_up, http, tasks.cancel_scope)
            yield
            tasks.cancel_scope.cancel()
    except ExceptionGroup as group:  # Starlette picks its error handler by the type
        raise group.exceptions[0] from None


async def _relay(adapter: Adapter, outputs: _OutputQueue, http: HttpRequest, send: Send) -> None:
    if adapter.stream:
        await _stream(adapter, outputs, send)
    else:
        response = await _full_response(adapter, outputs)
        await response(http.scope, http.receive, send)


async def _cancel_at_hang_up(http: HttpRequest, scope: anyio.CancelScope) -> None:
    """Cancel the scope when the client disconnects. Starlette would notice that only while streaming."""
    while True:
        message = await http.receive()
        if message["type"] == "http.disconnect":
            scope.cancel()
            return


async def _stream(adapter: Adapter, outputs: _OutputQueue, send: Send) -> None:
    """Send the reply as server-sent events, with keep-alives while it is silent."""
    headers = [*_SSE_HEADERS, (b"x-request-id", adapter.id.encode())]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    chunks = list(adapter.opening_events())
    batch_seconds = 0.0  # the first token, and the first after a silence, go out at once
    last_sent = time.monotonic()
    while True:
        if chunks:
            await send({"type": "http.response.body", "body": b"".join(chunks), "more_body": True})
            last_sent = time.monotonic()
        if outputs.ended:
            break
        events = await outputs.take(KEEP_ALIVE_SECONDS, batch_seconds)
        if outputs.ended:
            await adapter.accepted.counted()
        chunks = [chunk for event in merged(events) for chunk in adapter.sse_events(event)]
        if outputs.ended:
            await adapter.wait_until_stored()
        batch_seconds = _FLUSH_SECONDS if chunks else 0
        if not chunks and _keep_alive_is_due(last_sent):
            chunks = list(adapter.keep_alive_events())
    await send({"type": "http.response.body", "body": b""})


def _keep_alive_is_due(last_sent: float) -> bool:
    """Whether the stream has been silent for long enough, with some slack because a timer may fire early."""
    return time.monotonic() - last_sent >= 0.9 * KEEP_ALIVE_SECONDS


async def _full_response(adapter: Adapter, outputs: _OutputQueue) -> Response:
    """Wait for the whole reply, and render it as one response."""
    events: list[Event] = []
    while not outputs.ended:
        events += await outputs.take(None, batch_seconds=_UNSTREAMED_FLUSH_SECONDS)
    await adapter.accepted.counted()
    headers = {"x-request-id": adapter.id}
    last = events[-1]
    if isinstance(last, Failed):
        return json_response(adapter.error(last.error), last.error.status, headers)

    def render() -> Response:
        return json_response(adapter.full_response(merged(events)), 200, headers)

    response = render() if len(events) < _MAX_EVENTS_ON_LOOP else await anyio.to_thread.run_sync(render)
    await adapter.wait_until_stored()
    return response

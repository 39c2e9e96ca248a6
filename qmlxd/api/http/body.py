"""Reads a request's body within the limits of size and time."""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import anyio
from starlette.datastructures import Headers
from starlette.requests import Request as HttpRequest

from qmlxd.core.errors import RequestError, one_line
from qmlxd.core.request import Json
from qmlxd.core.units import MiB
from qmlxd.util import jsontext

T = TypeVar("T")
MAX_BYTES = 256 * MiB
MAX_BYTES_BESIDE_IMAGES = 64 * MiB
MAX_MESSAGES = 100_000
MAX_TOOLS = 10_000
MAX_HELD_BYTES = 512 * MiB  # by all large bodies together
MAX_PAUSE_SECONDS = 30.0
MIN_BYTES_PER_SECOND = 16 * 1024
_LARGE_BYTES = MiB
_MEDIA_FIELD = re.compile(rb'"(?:url|image_url|image|data|base64|file_data|blob)"\s{0,8}:\s{0,8}"[^"]{256}')
_SCAN_BYTES = 2**18  # at a time, so that other threads get their turn
_SCAN_OVERLAP = 512
_SMALL_BYTES = 2**16  # parsed sooner than a thread could be woken


class BodyReader:
    """Receives bodies on the event loop, and parses all but the smallest on a thread."""

    def __init__(self) -> None:
        self._held_bytes = 0
        self._large_parsers = anyio.CapacityLimiter(2)

    async def read(self, http: HttpRequest, translate: Callable[[Json], T], may_block: bool = False) -> tuple[T, bool]:
        """Receive, parse and translate a body. Also return whether it was large.

        With `may_block`, `translate` always gets a thread.
        """
        _check_headers(http.headers)
        data = bytearray()
        try:
            await self._receive(http, data)
            if len(data) < _SMALL_BYTES and not may_block:
                return translate(parse(data)), False
            is_large = len(data) > _LARGE_BYTES
            limiter = self._large_parsers if is_large else None
            translated = await anyio.to_thread.run_sync(lambda: translate(parse(data)), limiter=limiter)
            return translated, is_large
        finally:
            self._held_bytes -= len(data)

    async def _receive(self, http: HttpRequest, data: bytearray) -> None:
        """Append the body to `data`, and refuse it if it is too large, stalls or falls behind the minimum pace."""
        started = anyio.current_time()
        with anyio.move_on_after(MAX_PAUSE_SECONDS) as deadline:
            async for chunk in http.stream():
                data += chunk
                self._held_bytes += len(chunk)
                if len(data) > MAX_BYTES:
                    raise too_large(f"is over {MAX_BYTES // MiB} MiB")
                if len(data) > _LARGE_BYTES and self._held_bytes > MAX_HELD_BYTES:
                    raise RequestError("too many large bodies are arriving", status=429, code="too_many_requests")
                on_pace_until = started + len(data) / MIN_BYTES_PER_SECOND
                deadline.deadline = min(anyio.current_time(), on_pace_until) + MAX_PAUSE_SECONDS
        if deadline.cancelled_caught:
            message = f"the request's body stalled, or came too slowly, after {len(data):,} bytes"
            raise RequestError(message, status=408, code="request_timeout")


def _check_headers(headers: Headers) -> None:
    encoding = headers.get("content-encoding", "identity")
    if encoding != "identity":
        raise RequestError(f"the body is encoded as {encoding!r}; send it uncompressed", status=415)
    declared = headers.get("content-length", "")
    if declared.isdigit() and int(declared) > MAX_BYTES:
        raise too_large(f"is over {MAX_BYTES // MiB} MiB")


def too_large(how: str) -> RequestError:
    """Build a 413 error. `how` completes the sentence "the request's body ..."."""
    return RequestError(f"the request's body {how}", status=413, code="request_too_large")


def exceeds_text_limit(data: bytes | bytearray) -> bool:
    """Whether JSON is over the limit even without its images and documents. Text costs far more to parse."""
    media_bytes = 0
    position = 0
    while len(data) - media_bytes > MAX_BYTES_BESIDE_IMAGES >= position - media_bytes:
        found = _MEDIA_FIELD.search(data, position, position + _SCAN_BYTES + _SCAN_OVERLAP)
        if found:
            position = max(data.find(b'"', found.end()), found.end())
            media_bytes += position - found.start()
        else:
            position += _SCAN_BYTES
    return len(data) - media_bytes > MAX_BYTES_BESIDE_IMAGES


def parse(data: bytearray) -> Json:
    """Parse a body as a JSON object, or refuse it."""
    if exceeds_text_limit(data):
        raise too_large(f"is over {MAX_BYTES_BESIDE_IMAGES // MiB} MiB, apart from its images and documents")
    try:
        body = jsontext.loads(data)
    except jsontext.TooManyValuesError as error:
        raise too_large(f"holds {error}") from error
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {one_line(error)}", code="invalid_json") from error
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object", code="invalid_json")
    for field, limit in (("messages", MAX_MESSAGES), ("input", MAX_MESSAGES), ("tools", MAX_TOOLS)):
        if isinstance(body.get(field), list) and len(body[field]) > limit:
            raise too_large(f"holds more than {limit:,} entries in `{field}`")
    return body


def check_call_arguments(arguments: Iterable[Any]) -> None:
    """Apply the limit on JSON values to calls' arguments, which are strings that the body's own count skips."""
    try:
        jsontext.check_values(each for each in arguments if isinstance(each, str))
    except jsontext.TooManyValuesError as error:
        raise too_large(f"holds {error} in the arguments of its calls") from error

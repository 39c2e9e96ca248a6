"""The base class of the protocol adapters, and the encoders that several share.

An adapter serves one request, and one thread at a time: a long body is read on a thread, and events are encoded on the
event loop.
"""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar, TypeVar

import msgspec
from anyio.lowlevel import checkpoint

from qmlxd.api import structured_output, unused
from qmlxd.api.backend import Accepted
from qmlxd.api.fields import CommonBody, Unsupported, convert, refuse_unsupported
from qmlxd.core.errors import RequestError
from qmlxd.core.events import Event, Logprob
from qmlxd.core.request import Json, Request, Sampling

Body = TypeVar("Body", bound=CommonBody)
_NOT_YET_ACCEPTED = Accepted(
    prompt_tokens=0, reasoning_first=False, cached=lambda: 0, sampling=Sampling(), session="", counted=checkpoint
)
_ERRORS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
# JSON allows them raw, but some clients, such as httpx's `iter_lines`, end a line at each.
_LINE_BREAKS = {character.encode(): f"\\u{ord(character):04x}".encode() for character in "\x85\u2028\u2029"}


class Adapter(ABC):
    """Translates one request from its protocol, and the reply's events to a stream or to one response."""

    id_prefix: ClassVar[str]
    schema_field: ClassVar[str] = "response_format"
    request: Request
    stream: bool

    def __init__(self, body: Json, model: str) -> None:
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())
        self.model = model
        self.accepted = _NOT_YET_ACCEPTED
        self.read(body)
        self.request.model = model
        structured_output.apply(body, self.schema_field, self.request)
        self._asks_to_truncate = body.get("truncation") == "auto"

    @abstractmethod
    def read(self, body: Json) -> None:
        """Validate the body, and set `request` and `stream`."""

    def explain_overflow(self, error: RequestError) -> RequestError:
        """Add to an overflow that the request's `truncation` is refused. Clients know the error by how it starts."""
        if not (self._asks_to_truncate and error.code == "context_length_exceeded"):
            return error
        message = f"{error.message}; `truncation` is not supported: qmlxd drops no part of a conversation"
        return RequestError(message, code=error.code, param="truncation")

    async def wait_until_stored(self) -> None:  # noqa: B027
        """Wait for what the encoding of the reply's end has stored, before that end is sent."""

    def opening_events(self) -> Iterable[bytes]:
        """Encode what a stream starts with, before the first token."""
        return ()

    @abstractmethod
    def sse_events(self, event: Event) -> Iterator[bytes]:
        """Encode one of the reply's events as server-sent events."""

    @abstractmethod
    def keep_alive_events(self) -> Iterable[bytes]:
        """Encode what a silent stream sends so that its client keeps waiting."""

    @abstractmethod
    def full_response(self, events: list[Event]) -> Json:
        """Build the response of a request that does not stream. The events are merged, and the last one is Done."""

    @staticmethod
    def error(error: RequestError) -> Json:
        """Build an error's body, by default in OpenAI's shape."""
        kind = "server_error" if error.status >= 500 else _ERRORS.get(error.status, "invalid_request_error")
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def validate_body(body: Json, kind: type[Body], refused: dict[str, Unsupported]) -> Body:
    """Validate a body as a protocol's own type. Refuse the fields that it cannot honour, and log the unknown ones."""
    refuse_unsupported(body, refused)
    wire = convert(body, kind)
    refused_names = [path.partition(".")[0] for path in refused]
    known = {"model", *kind.__struct_fields__, *refused_names, *structured_output.FIELDS, *unused.HARMLESS}
    unused.unknown_fields.record(name for name in body if name not in known)
    return wire


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def sse_event(data: Json, named: bool = False) -> bytes:
    """Encode one server-sent event. With `named`, its type is also given in an `event:` line."""
    name = f"event: {data['type']}\n".encode() if named else b""
    line = msgspec.json.encode(data)
    for raw, escaped in _LINE_BREAKS.items():
        line = line.replace(raw, escaped)
    return name + b"data: " + line + b"\n\n"


def logprob_json(event: Logprob) -> Json:
    """Put a token's logprob, and its alternatives', in OpenAI's shape."""
    alternatives = [_token_json(token, logprob) for token, logprob in event.top]
    return _token_json(event.token, event.logprob) | {"top_logprobs": alternatives}


def _token_json(token: bytes, logprob: float) -> Json:
    return {"token": token.decode(errors="replace"), "logprob": max(logprob, _LOWEST_LOGPROB), "bytes": list(token)}

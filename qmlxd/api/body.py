"""Read a request's body and its session's name."""

import xxhash
from starlette.datastructures import Headers
from starlette.requests import Request as HttpRequest

from qmlxd import jsontext
from qmlxd.errors import RequestError, one_line
from qmlxd.request import Json
from qmlxd.units import MiB

MAX_BYTES = 64 * MiB
# A sub-agent that names its parent shares the parent's session.
_SESSION_HEADERS = (
    "x-parent-session-id",
    "x-session-id",
    "x-claude-code-session-id",
    "session-id",
    "session_id",
    "x-session-affinity",
)


async def receive(http: HttpRequest) -> bytes:
    too_large = RequestError(f"the request's body is over {MAX_BYTES // MiB} MiB", status=413, code="request_too_large")
    if (encoding := http.headers.get("content-encoding", "identity")) != "identity":
        raise RequestError(f"the body is encoded as {encoding!r}; send it uncompressed", status=415)
    if (declared := http.headers.get("content-length", "")).isdigit() and int(declared) > MAX_BYTES:
        raise too_large
    chunks, size = [], 0
    async for chunk in http.stream():
        if (size := size + len(chunk)) > MAX_BYTES:
            raise too_large
        chunks.append(chunk)
    return b"".join(chunks)


def parse(data: bytes) -> Json:
    try:
        body = jsontext.loads(data)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {one_line(error)}", code="invalid_json") from error
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object", code="invalid_json")
    return body


def session_name(headers: Headers, from_body: str | None) -> str | None:
    """The name goes into logs, records and terminals, so an odd one is replaced by its hash."""
    name = next((headers[header] for header in _SESSION_HEADERS if headers.get(header)), from_body)
    if name and not (len(name) <= 128 and name.isprintable()):
        return f"hashed-{xxhash.xxh3_64_hexdigest(name.encode())}"
    return name

"""Stores responses across restarts, for clients that retrieve one or send its id in place of the history.

The event loop may store, which waits for nothing. Recalling and removing may wait for the disk, and need a thread.

The most recently used 1 GiB of responses and 256 MiB of items are kept, at most 65,536 of each. Documents' text takes
another 512 MiB. A response that failed, or is over 128 MiB with its input, is not stored, and one whose predecessor was
deleted cannot be continued. While the disk is full, responses are served from memory. A disk that hangs delays a
reply's end by up to 4 s.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from qmlxd.api.http import body
from qmlxd.core.errors import RequestError, UserError, one_line
from qmlxd.core.request import Json
from qmlxd.core.units import GiB, MiB
from qmlxd.util import jsontext
from qmlxd.util.blobs import BlobStore

_MAX_RESPONSE_DISK_BYTES = GiB
_MAX_ITEM_DISK_BYTES = 256 * MiB
_MAX_RESPONSE_MEMORY_BYTES = 256 * MiB  # a response may take half, which is room for 30 screenshots
_MAX_ITEM_MEMORY_BYTES = 64 * MiB
_WHY_NOT_FOUND = (
    "qmlxd keeps the most recently used responses that ran to their end, unless they had `store: false`, "
    "were deleted or damaged, or the cache was cleared"
)


class ResponseOwner(NamedTuple):
    """Whose response it is and when it was asked for, so that clearing the cache covers it."""

    session: str
    asked_at: float  # by the monotonic clock


class StoredResponse(Struct):
    """A response as its file holds it, in MessagePack. The last three fields are JSON."""

    id: str
    previous: str | None
    given: bytes  # its own input items, as from `encode`
    output: bytes  # likewise
    details: bytes  # the response object without its output


class ResponseStore:
    """Stores responses and their output items by id.

    Items have a budget of their own, so that clients that resend long histories cannot push them out.
    """

    def __init__(self, cache: Path | None = None) -> None:
        """`cache` is the cache folder. With None, nothing outlasts the process."""
        self._responses = BlobStore(cache, "responses", _MAX_RESPONSE_DISK_BYTES, _MAX_RESPONSE_MEMORY_BYTES)
        self._items = BlobStore(cache, "items", _MAX_ITEM_DISK_BYTES, _MAX_ITEM_MEMORY_BYTES)

    def put_item(self, item: Json, response_id: str, owner: ResponseOwner) -> None:
        """Store an output item as soon as it is complete, since its client may hang up and refer to it."""
        self._items.put(item["id"], encode([item]), [owner.session, _as_owner(response_id)], owner.asked_at)

    def put_response(self, response: Json, given: bytes, owner: ResponseOwner) -> None:
        """Store a response object with its own input, `given` as from `encode`."""
        id = response["id"]
        details = msgspec.json.encode(response | {"output": []})
        stored = StoredResponse(id, response["previous_response_id"], given, encode(response["output"]), details)
        self._responses.put(id, msgspec.msgpack.encode(stored), [owner.session, _as_owner(id)], owner.asked_at)

    async def caught_up(self) -> None:
        """Wait briefly for what has been stored to reach its files."""
        await self._responses.caught_up()
        await self._items.caught_up()

    def response(self, id: str) -> Json:
        """Return a response object as its client got it."""
        stored = next(self._chain(id), None)
        if not stored:
            raise _no_response(id)
        details: Json = msgspec.json.decode(stored.details)
        return details | {"output": msgspec.Raw(b"[" + stored.output + b"]")}

    def history(self, id: str) -> list[Json]:
        """Return the input and output of a response and of all before it."""
        chain = list(self._chain(id))[::-1]
        missing = chain[0].previous if chain else id
        if missing:
            raise _unknown(missing, "previous_response_id")
        return _decode([piece for stored in chain for piece in (stored.given, stored.output)])

    def inputs(self, id: str) -> list[tuple[str, list[Json]]]:
        """Return the items that a response was generated from, in groups by the id of the response that brought them.

        They begin after the latest earlier response that is gone.
        """
        chain = list(self._chain(id))[::-1]
        if not chain:
            raise _no_response(id)
        *earlier, own = chain
        groups = [(stored.id, _decode([stored.given, stored.output])) for stored in earlier]
        return [*groups, (own.id, _decode([own.given]))]

    def resolve(self, items: list[Json]) -> list[Json]:
        """Replace each reference among the items by the stored item that it names."""
        references = {index: str(item.get("id")) for index, item in enumerate(items) if _is_reference(item)}
        stored = [self._item(id, f"input[{index}]") for index, id in references.items()]
        recalled = dict(zip(references, _decode(stored), strict=True))
        return [recalled.get(index, item) for index, item in enumerate(items)]

    def delete(self, id: str) -> None:
        """Remove a response and its output items."""
        try:
            deleted = [blobs.delete(_as_owner(id)) for blobs in (self._responses, self._items)]
        except (OSError, UserError) as error:
            reason = getattr(error, "strerror", None) or one_line(error)
            raise RequestError(f"cannot delete the response's files: {reason}", status=500) from error
        if not any(deleted):
            raise _no_response(id)

    def forget(self, session: str | None = None) -> None:
        """Stop serving one session's responses, or all of them. `Maintenance` then deletes their files."""
        self._responses.forget(session)
        self._items.forget(session)

    def _chain(self, id: str | None) -> Iterator[StoredResponse]:
        """Yield a response and those before it, the newest first, as far as they are stored."""
        while id and (data := self._responses.get(id)):
            stored = msgspec.msgpack.decode(data, type=StoredResponse)
            yield stored
            id = stored.previous

    def _item(self, id: str, field: str) -> bytes:
        data = self._items.get(id)
        if data is None:
            raise _unknown(id, field)
        return data


def _as_owner(response_id: str) -> str:
    """Name a response as the owner of blobs. No session's name holds a line break, so DELETE cannot name a session."""
    return f"response\n{response_id}"


def encode(items: list[Json]) -> bytes:
    """Encode items as a JSON array without its brackets, so that several can be joined without being parsed."""
    return msgspec.json.encode(items)[1:-1]


def _joined(pieces: list[bytes]) -> bytes:
    return b",".join(piece for piece in pieces if piece)


def _decode(pieces: list[bytes]) -> list[Json]:
    """Parse stored items, within the limits of a request's body."""
    if sum(map(len, pieces)) > body.MAX_BYTES:
        raise body.too_large(f"refers to over {body.MAX_BYTES // MiB} MiB of earlier items")
    data = _joined(pieces)
    if body.exceeds_text_limit(data):
        raise body.too_large(f"refers to over {body.MAX_BYTES_BESIDE_IMAGES // MiB} MiB of earlier items' text")
    try:
        items: list[Json] = jsontext.loads(b"[" + data + b"]")
    except jsontext.TooManyValuesError as error:
        raise body.too_large(f"refers to {error}") from error
    return items


def _is_reference(item: Json) -> bool:
    if item.get("type") is None:
        return "id" in item and "role" not in item
    return bool(item["type"] == "item_reference")


def _unknown(id: str, field: str) -> RequestError:
    message = f"`{field}` leads to {id!r:.80}, which was not found: {_WHY_NOT_FOUND}. Send the whole history in `input`"
    code = "previous_response_not_found" if field == "previous_response_id" else "item_not_found"
    return RequestError(message, code=code, param=field)


def _no_response(id: str) -> RequestError:
    return RequestError(f"the response {id!r:.80} was not found: {_WHY_NOT_FOUND}", status=404, code="not_found")

"""Swaps a request's documents for their text. One that cannot be read becomes a note that says why.

A history comes back on every turn, so what was read is stored under the file's SHA-256. A far quicker hash of the file
as it was sent leads to that, which spares a warm turn the decoding. Failures stay in memory only, and for a time.
The text of a request with `store: false` stays in memory too, and is read again after a restart.
This runs on the event loop, which alone touches the tables, and hands all that is slow to threads and processes.
"""

import asyncio
import hashlib
import secrets
import time
from collections import Counter
from pathlib import Path
from weakref import WeakValueDictionary

import anyio
import msgspec
import structlog
import xxhash
from anyio.to_thread import run_sync
from cachetools import LRUCache, TTLCache

from qmlxd.core.documents import BadDocumentError, Document, DocumentPage, DocumentPart
from qmlxd.core.errors import too_long
from qmlxd.core.request import Message, Request
from qmlxd.core.units import MiB
from qmlxd.prompt.files import decode, layout
from qmlxd.prompt.files.layout import DocumentModel, DocumentText
from qmlxd.prompt.files.limits import PdfLimits
from qmlxd.prompt.files.pdf_pool import PdfPool, ReaderFailedError
from qmlxd.util.blobs import BlobStore

log = structlog.get_logger()
MAX_DISK_BYTES = 512 * MiB
_MAX_MEMORY_BYTES = 128 * MiB
_MAX_ENTRIES = 4096
_FAILURE_SECONDS = 3600  # or a PDF that uses up its processor time would do so on every turn
_FORMAT = 2  # raise it when a file begins to give another `Document`
_LIMITS = PdfLimits()


class DocumentProcessor:
    """Reads documents for every model, and remembers them."""

    def __init__(self, cache: Path | None, limits: PdfLimits = _LIMITS) -> None:
        """`cache` is the cache folder. With None, nothing is written."""
        self._blobs = BlobStore(cache, "documents", MAX_DISK_BYTES, _MAX_MEMORY_BYTES)
        self._unstored = BlobStore(None, "unstored-documents", 0, _MAX_MEMORY_BYTES)
        self._pdf_pool = PdfPool(limits)
        self._seed = secrets.randbits(64)  # secret, so that nobody can make two files with one key
        self._digests = LRUCache[bytes, tuple[str, int]](_MAX_ENTRIES)  # by key, with the text's tokens
        self._failures: TTLCache[bytes, str] = TTLCache(_MAX_ENTRIES, _FAILURE_SECONDS)  # by key
        self._locks = WeakValueDictionary[bytes, asyncio.Lock]()  # by key, so that a file has one reader
        self._for_known = anyio.CapacityLimiter(8)
        self._for_new = anyio.CapacityLimiter(2)

    async def process(self, request: Request, model: DocumentModel, limit: int) -> list[Message]:
        """Return a request's messages with their documents as text, and their pages' pictures among the images."""
        parts = [part for part in request.images if isinstance(part, DocumentPart)]
        keys = await run_sync(self._keys_of, parts, model, limiter=self._for_known)
        texts: dict[bytes, DocumentText] = {}
        blobs = self._blobs if request.store else self._unstored
        num_tokens = 0
        for key, part in zip(keys, parts, strict=True):
            if key not in texts:
                texts[key] = await self._text_or_note(key, part, model, blobs)
            num_tokens += texts[key].num_tokens
            if num_tokens > 2 * limit:  # any other prompt that is too long is told its exact length
                raise too_long(num_tokens, limit)
        _warn_of(Counter(texts[key].why_omitted for key in keys if texts[key].why_omitted))
        in_order = (texts[key] for key in keys)
        return await run_sync(
            lambda: [layout.with_documents(message, in_order) for message in request.messages], limiter=self._for_known
        )

    def forget(self) -> None:
        """Forget every document, since a digest does not say whose it is. It blocks, and any thread may call it.

        The caller then deletes the blobs' files.
        """
        self._failures = TTLCache(_MAX_ENTRIES, _FAILURE_SECONDS)  # replaced, as the event loop may be using it
        self._unstored.forget(None)
        self._blobs.forget(None)

    async def caught_up(self) -> None:
        """Wait briefly for the writes that are queued."""
        await self._blobs.caught_up()

    def _keys_of(self, parts: list[DocumentPart], model: DocumentModel) -> list[bytes]:
        """Hash files as they were sent, with all else that decides their text and its tokens."""
        keys = []
        for part in parts:
            about = msgspec.json.encode([model.name, model.context, model.vision, part.media_type, part.is_named_pdf])
            seed = xxhash.xxh3_64_intdigest(about, self._seed)
            keys.append(xxhash.xxh3_128_digest(part.source.encode(), seed))
        return keys

    async def _text_or_note(
        self, key: bytes, part: DocumentPart, model: DocumentModel, blobs: BlobStore
    ) -> DocumentText:
        async with self._locks.setdefault(key, asyncio.Lock()):
            if why := self._failures.get(key):
                return layout.as_note(why)
            try:
                document, num_tokens = await self._known(key) or await self._read(key, part, model, blobs)
            except BadDocumentError as error:
                if not isinstance(error, ReaderFailedError):
                    self._failures[key] = str(error)
                return layout.as_note(str(error))
        return layout.lay_out(document, num_tokens, model)

    async def _known(self, key: bytes) -> tuple[Document, int] | None:
        if key not in self._digests:
            return None
        digest, num_tokens = self._digests[key]
        document = await run_sync(self._load, digest, limiter=self._for_known)
        return (document, num_tokens) if document else None

    async def _read(
        self, key: bytes, part: DocumentPart, model: DocumentModel, blobs: BlobStore
    ) -> tuple[Document, int]:
        """Decode a file, read it unless it is stored, and count its text's tokens. What is read goes into `blobs`."""
        asked_at = time.monotonic()
        data = await run_sync(decode.bytes_of, part.source, limiter=self._for_new)
        is_pdf = decode.is_pdf(data, part)
        sha256 = await run_sync(hashlib.sha256, data, limiter=self._for_new)
        read_as = f"PDF, pictures {bool(model.vision)}" if is_pdf else f"text, {part.media_type}"
        digest = f"{_FORMAT} {sha256.hexdigest()} {read_as}"

        document = await run_sync(self._load, digest, limiter=self._for_new)
        if not document:
            if is_pdf:
                document = await self._pdf_pool.read(data, with_pictures=bool(model.vision))
            else:
                text = await run_sync(decode.text_of, data, part.media_type, limiter=self._for_new)
                document = Document([DocumentPage(text)], is_pdf=False)
            blobs.put(digest, msgspec.msgpack.encode(document), asked_at=asked_at)

        num_tokens = await run_sync(model.count_tokens, layout.words_of(document), limiter=self._for_new)
        self._digests[key] = (digest, num_tokens)
        return document, num_tokens

    def _load(self, digest: str) -> Document | None:
        stored = self._unstored.get(digest) or self._blobs.get(digest)
        return msgspec.msgpack.decode(stored, type=Document) if stored else None


def _warn_of(omitted: Counter[str]) -> None:
    """Log one line for all of a request's omitted documents."""
    if omitted:
        reasons = [reason for reason, _ in omitted.most_common(5)]
        log.warning("documents were omitted", documents=omitted.total(), why="; ".join(reasons))

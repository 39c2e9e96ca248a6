"""The file format of a record: safetensors with two checksums. docs/store-format.md gives every field.

Any thread but the worker's may open a record.
"""

import os
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash
from msgspec import Struct

from qmlxd.core.tensors import Bytes, Tensor, TensorSpec
from qmlxd.core.tokens import Tokens
from qmlxd.core.units import MiB
from qmlxd.store.meta import Payload, RecordMeta

FORMAT = "1"

_LENGTH_BYTES = 8  # of the number that opens the file: the header's length
_OPENING = b'{"__metadata__":{"head_xxh3":"'
_NO_SUM = "0" * 16
_SUM_AT = _LENGTH_BYTES + len(_OPENING)
_SUMMED_FROM = _SUM_AT + len(_NO_SUM)
_PIECE_BYTES = 8 * MiB
_BATCH_BYTES = MiB  # hashed while it is still in the CPU's cache
_MAX_BATCH_BUFFERS = 512  # IOV_MAX is 1,024


class CorruptError(Exception):
    """The file is not what was written."""


class _TensorEntry(Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]

    @property
    def size(self) -> int:
        start, end = self.data_offsets
        return end - start


class _Metadata(Struct):
    head_xxh3: str
    body_xxh3: str
    format: str
    record: str


class _SafetensorsHeader(Struct):
    metadata: _Metadata = msgspec.field(name="__metadata__")


def file_size(payload: Payload) -> int:
    body = sum(tensor.data.nbytes for tensor in payload.tensors)
    return len(_encode_header(payload, _NO_SUM)) + body


def encode(payload: Payload) -> Iterator[bytes | memoryview]:
    """Yield a record's bytes, in pieces that one write can move."""
    bodies = [tensor.data.ravel().data for tensor in payload.tensors]
    digest = xxhash.xxh3_64()
    for body in bodies:
        digest.update(body)
    yield _encode_header(payload, digest.hexdigest())
    for body in bodies:
        for at in range(0, len(body), _PIECE_BYTES):
            yield body[at : at + _PIECE_BYTES]


def _encode_header(payload: Payload, body_checksum: str) -> bytes:
    """Return all that precedes the body: the length, the safetensors JSON and the tokens, with their checksum."""
    record = msgspec.json.encode(payload.meta).decode()
    at = payload.tokens.nbytes
    table: dict[str, object] = {
        "__metadata__": _Metadata(_NO_SUM, body_checksum, FORMAT, record),
        "tokens": _TensorEntry("U32", payload.tokens.shape, (0, at)),
    }
    for tensor in payload.tensors:
        end = at + tensor.data.nbytes
        table[tensor.name] = _TensorEntry(tensor.dtype, tensor.shape, (at, end))
        at = end
    header = msgspec.json.encode(table)
    header += b" " * (-len(header) % 8)
    encoded = struct.pack("<Q", len(header)) + header + payload.tokens.tobytes()
    summed = encoded[_SUMMED_FROM:]
    return encoded[:_SUM_AT] + xxhash.xxh3_64_hexdigest(summed).encode() + summed


class RecordHeader(NamedTuple):
    """All that precedes a record's body."""

    meta: RecordMeta
    tokens: Tokens
    body_checksum: str
    body_offset: int
    json: bytes

    def entries(self) -> dict[str, _TensorEntry]:
        """Return the body's tensors, in their order in the file."""
        table = msgspec.json.decode(self.json, type=dict[str, msgspec.Raw])
        del table["__metadata__"]
        del table["tokens"]
        return {name: msgspec.json.decode(raw, type=_TensorEntry) for name, raw in table.items()}

    def specs(self) -> list[TensorSpec]:
        return [TensorSpec(name, entry.dtype, entry.shape) for name, entry in self.entries().items()]


class RecordFile:
    """An open record whose header has been checked. Opening raises CorruptError or OSError."""

    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_RDONLY)
        try:
            self.size = os.fstat(self._fd).st_size
            self.header = self._read_record_header()
        except BaseException:
            os.close(self._fd)
            raise

    def __enter__(self) -> "RecordFile":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    def _read_record_header(self) -> RecordHeader:
        header = self._read_json()
        try:
            metadata = msgspec.json.decode(header, type=_SafetensorsHeader).metadata
            meta = msgspec.json.decode(metadata.record, type=RecordMeta)
        except ValueError as error:
            raise CorruptError("bad header") from error
        data_at = _LENGTH_BYTES + len(header)
        token_bytes = 4 * max(meta.end - meta.start, 0)
        tokens = os.pread(self._fd, min(token_bytes, self.size), data_at)

        summed = header[_SUMMED_FROM - _LENGTH_BYTES :] + tokens
        if xxhash.xxh3_64_hexdigest(summed) != metadata.head_xxh3:
            raise CorruptError("the header's checksum differs")
        if metadata.format != FORMAT:
            raise CorruptError(f"format {metadata.format}")
        if data_at + _data_size(header) != self.size:
            raise CorruptError("wrong length")
        return RecordHeader(meta, np.frombuffer(tokens, np.uint32), metadata.body_xxh3, data_at + len(tokens), header)

    def _read_json(self) -> bytes:
        first = os.pread(self._fd, _SUMMED_FROM, 0)
        length = int.from_bytes(first[:_LENGTH_BYTES], "little")
        if first[_LENGTH_BYTES:_SUM_AT] != _OPENING or length > self.size:
            raise CorruptError("bad header")
        return os.pread(self._fd, length, _LENGTH_BYTES)

    def read_into(self, buffers: Sequence[memoryview], on_progress: Callable[[], None] = lambda: None) -> None:
        """Fill the buffers, in order, with the whole body, and check its checksum."""
        at = self.header.body_offset
        if sum(map(len, buffers)) != self.size - at:
            raise CorruptError("the tensors do not fit the model")
        digest = xxhash.xxh3_64()
        for batch, size in _batches(buffers):
            if os.preadv(self._fd, batch, at) != size:
                raise CorruptError("short read")
            at += size
            for buffer in batch:
                digest.update(buffer)
            on_progress()
        if digest.hexdigest() != self.header.body_checksum:
            raise CorruptError("the body's checksum differs")

    def payload(self) -> Payload:
        """Read the whole record into new memory."""
        tensors = []
        for name, entry in self.header.entries().items():
            data: Bytes = np.empty(entry.size, np.uint8)
            if self.header.meta.kind == "segment":
                heads, tokens = entry.shape[:2]
                data = data.reshape(heads, tokens, entry.size // (heads * tokens))
            tensors.append(Tensor(name, entry.dtype, entry.shape, data))
        self.read_into([tensor.data.reshape(-1).data for tensor in tensors])
        return Payload(self.header.meta, self.header.tokens, tensors)


def _data_size(header: bytes) -> int:
    """Return the size of all tensors. They are listed in file order, so it is the last number in the JSON."""
    _, _, last_number = header.rpartition(b",")
    return int(last_number.rstrip(b"]} "))


def _batches(buffers: Sequence[memoryview]) -> Iterator[tuple[list[memoryview], int]]:
    """Group the buffers for `preadv`, and yield each group with its size."""
    batch: list[memoryview] = []
    size = 0
    for buffer in buffers:
        for at in range(0, len(buffer), _BATCH_BYTES):
            part = buffer[at : at + _BATCH_BYTES]
            batch.append(part)
            size += len(part)
            if size >= _BATCH_BYTES or len(batch) == _MAX_BATCH_BUFFERS:
                yield batch, size
                batch = []
                size = 0
    if batch:
        yield batch, size

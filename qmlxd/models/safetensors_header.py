"""Reads where a safetensors file holds its tensors. The library gives no offsets, and refuses a file that is cut."""

import json
from pathlib import Path
from typing import NamedTuple

from qmlxd.core.request import Json

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # as in the safetensors library


class SafetensorsHeader(NamedTuple):
    data_start: int  # from which the tensors' `data_offsets` count
    tensors: Json  # by name; empty if the header is damaged


def read_header(path: Path) -> SafetensorsHeader:
    """Read a file's header. Raises OSError."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        try:
            tensors = dict(json.loads(file.read(min(length, _MAX_HEADER_BYTES))))
        except (ValueError, TypeError, RecursionError):
            tensors = {}
    tensors.pop("__metadata__", None)
    return SafetensorsHeader(_LENGTH_BYTES + length, tensors)


def declared_size(path: Path) -> int:
    """Return the least size that a safetensors file's header allows."""
    with path.open("rb") as file:
        if file.read(9)[8:] != b"{":  # so its first bytes are no length
            return 9
    header = read_header(path)
    try:
        data_bytes: int = max(entry["data_offsets"][1] for entry in header.tensors.values())
    except (ValueError, LookupError, TypeError):
        data_bytes = 0
    return header.data_start + data_bytes

"""Caches each image's digest and grid by a hash of its data URL, so that none is decoded twice.

A history comes back on every turn, and decoding 30 screenshots takes seconds. So the cache is kept in a file too,
whose loss costs one more decoding. The pixels of the latest images wait in memory for the vision encoder.
"""

import secrets
import threading
import zlib
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash
from cachetools import LRUCache

from qmlxd.core.images import ImageConfig, ImageGrid
from qmlxd.core.units import MiB

_MAX_ENTRIES = 4096
_PIXEL_BYTES = 64 * MiB  # of pixels that wait for the vision encoder
_DECODER = f"2, Pillow {version('pillow')}"  # raise the number when `decode.decode` begins to give other pixels


class ImageOutcome(NamedTuple):
    """What decoding an image gave."""

    outcome: ImageGrid | str  # its grid, or why it has none
    pixels: int = 0  # that it takes to decode the image


class _Saved(NamedTuple):
    seed: int
    entries: list[tuple[bytes, ImageGrid, int]]


class ImageHashCache:
    """Maps images to their grids. Any thread may call it: `_lock` guards its tables, and `_writing` its file."""

    def __init__(self, file: Path | None = None) -> None:
        self._file = file
        self._seed: int | None = None  # secret, so that nobody can make two images with one hash
        self._outcomes = LRUCache[bytes, ImageOutcome](_MAX_ENTRIES)
        self._is_saved = True
        self._pixels = LRUCache[str, bytes](_PIXEL_BYTES, len)  # by digest
        self._lock = threading.Lock()
        self._writing = threading.Lock()

    def keys_of(self, sources: list[str], config: ImageConfig) -> list[bytes]:
        """Hash images as they were sent. The first call reads the file."""
        with self._lock:
            seed = self._seed = self._read() if self._seed is None else self._seed
        seed = xxhash.xxh3_64_intdigest(f"{_DECODER} {msgspec.structs.astuple(config)}".encode(), seed)
        return [xxhash.xxh3_128_digest(source.encode(), seed) for source in sources]

    def lookup(self, keys: list[bytes]) -> dict[bytes, ImageOutcome]:
        """Look these keys up. Unknown ones are left out."""
        with self._lock:
            return {key: self._outcomes[key] for key in keys if key in self._outcomes}

    def add(self, outcomes: dict[bytes, ImageOutcome]) -> None:
        """Remember these in memory. `save` writes them."""
        with self._lock:
            if not outcomes.keys() <= self._outcomes.keys():
                self._is_saved = False
            self._outcomes.update(outcomes)

    def save(self) -> None:
        """Write the file, if anything has been added."""
        if self._is_saved:
            return
        with self._writing:
            with self._lock:
                self._is_saved = True
                entries = [
                    (key, *known) for key, known in self._outcomes.items() if isinstance(known.outcome, ImageGrid)
                ]
            if self._file:
                with suppress(OSError):
                    self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                    self._file.touch(mode=0o600)
                    # zlib's checksum tells a torn or damaged file.
                    self._file.write_bytes(zlib.compress(msgspec.msgpack.encode((self._seed, entries)), level=0))

    def keep_pixels(self, grid: ImageGrid, pixels: bytes) -> None:
        if len(pixels) <= _PIXEL_BYTES:
            with self._lock:
                self._pixels[grid.digest] = pixels

    def take_pixels(self, grid: ImageGrid) -> bytes | None:
        """Remove and return an image's pixels, which the encoder needs only once."""
        with self._lock:
            return self._pixels.pop(grid.digest, None)

    def forget(self) -> None:
        """Drop every digest and all pixels, and delete the file."""
        with self._writing, self._lock:
            self._outcomes.clear()
            self._pixels.clear()
            if self._file:
                self._file.unlink(missing_ok=True)

    def _read(self) -> int:
        """Load the file, and return its hash seed or a new one."""
        if self._file:
            with suppress(OSError, ValueError, zlib.error):
                saved = msgspec.msgpack.decode(zlib.decompress(self._file.read_bytes()), type=_Saved)
                self._outcomes.update({key: ImageOutcome(grid, pixels) for key, grid, pixels in saved.entries})
                return saved.seed
        return secrets.randbits(64)

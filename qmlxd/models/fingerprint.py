"""Hashes a model's files, and remembers the hashes between starts. Any thread may call it, and it blocks."""

import json
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import structlog
import xxhash

from qmlxd.core.units import GiB, MiB
from qmlxd.models.config import read_json
from qmlxd.models.locate import WEIGHT_FILES, is_side_file
from qmlxd.util.shared_names import replace_if_ours

log = structlog.get_logger()
_IDENTITY = ["config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", WEIGHT_FILES]
_cache_lock = threading.Lock()  # held while a cache file is rewritten, and never while weights are read
_hashes: dict["_Stamp", str] = {}  # of the files that this process has fingerprinted


def fingerprints(folder: Path, cache_file: Path) -> list[str]:
    """Hash the weights, config and tokenizer. Each file is read whole once, and recognised later by its stamp.

    The first hash leaves out an MTP module's side file, which changes no checkpoint. The second names the trees that
    the first release stored: it counted such a file if it was named like a shard.
    """
    files = sorted(path for pattern in _IDENTITY for path in folder.glob(pattern))
    lines = {path: f"{path.name} {_cached_hash_of(path, cache_file)}\n" for path in files}
    without_mtp = [line for path, line in lines.items() if not is_side_file(path.relative_to(folder))]
    return [xxhash.xxh3_128_hexdigest("".join(each).encode()) for each in (without_mtp, lines.values())]


class FileWatch:
    """Tells whether files still hold the bytes that they held when it was made. It is not thread-safe."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._stamps = {file: _Stamp.of(file) for file in files}
        self._hashes = {file: _hashes.get(stamp) for file, stamp in self._stamps.items()}

    def has_changed(self, file: Path) -> bool:
        """Hash the file again if its stamp leaves a doubt. One that was not there at first has changed."""
        if file not in self._stamps:
            return True
        stamp = _Stamp.of(file)
        if not self._stamps[file].is_same_file(stamp) and self._hashes[file] != _hash_of(file):
            return True
        self._stamps[file] = stamp
        return False


class _Stamp(NamedTuple):
    """What the file system says of a version of a file."""

    version: str  # size, mtime and inode
    access: str  # mode and owner
    ctime: str  # which a writer cannot put back

    @classmethod
    def of(cls, path: Path) -> "_Stamp":
        info = path.stat()
        version = f"{info.st_size},{info.st_mtime_ns},{info.st_ino}"
        return cls(version, f"{info.st_mode},{info.st_uid},{info.st_gid}", str(info.st_ctime_ns))

    def is_same_file(self, later: "_Stamp") -> bool:
        """Return whether the bytes must be the same. A new ctime needs a chmod or a chown to explain it."""
        return self.version == later.version and (self.ctime == later.ctime or self.access != later.access)


def _cached_hash_of(path: Path, cache_file: Path) -> str:
    """Return a file's hash from the cache file, or compute it and store it there."""
    name = str(path.resolve())
    stamp = _Stamp.of(path)
    entry = str(read_json(cache_file).get(name))
    digest = _hash_if_unchanged(entry, stamp) or _hashes.get(stamp) or _hash_of(path)
    if entry != _cache_entry(stamp, digest):  # after a chmod too, which must not explain the next change as well
        _write_entry(cache_file, name, _cache_entry(stamp, digest))
    _hashes[stamp] = digest
    return digest


def _hash_if_unchanged(entry: str, stamp: _Stamp) -> str | None:
    """Return the hash in a cache entry, unless the entry is damaged or the file has changed."""
    match entry.split():
        case [version, access, ctime, _, digest]:
            earlier = _Stamp(version, access, ctime)
            if entry == _cache_entry(earlier, digest) and earlier.is_same_file(stamp):
                return digest
    return None


def _cache_entry(stamp: _Stamp, digest: str) -> str:
    """Join a stamp and a hash with a checksum. A damaged hash would pass for other weights, and lose their tree."""
    checksum = xxhash.xxh3_64_hexdigest(" ".join([*stamp, digest]).encode(errors="replace"))
    return " ".join([*stamp, checksum, digest])


def _write_entry(cache_file: Path, name: str, entry: str) -> None:
    with _cache_lock, suppress(OSError):  # without it the next start only takes longer
        entries = {known: text for known, text in read_json(cache_file).items() if os.path.exists(known)}  # noqa: PTH110
        replace_if_ours(cache_file, json.dumps(entries | {name: entry}).encode())


def _hash_of(path: Path) -> str:
    if path.stat().st_size > GiB:
        log.info("hashing the weights, once", file=path.name)
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(4 * MiB):
            digest.update(block)
    return digest.hexdigest()

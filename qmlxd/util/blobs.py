"""Keeps users' text beside the checkpoints, in memory and in files that outlast a restart.

Each blob is one private file, so deleting it leaves none of its text behind, and damage costs only that blob. The file
holds a checksum and then the data. Its name is a hash of the key, followed by a hash of each owner, so that a session's
files can be found without a daemon. Its modification time is its last use.
"""

import asyncio
import hashlib
import math
import os
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import structlog
import xxhash
from cachetools import Cache, FIFOCache, LRUCache

from qmlxd.core.errors import UserError, one_line
from qmlxd.util.threads import SingleThreadExecutor

log = structlog.get_logger()
_FOLDER_PREFIX = "blobs-"
_HASH_DIGITS = 32
FILE_NAME = re.compile(rf"[0-9a-f]{{{_HASH_DIGITS}}}(-[0-9a-f]{{{_HASH_DIGITS}}})*")
_CHECKSUM_BYTES = 8
_BLOCK_BYTES = 4096  # a file takes whole blocks
_MAX_FILES = 65_536  # in a folder, which keeps its listing quick
_ENTRY_OVERHEAD_BYTES = 400  # in memory, beside the data
_MAX_DISK_SECONDS = 30  # enough for a disk to wake up
_MAX_CATCH_UP_SECONDS = 2


class _Blob(NamedTuple):
    file_name: str
    data: bytes


class _File(NamedTuple):
    name: str
    size: int  # rounded up to whole blocks


class BlobStore:
    """Stores bytes by key, and evicts the least recently used. A key's data never changes.

    A faulty disk fails neither `put` nor `get`: blobs are served from memory, and written again at their next use.
    Any thread may call it. `_lock` guards the memory, and only the store's own thread reads and writes files.
    """

    def __init__(self, cache: Path | None, name: str, max_disk_bytes: int, max_memory_bytes: int) -> None:
        """`cache` is the cache folder, whose lock the caller holds. With None, nothing is written."""
        self._files = _BlobFiles(cache / f"{_FOLDER_PREFIX}{name}", max_disk_bytes) if cache else None
        self._memory = LRUCache[str, _Blob](max_memory_bytes, lambda blob: len(blob.data) + _ENTRY_OVERHEAD_BYTES)
        self._max_blob_bytes = max_memory_bytes // 2  # one blob must not push out all others
        self._queued: set[str] = set()  # hashes of the keys that wait for `_save`
        self._forgotten_at = FIFOCache[str | None, float](_MAX_FILES)  # by the owner's hash; None for all
        self._lock = threading.Lock()
        self._thread = SingleThreadExecutor(name)
        self._is_failing = False

    def put(self, key: str, data: bytes, owners: Sequence[str] = (), asked_at: float = math.inf) -> None:
        """Store a blob without waiting for the disk. It goes when any of its `owners` is forgotten.

        It is dropped if that has happened since `asked_at`, the monotonic time at which its request arrived.
        """
        key_hash = _hash(key)
        owner_hashes = list(map(_hash, owners))
        with self._lock:
            forgotten_at = max(self._forgotten_at.get(each, -math.inf) for each in (None, *owner_hashes))
            if asked_at > forgotten_at:
                self._use(key_hash, _Blob("-".join([key_hash, *owner_hashes]), data))

    def get(self, key: str) -> bytes | None:
        """Return a blob, or None if it is unknown or unreadable. It may wait for the disk."""
        key_hash = _hash(key)
        with self._lock:
            blob = self._memory.get(key_hash)
            if blob:
                self._use(key_hash, blob)
                return blob.data
        loading = self._thread.submit(self._load, key_hash)
        try:
            return loading.result(_MAX_DISK_SECONDS)
        except OSError as error:  # a timeout is one too
            loading.cancel()
            log.warning("cannot read stored text", error=one_line(error))
            return None

    def forget(self, owner: str | None) -> bool:
        """Stop serving and writing an owner's blobs, and those with no owner. None stands for every owner.

        Returns whether any was in memory. The caller then deletes `blob_files`, as it does when no daemon runs.
        """
        owner_hash = _hash_or_none(owner)
        with self._lock:
            self._forgotten_at[owner_hash] = time.monotonic()
        was_in_memory = self._drop_from_memory(owner_hash)

        def unlist(files: _BlobFiles) -> None:
            self._drop_from_memory(owner_hash)  # again, since a read may have been under way
            files.unlist(owner_hash)

        if self._files:
            try:
                self._thread.submit(unlist, self._files).result(_MAX_DISK_SECONDS)
            except TimeoutError as error:
                raise UserError("the cache's disk does not answer, so stored text remains") from error
        return was_in_memory

    def delete(self, owner: str) -> bool:
        """Forget an owner's blobs and delete their files. Return whether there were any. It may raise OSError."""
        was_in_memory = self.forget(owner)
        paths = _files_in(self._files.folder, owner) if self._files else []
        for path in paths:
            path.unlink(missing_ok=True)
        return was_in_memory or bool(paths)

    async def caught_up(self) -> None:
        """Wait briefly, on the event loop, for the writes that are queued."""
        last_in_line = self._thread.submit(lambda: None)
        await asyncio.wait([asyncio.wrap_future(last_in_line)], timeout=_MAX_CATCH_UP_SECONDS)

    def _use(self, key_hash: str, blob: _Blob) -> None:
        """Make a blob the latest used, in memory and then on disk. The caller holds the lock."""
        if len(blob.data) > self._max_blob_bytes:
            return
        self._memory[key_hash] = blob
        if self._files and key_hash not in self._queued:
            self._queued.add(key_hash)
            self._thread.submit(self._save, self._files, key_hash)

    def _save(self, files: "_BlobFiles", key_hash: str) -> None:
        """Write a blob that is still in memory. The queue holds no data, so a disk that hangs fills no memory."""
        with self._lock:
            self._queued.remove(key_hash)
            if key_hash not in self._memory:
                return
            blob = self._peek(key_hash)
        try:
            files.save(blob)
        except OSError as error:
            if not self._is_failing:
                log.warning("cannot write stored text; it stays in memory until a restart", error=one_line(error))
            self._is_failing = True
        else:
            self._is_failing = False

    def _load(self, key_hash: str) -> bytes | None:
        blob = self._files.read(key_hash) if self._files else None
        if not blob:
            return None
        with self._lock:
            self._use(key_hash, blob)
        return blob.data

    def _peek(self, key_hash: str) -> _Blob:
        return Cache.__getitem__(self._memory, key_hash)  # LRUCache's own would count as a use

    def _drop_from_memory(self, owner_hash: str | None) -> bool:
        with self._lock:
            theirs = [key for key in self._memory if _goes_with(self._peek(key).file_name, owner_hash)]
            for key_hash in theirs:
                del self._memory[key_hash]
        return bool(theirs)


class _BlobFiles:
    """One folder of blobs, within a size. Its methods raise OSError, and one thread calls them."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self._max_bytes = max_bytes
        self._index: OrderedDict[str, _File] | None = None  # by the key's hash, the least recently used first
        self._size = 0

    def save(self, blob: _Blob) -> None:
        """Write a blob's file, or mark it as used if it is there."""
        index = self._listed()
        key_hash = blob.file_name[:_HASH_DIGITS]
        path = self.folder / blob.file_name
        if key_hash in index:
            try:
                os.utime(path)
                index.move_to_end(key_hash)
                return
            except FileNotFoundError:
                self._remove(key_hash)

        size = _whole_blocks(_CHECKSUM_BYTES + len(blob.data))
        while index and (self._size + size > self._max_bytes or len(index) >= _MAX_FILES):
            self._remove(next(iter(index)))
        self.folder.mkdir(mode=0o700, exist_ok=True)  # not its parents: their volume may be unmounted
        try:
            with open(path, "wb", opener=partial(os.open, mode=0o600)) as file:
                file.write(xxhash.xxh3_64_digest(blob.data))
                file.write(blob.data)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        index[key_hash] = _File(blob.file_name, size)
        self._size += size

    def read(self, key_hash: str) -> _Blob | None:
        """Read a blob. A file that is damaged, or that a crash cut short, is deleted."""
        listed = self._listed().get(key_hash)
        if not listed:
            return None
        with suppress(FileNotFoundError), (self.folder / listed.name).open("rb") as file:
            checksum = file.read(_CHECKSUM_BYTES)
            data = file.read()
            if checksum == xxhash.xxh3_64_digest(data):
                return _Blob(listed.name, data)
            log.warning("a file of stored text is damaged, and is deleted", folder=self.folder.name)
            self._remove(key_hash)
        return None

    def unlist(self, owner_hash: str | None) -> None:
        """Drop an owner's files from the index, so that nothing reads them before they are deleted."""
        with suppress(OSError):  # whoever deletes them reports that
            index = self._listed()
            for key_hash in [key for key, file in index.items() if _goes_with(file.name, owner_hash)]:
                self._size -= index.pop(key_hash).size

    def _listed(self) -> OrderedDict[str, _File]:
        """Return the index, which the first call builds from the folder."""
        if self._index is None:
            stats = {path.name: path.stat() for path in _files_in(self.folder, None)}
            names = sorted(stats, key=lambda name: stats[name].st_mtime_ns)
            files = [_File(name, _whole_blocks(stats[name].st_size)) for name in names]
            self._index = OrderedDict((file.name[:_HASH_DIGITS], file) for file in files)
            self._size = sum(file.size for file in files)
        return self._index

    def _remove(self, key_hash: str) -> None:
        index = self._listed()
        (self.folder / index[key_hash].name).unlink(missing_ok=True)
        self._size -= index.pop(key_hash).size


def blob_files(cache: Path, owner: str | None) -> list[Path]:
    """List a cache folder's blobs that go with an owner: its own, and those with none. None stands for all."""
    folders = [cache / name for name in _names_in(cache) if name.startswith(_FOLDER_PREFIX)]
    return [path for folder in folders for path in _files_in(folder, owner)]


def has_owner(blob_file: Path) -> bool:
    return "-" in blob_file.name


def _files_in(folder: Path, owner: str | None) -> list[Path]:
    owner_hash = _hash_or_none(owner)
    return [folder / name for name in _names_in(folder) if FILE_NAME.fullmatch(name) and _goes_with(name, owner_hash)]


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 (a Path for each of many files is slow)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _goes_with(file_name: str, owner_hash: str | None) -> bool:
    """Whether forgetting this owner removes the blob. One with no owner may be anybody's."""
    owner_hashes = file_name.split("-")[1:]
    return owner_hash is None or not owner_hashes or owner_hash in owner_hashes


def _hash(text: str) -> str:
    """Hash a key or an owner. It must not be reversible, since a key may be a secret."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:_HASH_DIGITS]


def _hash_or_none(owner: str | None) -> str | None:
    return None if owner is None else _hash(owner)


def _whole_blocks(size: int) -> int:
    return math.ceil(size / _BLOCK_BYTES) * _BLOCK_BYTES

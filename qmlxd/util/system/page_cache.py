"""Measures how much of some files the system holds in memory, and asks it to drop them. Both calls block."""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

_MS_INVALIDATE = 2  # on macOS and Linux alike
_libc = ctypes.CDLL(None)


def cached_share(paths: Iterable[Path]) -> float | None:
    """Return the share of the files' pages that is in the page cache, or None if the system does not say."""
    num_cached = 0
    num_pages = 0
    for _, mapped in _map_each(paths):
        pages = np.zeros(-(-mapped.size // mmap.PAGESIZE), np.uint8)
        if _libc.mincore(mapped.ctypes, ctypes.c_size_t(mapped.size), pages.ctypes):
            return None
        num_cached += int(np.count_nonzero(pages & 1))
        num_pages += len(pages)
    return num_cached / num_pages if num_pages else None


def evict(paths: Iterable[Path]) -> None:
    """Ask the system to drop the files' pages. It may decline, as for a disk in RAM, so check with `cached_share`."""
    for descriptor, mapped in _map_each(paths):
        os.fsync(descriptor)  # a page that has yet to be written stays
        if sys.platform != "darwin":
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        else:
            _libc.msync(mapped.ctypes, ctypes.c_size_t(mapped.size), _MS_INVALIDATE)


def _map_each(paths: Iterable[Path]) -> Iterator[tuple[int, "np.memmap[tuple[int], np.dtype[np.uint8]]"]]:
    """Open and map each file in turn, but for those that are empty or gone. No page is read."""
    for path in paths:
        with suppress(FileNotFoundError), path.open("rb") as file:
            if os.fstat(file.fileno()).st_size:
                yield file.fileno(), np.memmap(file, np.uint8, "r")

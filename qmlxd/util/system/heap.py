"""Returns freed heap memory to Linux. macOS's allocator does that by itself."""

import ctypes
import gc
import sys

from qmlxd.core.units import MiB

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def cap_free_heap() -> None:
    """Cap the freed memory that glibc keeps, which grows to 64 MiB a thread once it has seen large blocks."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 8 * MiB)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * MiB)  # its own ceiling; fixing one threshold fixes the other too


def trim_heap() -> None:
    """Collect garbage and return the free pages to the system. Any thread may call this."""
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # the free pages between live blocks

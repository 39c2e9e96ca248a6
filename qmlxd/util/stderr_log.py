"""Bounds the service's stderr file, in place: launchd holds it open, so it cannot be rotated.

It needs only the standard library, because a broken dependency is a likely cause of a crash loop.
An interpreter that dies before it finds qmlxd runs none of this; the first start that gets here cuts its text too.
"""

import fcntl
import os
import stat
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from qmlxd.core.units import KiB, MiB

MAX_BYTES = MiB
KEPT_BYTES = 256 * KiB  # exactly, so that `ctl/launchd/diagnose.py` knows where later text begins
_POLL_SECONDS = 1
_STDERR = 2
_MAX_PATH_BYTES = 1024  # macOS
_UTF8_CONTINUATIONS = bytes(range(0x80, 0xC0))


def trim() -> None:
    """Cut this process's stderr to its newest text, if it is a file that has grown too large."""
    with suppress(OSError):
        info = os.fstat(_STDERR)
        if not stat.S_ISREG(info.st_mode) or info.st_size <= MAX_BYTES:
            return
        with _path().open("rb") as file:  # the descriptor is only for writing
            file.seek(-KEPT_BYTES, os.SEEK_END)
            newest = file.read()
        os.ftruncate(_STDERR, 0)
        os.lseek(_STDERR, 0, os.SEEK_SET)
        os.write(_STDERR, newest.lstrip(_UTF8_CONTINUATIONS).rjust(KEPT_BYTES))


def keep_trimmed() -> None:
    """Trim it now, and from a thread for as long as the process lives."""

    def watch() -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            trim()

    trim()
    threading.Thread(target=watch, name="stderr", daemon=True).start()


def _path() -> Path:
    if sys.platform == "darwin":
        name = fcntl.fcntl(_STDERR, fcntl.F_GETPATH, bytes(_MAX_PATH_BYTES))
        return Path(os.fsdecode(name.partition(b"\0")[0]))
    return Path(f"/proc/self/fd/{_STDERR}")

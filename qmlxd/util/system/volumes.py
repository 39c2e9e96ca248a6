"""Checks paths on disks that may be unmounted, or may never answer. A probe runs on a thread that can be abandoned."""

import os
import stat
from collections.abc import Callable
from pathlib import Path

from qmlxd.core.errors import TransientError, UserError
from qmlxd.util.deadline import call_with_deadline


def _mode(path: Path) -> int:
    try:
        return path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def exists(path: Path) -> bool:
    """Return whether a path exists, and raise OSError if that cannot be told. From Python 3.14, pathlib says no."""
    return bool(_mode(path))


def is_dir(path: Path) -> bool:
    """Like `exists`, for a folder."""
    return stat.S_ISDIR(_mode(path))


def nearest_existing(path: Path) -> Path:
    """Return the path if it exists, or else its nearest ancestor that does."""
    return next(folder for folder in (path, *path.parents) if exists(folder))


def probe_volume(path: Path, seconds: float = 10, look: Callable[[Path], object] = os.listdir) -> None:
    """Refuse a path on a volume that is not mounted, or that does not answer."""

    def probe() -> None:
        try:
            nearest = nearest_existing(path)
            if nearest == Path("/Volumes"):
                raise TransientError(f"the volume of {path} is not mounted")
            if nearest == path and is_dir(path):
                look(path)
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from error

    silent = UserError(f"{path} did not answer in {seconds:g} s; on a Mac, allow the disk in Privacy & Security")
    call_with_deadline(probe, seconds, silent)

"""Tells qmlxd's JSON files from a user's own of the same name, such as `costs.json` in a shared cache folder."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import structlog

from qmlxd.util.system.files import write_atomically

log = structlog.get_logger()
_FIRST_ENTRY = re.compile(
    rb"\{\}\s*\Z"
    rb'|\{"/.*?": "\d+[ ,]\d+[ ,]\d+ '  # `weights.json`: a file's absolute path, size and time
    rb'|\{".*?, head of \d+ bytes, '  # `costs.json`: a profile's key
    rb'|\{".*?":\{"(pinned":true|priority":"(high|low)")'  # `sessions.json`: a session's setting
)
_FIRST_ENTRY_BYTES = 4096
_CUT_SHORT = re.compile(rb'\0*|\{"[^"]*')  # what a crash can leave of ours: zeros, or a part of the first key


def begins_like_ours(path: Path) -> bool:
    with suppress(PermissionError), path.open("rb") as file:  # we can read our own
        return bool(_FIRST_ENTRY.match(file.read(_FIRST_ENTRY_BYTES)))
    return False


def replace_if_ours(path: Path, data: bytes) -> None:
    """Replace a file atomically, unless it is the user's. Raises OSError."""
    if _is_the_users(path):
        _warn_once(path)
        return
    write_atomically(path, data)


@cache
def _warn_once(path: Path) -> None:
    log.warning("this file is not qmlxd's, so it is left alone; give the cache a folder of its own", file=str(path))


def _is_the_users(path: Path) -> bool:
    try:
        return not (begins_like_ours(path) or _CUT_SHORT.fullmatch(path.read_bytes()))
    except FileNotFoundError:
        return False

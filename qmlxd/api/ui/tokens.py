"""The tokens that make a page the owner's, and the links that are traded for them.

A page's token outlasts a restart: its SHA-256 and its last use are kept in a file of mode 600, one for each port. That
file is written on a thread of its own, when a token is issued and then once a minute. Without it, tokens last until
the daemon ends. Times are by the wall clock, since the monotonic one stands still while a Mac sleeps.
"""

import asyncio
import hashlib
import secrets
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import msgspec
import structlog
from cachetools import TTLCache

from qmlxd.core.errors import one_line
from qmlxd.util.system.files import write_atomically
from qmlxd.util.threads import SingleThreadExecutor

log = structlog.get_logger()
LINK_SECONDS = 120
UNUSED_SECONDS = 900  # an open page uses its token every few seconds, and once a minute in the background
SAVE_SECONDS = 60  # so a restart may end a token this much sooner
_MAX_TOKENS = 64
_MAX_SAVE_WAIT_SECONDS = 2


class PageTokens:
    """Issues and checks links and tokens. Any thread may call it, and `_lock` guards its tables."""

    def __init__(self, file: Path) -> None:
        """Read the tokens that the last daemon on this port left. It blocks."""
        self._file = file
        self._lock = threading.Lock()
        self._links = TTLCache[str, bool](_MAX_TOKENS, LINK_SECONDS, time.time)
        self._last_used = _read(file)  # by digest
        self._saved = dict(self._last_used)
        self._writer = SingleThreadExecutor("page tokens")
        self._has_warned = False

    def new_link(self) -> str:
        link = secrets.token_urlsafe(32)
        with self._lock:
            self._links[link] = True
        return link

    async def redeem(self, link: str) -> str | None:
        """Trade a link, once, for a token. That is on disk when this returns, unless the disk is slow or fails."""
        token = secrets.token_urlsafe(32)
        with self._lock:
            if not self._links.pop(link, False):
                return None
            self._last_used[_digest(token)] = time.time()
            saving = self._save()
        await asyncio.wait([asyncio.wrap_future(saving)], timeout=_MAX_SAVE_WAIT_SECONDS)
        return token

    def use(self, token: str) -> bool:
        """Return whether a token is valid, and if so start its time again."""
        digest = _digest(token)
        now = time.time()
        with self._lock:
            if not _is_live(self._last_used.get(digest, 0), now):
                return False
            self._last_used[digest] = now
            if abs(now - self._saved[digest]) > SAVE_SECONDS:
                self._save()
        return True

    def _save(self) -> Future[None]:
        """Drop the expired tokens and the least recently used, and queue a write of the rest. It needs the lock."""
        now = time.time()
        live = [(digest, used) for digest, used in self._last_used.items() if _is_live(used, now)]
        live.sort(key=lambda token: token[1])
        self._last_used = dict(live[-_MAX_TOKENS:])
        self._saved = dict(self._last_used)
        return self._writer.submit(self._write, msgspec.json.encode(self._saved))

    def _write(self, data: bytes) -> None:
        try:
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self._file, data)
        except OSError as error:
            if not self._has_warned:
                log.warning("an open page will need `qmlxctl ui` again after a restart", error=one_line(error))
            self._has_warned = True


def _read(file: Path) -> dict[str, float]:
    """Read the live tokens. A missing or damaged file has none."""
    try:
        stored = msgspec.json.decode(file.read_bytes(), type=dict[str, float]) if file.is_file() else {}
    except (OSError, ValueError, msgspec.MsgspecError):
        return {}
    return {digest: used for digest, used in stored.items() if _is_live(used, time.time())}


def _is_live(last_used: float, now: float) -> bool:
    """Whether a token has not expired. A last use far in the future has, or setting the clock back would keep it."""
    return abs(now - last_used) <= UNUSED_SECONDS


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()

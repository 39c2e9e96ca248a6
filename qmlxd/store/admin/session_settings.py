"""The pin and the priority that the operator has given each session. They are kept in the cache folder.

Any thread may read them. Changes are made one at a time, by whoever holds the folder's lock.
"""

from pathlib import Path

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from qmlxd.core.errors import UserError, one_line
from qmlxd.core.monitoring.status import Priority
from qmlxd.store.disk import folder
from qmlxd.util.system.files import write_atomically

log = structlog.get_logger()
MAX_SESSIONS = 1024


class SessionSetting(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pinned: bool = False
    priority: Priority = "normal"


class SessionSettings:
    """The contents of `sessions.json`. An unreadable file gives the defaults, and sets `error`."""

    def __init__(self, root: Path) -> None:
        self._file = root / folder.SESSION_SETTINGS_FILE
        self.error: str | None = None  # why the file could not be read
        self.by_session = self._read()  # replaced whole, and never changed

    @property
    def pinned(self) -> frozenset[str]:
        return frozenset(session for session, setting in self.by_session.items() if setting.pinned)

    def of(self, session: str) -> SessionSetting:
        return self.by_session.get(session, SessionSetting())

    def reload_if_unread(self) -> bool:
        """Read the file again if it was unreadable, and return whether it was. Raises if it still is."""
        if not self.error:
            return False
        self.error = None
        self.by_session = self._read()
        if self.error:
            raise UserError(f"{self.error}; mend or delete that file, or if it is yours, choose another cache_dir")
        return True

    def change(self, session: str, **fields: object) -> None:
        self.reload_if_unread()  # or the other sessions' settings would be overwritten
        self._put(session, replace(self.of(session), **fields))

    def forget(self, session: str) -> bool:
        """Reset a session's settings, and return whether it had any."""
        had_one = session in self.by_session
        if had_one:
            self._put(session, SessionSetting())
        return had_one

    def _put(self, session: str, setting: SessionSetting) -> None:
        settings = {
            name: each for name, each in (self.by_session | {session: setting}).items() if each != SessionSetting()
        }
        if len(settings) > MAX_SESSIONS:
            raise UserError(f"at most {MAX_SESSIONS:,} sessions can have a pin or a priority")
        write_atomically(self._file, msgspec.json.encode(settings))
        self.by_session = settings

    def _read(self) -> dict[str, SessionSetting]:
        try:
            return msgspec.json.decode(folder.retry_io(self._file.read_bytes), type=dict[str, SessionSetting])
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, RecursionError) as error:
            self.error = f"cannot read the pins in {self._file}: {one_line(error)}"
            log.warning("cannot read the sessions' pins and priorities; going on without", error=one_line(error))
            return {}

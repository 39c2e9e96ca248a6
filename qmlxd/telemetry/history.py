"""Keeps request statistics across restarts, in SQLite: figures, positions and causes, and no text.

docs/store-format.md gives its tables.
"""

import sqlite3
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import structlog
from msgspec import structs

from qmlxd.core.errors import UserError, one_line
from qmlxd.core.monitoring.progress import Progress
from qmlxd.core.tokens import TokenSpanRef
from qmlxd.telemetry.turns import TurnStats, unix_time

log = structlog.get_logger()
T = TypeVar("T")
VERSION = 2
MAX_DAY_ROWS = 20_000
MAX_CONVERSATIONS = 4096
MAX_MISSES = 1000  # of the latest, and as many of the costliest
MAX_TURNS = 20_000  # of the latest, beside those of the misses
_TRIM_EVERY = 200  # changes
_MIN_TIMED_TOKENS = 256  # a shorter prefill is mostly overhead, and says little of a long one's speed
_MAX_PENDING = 1000  # changes, while another program has locked the file
_BUSY_SECONDS = 2  # that another daemon may hold the file
_SUMS = (
    "requests",
    "unfinished",
    "reused",
    "computed",
    "generated",
    "written_bytes",
    "restore_seconds",
    "prefill_seconds",
    "timed_tokens",
    "timed_seconds",
)
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS days (
    day TEXT, client TEXT, model TEXT, session TEXT,
    {", ".join(f"{name} NUMERIC NOT NULL DEFAULT 0" for name in _SUMS)},
    PRIMARY KEY (day, client, model, session));
CREATE TABLE IF NOT EXISTS conversations (
    session TEXT, lineage TEXT, client TEXT, model TEXT, seen REAL, tokens INTEGER, first_words_at TEXT,
    PRIMARY KEY (session, lineage));
CREATE TABLE IF NOT EXISTS misses (
    id TEXT PRIMARY KEY, cache TEXT, session TEXT, arrived REAL, seconds REAL, request TEXT);
CREATE TABLE IF NOT EXISTS turns (session TEXT, {", ".join(TurnStats.__struct_fields__)});
CREATE INDEX IF NOT EXISTS turns_of_session ON turns (session, number);
CREATE INDEX IF NOT EXISTS misses_of_session ON misses (session);
CREATE INDEX IF NOT EXISTS days_of_session ON days (session);
PRAGMA user_version = {VERSION};
COMMIT;
"""


class Owner(NamedTuple):
    """The client, model and session that a row of figures is counted under."""

    client: str
    model: str
    session: str


class ConversationRow(NamedTuple):
    """A conversation as of its latest request."""

    owner: Owner
    seen: float  # Unix time
    tokens: int
    first_words_at: TokenSpanRef | None


class _NewerVersionError(Exception):
    """A newer qmlxd has written the file, which must be left as it is."""


class HistoryDB:
    """Reads and writes the history file. One thread at a time may use it.

    Only `forget` raises: any other fault is logged, and reads then give nothing. All of a user's daemons share the
    file, and a miss belongs to the one with this `cache` folder.
    """

    def __init__(self, file: Path, cache: Path | None = None) -> None:
        self.error: str | None = None  # of the last use
        self._file = file
        self._cache = ascii(str(cache))
        self._database: sqlite3.Connection | None = None
        self._num_changes = 0
        self._pending = deque[Callable[[sqlite3.Connection], None]](maxlen=_MAX_PENDING)

    def close(self) -> None:
        if self._database:
            with suppress(sqlite3.Error):
                self._database.close()
        self._database = None

    def add_request(self, request: Progress) -> None:
        """Add an ended request to the local day. Only a whole reply came with a usage, so only its tokens count."""
        owner = Owner(request.client, request.model, request.session)
        computed = request.prompt_tokens - request.reused
        sums: dict[str, float] = {"unfinished": 1}
        if request.is_whole:
            sums = {"requests": 1, "reused": request.reused, "computed": computed, "generated": request.generated}
            sums |= {"restore_seconds": request.restore_seconds, "prefill_seconds": request.prefill_seconds}
            if computed >= _MIN_TIMED_TOKENS:
                sums |= {"timed_tokens": computed, "timed_seconds": request.prefill_seconds}

        def add(database: sqlite3.Connection) -> None:
            _add_to_day(database, date.today().isoformat(), owner, sums)
            _record_conversation(database, owner, request)
            _record_turn(database, request)
            if request.miss:
                row = (request.id, self._cache, request.session, unix_time(request.arrived), request.prefill_seconds)
                database.execute(
                    "INSERT OR REPLACE INTO misses VALUES (?, ?, ?, ?, ?, ?)", (*row, _without_text(request))
                )

        self._change(add)

    def add_written(self, owner: Owner, size: int) -> None:
        self._change(lambda database: _add_to_day(database, date.today().isoformat(), owner, {"written_bytes": size}))

    def forget(self, session: str) -> bool:
        """Delete a session's rows, and overwrite their bytes in the file. Returns whether it had any."""

        def delete(database: sqlite3.Connection) -> int:
            tables = ("days", "conversations", "misses", "turns")
            return sum(
                database.execute(f"DELETE FROM {each} WHERE session = ?", (session,)).rowcount for each in tables
            )

        had_rows = bool(session and self._transact(delete))
        if self.error:
            raise UserError(f"the stats of session {session!r} remain: {self.error}")
        self._transact(lambda database: database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall())
        _quarantine_path(self._file).unlink(missing_ok=True)  # nobody knows what that holds
        return had_rows

    def days(self) -> list[dict[str, Any]]:
        """Read the sums for each day, client and model."""
        sums = ", ".join(f"TOTAL({name}) AS {name}" for name in _SUMS)
        query = f"SELECT day, client, model, {sums} FROM days GROUP BY day, client, model ORDER BY day"
        return self._transact(lambda database: [dict(row) for row in database.execute(query)]) or []

    def conversations(self) -> list[ConversationRow]:
        """Read every conversation, the latest first."""

        def read(database: sqlite3.Connection) -> list[ConversationRow]:
            query = "SELECT client, model, session, seen, tokens, first_words_at FROM conversations ORDER BY seen DESC"
            rows = [(row[:3], row[3], row[4], msgspec.json.decode(row[5] or "null")) for row in database.execute(query)]
            return msgspec.convert(rows, list[ConversationRow])

        return self._transact(read) or []

    def first_seen(self) -> dict[str, float]:
        """Read when each session's oldest known turn or miss arrived."""
        both = "SELECT session, arrived FROM turns UNION ALL SELECT session, arrived FROM misses"
        query = f"SELECT session, min(arrived) FROM ({both}) GROUP BY session"

        def read(database: sqlite3.Connection) -> dict[str, float]:
            return msgspec.convert(dict(map(tuple, database.execute(query))), dict[str, float])

        return self._transact(read) or {}

    def turns(self, session: str, num_latest: int) -> list[TurnStats]:
        """Read a session's latest turns and all of its misses, the oldest first. Version 1's have no numbers."""
        query = (
            "SELECT * FROM turns WHERE session = :session AND (id IN (SELECT id FROM misses WHERE session = :session) "
            "OR number > (SELECT max(number) FROM turns WHERE session = :session) - :num_latest) ORDER BY number"
        )

        def read(database: sqlite3.Connection) -> list[TurnStats]:
            rows = database.execute(query, {"session": session, "num_latest": num_latest})
            return msgspec.convert([dict(row) for row in rows], list[TurnStats])

        unnumbered = "WHERE session = ? AND id NOT IN (SELECT id FROM turns WHERE session = ?) ORDER BY arrived"
        return [*map(TurnStats.of, self._misses(unnumbered, (session, session))), *(self._transact(read) or [])]

    def latest_misses(self, count: int) -> list[Progress]:
        """Read this cache folder's latest misses, the latest last."""
        return self._misses("WHERE cache = ? ORDER BY arrived DESC LIMIT ?", (self._cache, count))[::-1]

    def costliest_misses(self, count: int, since: float) -> list[Progress]:
        return self._misses("WHERE arrived >= ? ORDER BY seconds DESC LIMIT ?", (since, count))

    def misses_with(self, part_of_an_id: str) -> list[Progress]:
        """Find misses by a part of their id. Two are enough to show that it is ambiguous."""
        return self._misses("WHERE instr(id, ?) LIMIT 2", (part_of_an_id,))

    def _misses(self, clause: str, values: tuple[object, ...]) -> list[Progress]:
        def read(database: sqlite3.Connection) -> list[Progress]:
            rows = database.execute(f"SELECT request, arrived FROM misses {clause}", values)
            requests = [(msgspec.json.decode(request, type=Progress), arrived) for request, arrived in rows]
            return [replace(request, arrived=arrived - unix_time(0)) for request, arrived in requests]

        return self._transact(read) or []

    def _change(self, change: Callable[[sqlite3.Connection], None]) -> None:
        if self._num_changes % _TRIM_EVERY == 0:
            self._pending.append(_trim_tables)
        self._num_changes += 1
        self._pending.append(change)
        self._transact(lambda _: None)

    def _transact(self, work: Callable[[sqlite3.Connection], T], may_recreate: bool = True) -> T | None:
        """Run the pending changes and then `work`, as one transaction. Returns None if that fails.

        A damaged file is quarantined, and a new one begun. Changes stay pending only while the file is locked.
        """
        try:
            if not self._file.exists() and self._file.parent.exists():  # it is deleted, and its disk is not gone
                self.close()
            self._database = self._database or _connect(self._file)
            with self._database:
                for change in self._pending:
                    change(self._database)
                result = work(self._database)
            self._pending.clear()
        except (sqlite3.Error, OSError, ValueError, TypeError, _NewerVersionError) as error:
            self.close()
            if may_recreate and _is_damage(error):
                self._quarantine(error)
                return self._transact(work, may_recreate=False)
            if _sqlite_code(error) != sqlite3.SQLITE_BUSY:
                self._pending.clear()
            if not self.error:
                log.warning("cannot use the history; serving on without it", error=one_line(error))
            self.error = f"cannot use {self._file}: {one_line(error)}"
            return None
        self.error = None
        return result

    def _quarantine(self, error: Exception) -> None:
        log.warning("the history is damaged; it is set aside, and a new one begun", error=one_line(error))
        with suppress(OSError):
            self._file.replace(_quarantine_path(self._file))
            for ending in ("-wal", "-shm"):
                self._file.with_name(self._file.name + ending).unlink(missing_ok=True)


def _quarantine_path(file: Path) -> Path:
    return file.with_name(file.name + ".bad")


def _sqlite_code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF


def _is_damage(error: Exception) -> bool:
    """Whether the file is at fault, and not its disk or a lock. SQLITE_ERROR means a table is not as we made it."""
    if isinstance(error, sqlite3.Error):
        return _sqlite_code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
    return isinstance(error, msgspec.MsgspecError | TypeError | UnicodeDecodeError)


def _connect(file: Path) -> sqlite3.Connection:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not file.exists():
        file.touch(mode=0o600)
    database = sqlite3.connect(file, timeout=_BUSY_SECONDS)
    try:
        database.row_factory = sqlite3.Row
        database.execute("SELECT * FROM sqlite_schema").fetchall()  # a damaged file's version means nothing
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise _NewerVersionError("a newer qmlxd has written it")
        # A commit then outlasts a killed process, and waits for no disk.
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;")
        if version < VERSION:
            database.executescript(_SCHEMA)
    except BaseException:
        database.close()
        raise
    return database


def _add_to_day(database: sqlite3.Connection, day: str, owner: Owner, sums: dict[str, float]) -> None:
    columns = ", ".join(sums)
    additions = ", ".join(f"{name} = {name} + excluded.{name}" for name in sums)
    database.execute(
        f"INSERT INTO days (day, client, model, session, {columns}) VALUES (?, ?, ?, ?{', ?' * len(sums)}) "
        f"ON CONFLICT (day, client, model, session) DO UPDATE SET {additions}",
        (day, *owner, *sums.values()),
    )


def _record_conversation(database: sqlite3.Connection, owner: Owner, request: Progress) -> None:
    span = msgspec.json.encode(request.first_words_at).decode() if request.first_words_at else None
    tokens = request.prompt_tokens + request.generated
    database.execute(
        "INSERT INTO conversations VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (session, lineage) DO UPDATE SET "
        "client = excluded.client, model = excluded.model, seen = excluded.seen, tokens = excluded.tokens, "
        "first_words_at = coalesce(excluded.first_words_at, first_words_at)",
        (owner.session, request.lineage, owner.client, owner.model, time.time(), tokens, span),
    )


def _record_turn(database: sqlite3.Connection, request: Progress) -> None:
    """Add a session's next turn. Its days count it already, and also the turns that have no row."""
    (number,) = database.execute(
        "SELECT max((SELECT sum(requests + unfinished) FROM days WHERE session = :session), "
        "(SELECT coalesce(max(number), 0) + 1 FROM turns WHERE session = :session))",
        {"session": request.session},
    ).fetchone()
    values = structs.astuple(TurnStats.of(request, number))
    database.execute(f"INSERT INTO turns VALUES (?{', ?' * len(values)})", (request.session, *values))


def _without_text(request: Progress) -> str:
    """Encode a request without its update message, which quotes the system text."""
    kept = structs.replace(request.kept, note="") if request.kept else None
    return msgspec.json.encode(replace(request, kept=kept)).decode()


def _trim_tables(database: sqlite3.Connection) -> None:
    """Bound each table. The oldest days first lose their sessions' names, which keeps their sums."""
    database.execute(
        "DELETE FROM conversations WHERE rowid NOT IN (SELECT rowid FROM conversations ORDER BY seen DESC LIMIT ?)",
        (MAX_CONVERSATIONS,),
    )
    database.execute(
        "DELETE FROM misses WHERE id NOT IN (SELECT id FROM misses ORDER BY arrived DESC LIMIT :most) "
        "AND id NOT IN (SELECT id FROM misses ORDER BY seconds DESC LIMIT :most)",
        {"most": MAX_MISSES},
    )
    database.execute(
        "DELETE FROM turns WHERE rowid <= (SELECT max(rowid) FROM turns) - ? AND id NOT IN (SELECT id FROM misses)",
        (MAX_TURNS,),
    )
    (num_rows,) = database.execute("SELECT count(*) FROM days").fetchone()
    named = "SELECT rowid, * FROM days WHERE session != '' ORDER BY day, rowid LIMIT ?"
    for row in database.execute(named, (2 * max(num_rows - MAX_DAY_ROWS, 0),)).fetchall():
        database.execute("DELETE FROM days WHERE rowid = ?", (row["rowid"],))
        _add_to_day(database, row["day"], Owner(row["client"], row["model"], ""), {name: row[name] for name in _SUMS})
    database.execute(
        "DELETE FROM days WHERE rowid NOT IN (SELECT rowid FROM days ORDER BY day DESC LIMIT ?)", (MAX_DAY_ROWS,)
    )

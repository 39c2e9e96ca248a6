"""Finds a running daemon and calls it over its admin socket, or reads what the last one left behind."""

import json
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from qmlxd import __version__
from qmlxd.core.errors import UserError
from qmlxd.core.monitoring.status import Status
from qmlxd.core.request import Json
from qmlxd.ctl.launchd import diagnose, installed
from qmlxd.daemon import sockets
from qmlxd.settings import paths

if TYPE_CHECKING:
    from qmlxd.settings.settings import Settings
    from qmlxd.telemetry.history import HistoryDB


class NotRunningError(UserError):
    pass


class VersionMismatchError(UserError):
    """The running daemon is of another release than this qmlxctl, so neither can rely on the other's fields."""

    def __init__(self) -> None:
        super().__init__(
            f"the running qmlxd is not version {__version__}, as this qmlxctl is; "
            "restart it (the service: `qmlxctl service restart`)"
        )


@dataclass
class CtlOptions:
    """qmlxctl's own options, which stand before the command."""

    port: int | None = None
    config: str | None = None


options = CtlOptions()


def _sockets_in(folder: Path) -> dict[int, Path]:
    live = [path for path in folder.glob("admin-*[0-9].sock") if sockets.answers(path)]
    return {int(path.stem.removeprefix("admin-")): path for path in live}


def _live_sockets() -> dict[int, Path]:
    """Return the answering sockets by port. The service's XDG_* may differ, so its folder is searched too."""
    with installed.folders_of(installed.here()):
        service_folder = paths.socket_dir()
    found: dict[int, Path] = {}
    for folder in dict.fromkeys([service_folder, paths.socket_dir()]):
        found |= _sockets_in(folder)
    return found


def starting_ports() -> set[int]:
    """Return the ports of the daemons that have a process and no socket yet."""
    live = _sockets_in(paths.socket_dir())
    ports = sockets.announced_ports() - live.keys()
    if live:
        ports.discard(0)  # a daemon that asked for any port may be one of those
    return ports


def last_start() -> Json:
    """Return the last daemon's model, cache folder and cluster mode, as settings."""
    try:
        return dict(json.loads(paths.last_start_file().read_text()))
    except (OSError, ValueError):
        return {}


def _last_started_at() -> float:
    with suppress(OSError):
        return paths.last_start_file().stat().st_mtime
    return 0


def folders_of_the_last_daemon() -> AbstractContextManager[None]:
    """Make `paths` give the folders of the daemon that started last, which may be the service's."""
    service = installed.here()
    with installed.folders_of(service):
        service_started_at = _last_started_at()
    return installed.folders_of(service if service_started_at > _last_started_at() else None)


def configured(config: str | None = None) -> "Settings":
    """Load the settings, with the last daemon's values in place of the defaults."""
    from qmlxd.settings import settings  # most commands start faster without it

    with folders_of_the_last_daemon():
        return settings.load({}, config or options.config, defaults=last_start())


def history() -> "closing[HistoryDB]":
    """Open the last daemon's history, for when none runs."""
    from qmlxd.telemetry import log  # as above
    from qmlxd.telemetry.history import HistoryDB

    log.configure(None, to_stderr=False)
    with folders_of_the_last_daemon():
        return closing(HistoryDB(paths.history_file()))


def call(command: str, seconds: float | None = 10, **arguments: Any) -> Json:
    """Run an admin command on the daemon that the user means, if it is of this version."""
    return ask(checked_socket(seconds), command, seconds, **arguments)


def checked_socket(seconds: float | None = 10) -> Path:
    """Find the admin socket of the daemon that the user means. Raises UserError unless it is of this version."""
    path = find_socket()
    _check_version(path, seconds)
    return path


def _check_version(path: Path, seconds: float | None = 10) -> None:
    if ask(path, "version", seconds)["version"] != __version__:
        raise VersionMismatchError


def status(seconds: float | None = 10) -> Status:
    return msgspec.convert(call("status", seconds), Status)


def status_if_running() -> Status | None:
    with suppress(NotRunningError):
        return status()
    return None


def service_pid() -> int | None:
    """Return the pid of the daemon that launchd runs, whatever its version: an upgrade has to stop it."""
    return next((answer["pid"] for _, answer in _service_answers()), None)


def service_asks_for_key() -> bool:
    """Return whether launchd runs a daemon that has an API key, whatever its version."""
    return any(answer["api_key"] for _, answer in _service_answers())


def service_status(replaced_pid: int | None = None) -> Status | None:
    """Return the status of the daemon that launchd runs, unless that is still the one being replaced."""
    for path, answer in _service_answers():
        if answer["pid"] == replaced_pid:
            continue
        try:
            _check_version(path)
        except VersionMismatchError:
            raise
        except UserError:  # it has just gone
            continue
        return msgspec.convert(answer, Status)
    return None


def _service_answers() -> Iterator[tuple[Path, Json]]:
    """Yield the service's socket and raw status, on whichever port and in whichever home it runs."""
    with installed.folders_of(installed.read()):
        live = _sockets_in(paths.socket_dir())
    for path in live.values():
        with suppress(UserError):  # it may have just gone
            answer = ask(path, "status")
            if answer["service"]:
                yield path, answer


def start_error() -> str | None:
    """Return why the service last refused to start."""
    with installed.folders_of(installed.here()), suppress(OSError):
        return paths.start_error_file().read_text()
    return None


def find_socket() -> Path:
    """Choose the daemon on the given port; without one, the only daemon, or the one on the configured port."""
    live = _live_sockets()
    if not live:
        raise NotRunningError(f"qmlxd is not running; {_why_not_running()}")
    port = options.port
    if port is None:
        port = configured().port if len(live) > 1 else min(live)
    if port not in live:
        raise UserError(f"choose a running daemon with --port: {', '.join(map(str, sorted(live)))}")
    return live[port]


def _why_not_running() -> str:
    reason = start_error()
    if reason:
        return f"its last start failed: {reason}"
    service = installed.here()
    if service and diagnose.protected_paths(service):
        return diagnose.explain(service)
    return "start it with `qmlxctl service start` or `qmlxd serve`"


class AdminConnection(HTTPConnection):
    """An HTTP connection to an admin socket."""

    def __init__(self, path: Path, seconds: float | None) -> None:
        super().__init__("qmlxd", timeout=seconds)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(str(self._path))


def ask(path: Path, command: str, seconds: float | None = 10, **arguments: Any) -> Json:
    """Send one command to an admin socket. Any failure raises UserError."""
    connection = AdminConnection(path, seconds)
    try:
        with suppress(BrokenPipeError, ConnectionResetError):  # a 404 may come, and close, before the body is sent
            connection.request("POST", f"/{command}", json.dumps(arguments))
        response = connection.getresponse()
        if response.status == 404:  # it has no such command
            raise VersionMismatchError
        if response.status not in (200, 400):
            raise UserError(f"qmlxd could not do that (status {response.status}); see `qmlxctl service logs`")
        answer: Json = json.loads(response.read())
    except (OSError, HTTPException, ValueError) as error:
        raise UserError(f"qmlxd did not answer ({error}); see `qmlxctl service logs`") from error
    finally:
        connection.close()
    if response.status != 200:
        raise UserError(answer["error"])
    return answer

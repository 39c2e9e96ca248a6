"""Talk to a running daemon over its admin socket."""

import json
import socket
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qmlxd import paths, sockets
from qmlxd.errors import UserError

if TYPE_CHECKING:
    from qmlxd.settings import Settings

Json = dict[str, Any]


class NotRunningError(UserError):
    pass


@dataclass
class Options:
    """qmlxctl's own options, which stand before the command."""

    port: int | None = None
    config: str | None = None


options = Options()


def _live_sockets() -> dict[int, Path]:
    return {int(path.stem[6:]): path for path in paths.socket_dir().glob("admin-*[0-9].sock") if sockets.answers(path)}


def configured() -> "Settings":
    """Where nothing is set, the last daemon's model and cache folder stand in for the defaults."""
    from qmlxd import settings  # most commands start faster without it

    last = {}
    with suppress(OSError, ValueError):
        last = json.loads(paths.last_start_file().read_text())
    return settings.load({}, options.config, defaults=last)


def call(command: str, seconds: float | None = 10, **arguments: Any) -> Json:
    return ask(_find_socket(), command, seconds, **arguments)


def status_if_running() -> Json | None:
    with suppress(NotRunningError):
        return call("status")
    return None


def service_is_up() -> bool:
    with suppress(UserError):
        return any(ask(path, "status")["service"] for path in _live_sockets().values())
    return False


def _find_socket() -> Path:
    """The daemon on the given port; without one, the only daemon there is, or the one on the configured port."""
    live, port = _live_sockets(), options.port
    if port is None and live:
        port = configured().port if len(live) > 1 else min(live)
    if port in live:
        return live[port]
    if live:
        raise UserError(f"choose a running daemon with --port: {', '.join(map(str, sorted(live)))}")
    try:
        raise NotRunningError(f"qmlxd is not running; its last start failed: {paths.start_error_file().read_text()}")
    except OSError:
        raise NotRunningError("qmlxd is not running; start it with `qmlxctl service start` or `qmlxd serve`") from None


def ask(path: Path, command: str, seconds: float | None = 10, **arguments: Any) -> Json:
    connection = HTTPConnection("qmlxd")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.settimeout(seconds)
    try:
        connection.sock.connect(str(path))
        connection.request("POST", f"/{command}", json.dumps(arguments))
        response = connection.getresponse()
        answer: Json = json.loads(response.read())
    except (OSError, HTTPException, ValueError) as error:
        raise UserError(f"qmlxd did not answer ({error}); see `qmlxctl service logs`") from error
    finally:
        connection.close()
    if response.status != 200:
        raise UserError(answer["error"])
    return answer

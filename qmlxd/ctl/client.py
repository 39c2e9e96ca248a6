"""Talk to a running daemon over its admin socket."""

import json
import socket
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from qmlxd import paths, sockets
from qmlxd.errors import UserError
from qmlxd.request import Json


class NotRunningError(UserError):
    pass


def find_socket(port: int | None, configured_port: int) -> Path:
    """The daemon on `port`; without one, the only daemon there is, or the one on the configured port."""
    live = {int(path.stem[6:]): path for path in paths.socket_dir().glob("admin-*[0-9].sock") if sockets.answers(path)}
    if port is None and len(live) == 1:
        (port,) = live
    if path := live.get(configured_port if port is None else port):
        return path
    if live:
        raise UserError(f"daemons are running on ports {', '.join(map(str, sorted(live)))}; choose one with --port")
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

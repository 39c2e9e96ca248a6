"""qmlxd as a launchd agent of the current user."""

import os
import shutil
import subprocess
import time
from collections.abc import Container
from pathlib import Path

from qmlxd import paths
from qmlxd.ctl import client
from qmlxd.errors import UserError

LABEL = "dev.qmlxd"
_UNLOAD_SECONDS = 70  # a little over ExitTimeOut
_UNLOADING, _GONE_OR_GOING = (5, 37), (3, 36, 113)  # statuses of launchctl that others have reported


def plist_path() -> Path:
    return Path.home() / "Library/LaunchAgents" / f"{LABEL}.plist"


def stderr_path() -> Path:
    """What the interpreter or Metal says as it dies. The daemon's own log is another file."""
    return paths.log_file().with_name("stderr.log")


def _target() -> str:
    return f"gui/{os.getuid()}/{LABEL}"


def available() -> bool:
    return shutil.which("launchctl") is not None


def _launchctl(*arguments: str, tolerate: Container[int] = ()) -> int:
    if not available():
        raise UserError("there is no launchctl here: the service needs macOS; elsewhere run `qmlxd serve`")
    result = subprocess.run(["launchctl", *arguments], capture_output=True, text=True)
    if result.returncode and result.returncode not in tolerate:
        reason = " ".join((result.stderr or result.stdout).split()) or f"status {result.returncode}"
        raise UserError(f"launchctl {arguments[0]} failed: {reason}")
    return result.returncode


def loaded() -> bool:
    return _launchctl("print", _target(), tolerate=range(256)) == 0


def install(plist: bytes, key: str | None) -> None:
    stop()
    for folder in (stderr_path().parent, paths.run_dir()):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    paths.service_key_file().unlink(missing_ok=True)
    if key:
        paths.service_key_file().touch(mode=0o600)
        paths.service_key_file().write_text(key)
    plist_path().parent.mkdir(parents=True, exist_ok=True)
    plist_path().write_bytes(plist)
    plist_path().chmod(0o644)  # launchd refuses a plist that others may write
    _bootstrap()


def uninstall() -> None:
    stop()
    for path in (plist_path(), paths.service_key_file(), paths.start_error_file()):
        path.unlink(missing_ok=True)


def start(*kickstart_flags: str) -> None:
    if loaded():
        paths.start_error_file().unlink(missing_ok=True)
        _launchctl("kickstart", *kickstart_flags, _target())
    elif plist_path().exists():
        _bootstrap()
    else:
        raise UserError("the service is not installed; run `qmlxctl service install`")


def _bootstrap() -> None:
    paths.start_error_file().unlink(missing_ok=True)
    for tries_left in reversed(range(10)):
        if not _launchctl(
            "bootstrap", f"gui/{os.getuid()}", str(plist_path()), tolerate=_UNLOADING if tries_left else ()
        ):
            return
        time.sleep(1)


def stop() -> None:
    """bootout returns while the daemon is still flushing, so wait for the daemon itself."""
    if loaded():
        _launchctl("bootout", _target(), tolerate=_GONE_OR_GOING)
    deadline = time.monotonic() + _UNLOAD_SECONDS
    while client.service_is_up():
        if time.monotonic() > deadline:
            raise UserError("the service did not stop; see `qmlxctl service logs`")
        time.sleep(0.2)

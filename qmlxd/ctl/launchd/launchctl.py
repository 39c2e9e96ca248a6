"""Installs, starts and stops qmlxd as a launchd agent of the current user."""

import json
import os
import re
import shutil
import subprocess
import time
from collections.abc import Container
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from qmlxd.core.errors import UserError
from qmlxd.ctl import client
from qmlxd.ctl.launchd import installed
from qmlxd.ctl.launchd.installed import LABEL, plist_path
from qmlxd.settings import paths

_UNLOAD_SECONDS = 70  # a little over ExitTimeOut
_MAX_BOOTSTRAP_TRIES = 10
# Statuses of launchctl that others have reported.
_UNLOADING = (5, 37)
_GONE_OR_GOING = (3, 36, 113)
_NO_SCREEN_SESSION = (112, 125)


class Installation(NamedTuple):
    """What `install` writes: the plist, and the secrets that go into private files instead."""

    plist: bytes
    key: str | None
    secrets: dict[str, str]


class LaunchdJob(Enum):
    """What launchd says about the service's process."""

    NOT_LOADED = auto()
    PENDING = auto()  # loaded, and it has not run yet
    RUNNING = auto()
    EXITED = auto()


def _domain() -> str:
    return f"gui/{os.getuid()}"


def _target() -> str:
    return f"{_domain()}/{LABEL}"


def available() -> bool:
    return shutil.which("launchctl") is not None


def _launchctl(*arguments: str, tolerate: Container[int] = ()) -> subprocess.CompletedProcess[str]:
    if not available():
        raise UserError("there is no launchctl here: the service needs macOS; elsewhere run `qmlxd serve`")
    result = subprocess.run(["launchctl", *arguments], capture_output=True, text=True, errors="replace")
    if result.returncode == 0 or result.returncode in tolerate:
        return result
    reason = " ".join((result.stderr or result.stdout).split()) or f"status {result.returncode}"
    failure = f"launchctl {arguments[0]} failed ({reason})"
    if any(status == result.returncode or f": {status}:" in reason for status in _NO_SCREEN_SESSION):
        raise UserError(
            f"{failure}: a launchd agent needs its user logged in at the Mac's screen, and SSH is not enough. "
            "Log in there or by Screen Sharing, without sudo, and the service starts; automatic login keeps it so. "
            "Until then, run `qmlxd serve` in tmux"
        )
    if arguments[0] == "bootstrap":
        raise UserError(f"{failure}; check that it is allowed under Login Items in System Settings")
    raise UserError(failure)


def job() -> LaunchdJob:
    """Ask launchd about the service. Apple does not promise the form of the answer, so an unknown one means pending."""
    result = _launchctl("print", _target(), tolerate=range(256))
    if result.returncode:
        return LaunchdJob.NOT_LOADED
    if re.search(r"^\s*(pid = \d|state = running)", result.stdout, re.MULTILINE):
        return LaunchdJob.RUNNING
    if re.search(r"^\s*(last exit code = \d|last terminating signal = )", result.stdout, re.MULTILINE):
        return LaunchdJob.EXITED
    return LaunchdJob.PENDING


def install(installation: Installation) -> None:
    """Replace any installed service, and start the new one."""
    stop()
    _remove_private_files()
    for folder in (paths.stderr_file().parent, paths.run_dir()):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if installation.key:
        _write_private(paths.service_key_file(), installation.key)
    if installation.secrets:
        _write_private(paths.service_secrets_file(), json.dumps(installation.secrets))
    _write_plist(installation.plist)
    _bootstrap()


def update(service: installed.Installed, plist: bytes, new_key: str | None) -> None:
    """Restart the service from a new plist, which launchd reads only at a bootstrap. Its private files stay."""
    stop()
    service.stderr_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with installed.folders_of(service):
        paths.start_error_file().unlink(missing_ok=True)
        if new_key:
            paths.run_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
            paths.service_key_file().unlink(missing_ok=True)
            _write_private(paths.service_key_file(), new_key)
    _write_plist(plist)
    _bootstrap()


def _write_plist(plist: bytes) -> None:
    """Replace the plist whole or not at all: it holds the only copy of the user's flags."""
    draft = plist_path().with_suffix(".draft")
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(plist)
        draft.chmod(0o644)  # launchd refuses a plist that others may write
        draft.replace(plist_path())
    except OSError as error:
        raise UserError(f"cannot write {plist_path()}: {error.strerror}") from error


def _write_private(path: Path, text: str) -> None:
    path.touch(mode=0o600, exist_ok=False)
    path.write_text(text)


def _remove_private_files() -> None:
    """Remove the key, the secrets and the start error, from the installed service's folders and this shell's."""
    for service in (installed.read(), None):
        with installed.folders_of(service):
            for path in (paths.service_key_file(), paths.service_secrets_file(), paths.start_error_file()):
                path.unlink(missing_ok=True)


def uninstall() -> None:
    stop()
    _remove_private_files()
    plist_path().unlink(missing_ok=True)


def start(restart: bool) -> None:
    """Start the service. With `restart`, a daemon that is running is replaced."""
    loaded = job() is not LaunchdJob.NOT_LOADED
    if not loaded and not plist_path().exists():
        raise UserError("the service is not installed; run `qmlxctl service install`")
    with installed.folders_of(installed.read()):
        paths.start_error_file().unlink(missing_ok=True)
    if not loaded:
        _bootstrap()
    elif restart:
        _launchctl("kickstart", "-k", _target())
    else:
        _launchctl("kickstart", _target())


def _bootstrap() -> None:
    """Load the plist, with retries: just after a bootout, launchd may still be unloading the old job."""
    arguments = ("bootstrap", _domain(), str(plist_path()))
    for _ in range(_MAX_BOOTSTRAP_TRIES - 1):
        if _launchctl(*arguments, tolerate=_UNLOADING).returncode == 0:
            return
        time.sleep(1)
    _launchctl(*arguments)


def stop() -> None:
    """Unload the service, and wait for the daemon itself: bootout returns while it is still flushing."""
    if job() is not LaunchdJob.NOT_LOADED:
        _launchctl("bootout", _target(), tolerate=_GONE_OR_GOING)
    deadline = time.monotonic() + _UNLOAD_SECONDS
    while client.service_pid():
        if time.monotonic() > deadline:
            raise UserError("the service did not stop; see `qmlxctl service logs`")
        time.sleep(0.2)

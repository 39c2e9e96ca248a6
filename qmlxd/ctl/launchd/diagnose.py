"""Explains why the service did not come up, and what to do about it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import qmlxd
from qmlxd.core.errors import UserError
from qmlxd.ctl.launchd import installed
from qmlxd.ctl.launchd.installed import Installed
from qmlxd.settings import paths
from qmlxd.util import stderr_log

# macOS keeps these from a program that the user has not allowed in. A terminal is allowed; a launchd agent is not.
_PROTECTED = ("Documents", "Desktop", "Downloads", "Library/Mobile Documents", "Library/CloudStorage")
_TAIL_BYTES = 8192


class ProtectedPath(NamedTuple):
    """A path that the service needs, in a folder that macOS keeps from launchd agents."""

    path: Path
    folder: str  # as the user knows it


def protected_paths(service: Installed) -> list[ProtectedPath]:
    """Return the first path that the service needs in each protected folder."""
    needed = _needed_paths(service)
    found = []
    for name in _PROTECTED:
        inside = [path for path in needed if _is_inside(path, Path.home() / name)]
        if inside:
            found.append(ProtectedPath(inside[0], f"~/{name}"))
    return found


def _needed_paths(service: Installed) -> list[Path]:
    program = Path(service.program)
    # A virtual environment's python is a link, and both its folder and its target are read.
    needed = [program.parent, program, Path(qmlxd.__file__).parent]
    values = [*service.arguments, *service.variables.values()]
    with installed.folders_of(service):
        needed += [paths.config_file(), paths.run_dir(), paths.log_file()]
        with suppress(UserError):  # the service reports a bad setting itself
            chosen = service.settings()
            values += [chosen.model, str(chosen.cache_path)]
    return needed + [Path(value) for value in values if value.startswith("/")]


def _is_inside(path: Path, folder: Path) -> bool:
    """Return whether a path is in a folder, as written or through its links. A Mac's disk ignores case."""
    for spell in (os.path.abspath, os.path.realpath):
        if Path(spell(path).casefold()).is_relative_to(spell(folder).casefold()):
            return True
    return False


def stderr_size(stderr_file: Path) -> int:
    try:
        return stderr_file.stat().st_size
    except OSError:
        return 0


def last_error_line(stderr_file: Path, since: int) -> str:
    """Return the last line after offset `since` that names an error, or else the last line."""
    try:
        with stderr_file.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            if size < since:  # the daemon has trimmed it
                since = stderr_log.KEPT_BYTES
            file.seek(max(since, size - _TAIL_BYTES))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        return ""
    # An interpreter that cannot start ends with a dump of its threads, which says nothing.
    errors = [line for line in lines if "error" in line.lower()]
    written = errors or [line for line in lines if line.strip()]
    return written[-1].strip() if written else ""


def explain(service: Installed, stderr_since: int = 0) -> str:
    """Say why the service is not up. `stderr_since` is the size of its stderr file before this start."""
    with installed.folders_of(service):
        refusal = paths.start_error_file().read_text() if paths.start_error_file().exists() else ""
    stderr_file = service.stderr_file
    last_line = last_error_line(stderr_file, stderr_since)
    sentences = []
    if refusal:
        sentences.append(f"{refusal}.")
    elif last_line:
        sentences.append(f"its last error in {stderr_file} is: {last_line}.")
    else:
        sentences.append(f"it opened no admin socket, and wrote nothing to {stderr_file}.")
    protected = protected_paths(service)
    for path, folder in protected:
        sentences.append(f"{path} is in {folder}, which macOS does not let a launchd agent read.")
    if protected:
        python = os.path.realpath(service.program)
        sentences.append(
            "Move it elsewhere, such as ~/qmlxd (in a moved clone, delete .venv), and install again; "
            f"or give {python} Full Disk Access in System Settings."
        )
    elif not Path(service.program).exists():
        sentences.append(f"{service.program} is gone: run `qmlxctl service restart`.")
    elif not refusal:
        sentences.append("Run `qmlxd serve` with the same flags to see why, or read `qmlxctl service logs`.")
    return " ".join(sentences)

"""Removes the service, and on request the files that qmlxd has written."""

import fcntl
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress

import typer

from qmlxd.core.errors import UserError, printable
from qmlxd.core.units import format_bytes
from qmlxd.ctl import client
from qmlxd.ctl.launchd import installed, launchctl
from qmlxd.ctl.output import warn
from qmlxd.ctl.uninstall import own_files
from qmlxd.ctl.uninstall.own_files import Group
from qmlxd.ctl.uninstall.remains import Remains
from qmlxd.daemon import sockets
from qmlxd.settings import paths
from qmlxd.store.disk.folder import LOCK_FILE

_EXIT_SECONDS = 10  # a stopped service's process outlives its socket
_POLL_SECONDS = 0.1


class _InUseError(UserError):
    def __init__(self, folder: object) -> None:
        super().__init__(f"nothing is removed, because a running qmlxd uses {folder}; stop it, and run this again")


def uninstall() -> None:
    """Remove the service, and say what remains."""
    remains = Remains(installed.read())
    _remove_service()
    groups = remains.groups()
    if _has_files(groups):
        _print_files("These files remain", groups)
        print(printable(f"To remove them: {remains.purge_command()}"))
    for problem in remains.unreadable:
        warn(problem)
    _print_list("Also kept:", remains.describe_kept())


def purge(yes: bool) -> None:
    """Ask, and then remove the service and qmlxd's files. If the answer is no, the service stays too."""
    remains = Remains(installed.read())
    _refuse_beside_a_foreground_daemon(remains)
    groups = remains.groups()
    if _has_files(groups):
        _print_files("This removes", groups)
    _print_list("It keeps every other file, and:", remains.describe_kept())
    if _has_files(groups) and not yes:
        if not sys.stdin.isatty():
            raise UserError("nothing is removed, because there is no terminal to ask on; add --yes")
        typer.confirm("Uninstall, and remove those files?", abort=True)

    if launchctl.available():
        launchctl.stop()
    with _lock_out_daemons(remains):
        _remove_service()
        groups = remains.groups()  # again, since the daemon has written more as it stopped
        num_bytes = sum(group.num_bytes for group in groups)
        failures = [*remains.unreadable, *map(str, own_files.delete(groups, remains.own_folders))]
    if failures:
        raise UserError(f"some files remain: {failures[0]}. Mend that, and run: {remains.purge_command()}")
    print(f"Removed {format_bytes(num_bytes)}." if _has_files(groups) else "There are no files to remove.")


def _remove_service() -> None:
    was_installed = installed.plist_path().exists()
    if was_installed or launchctl.available():
        launchctl.uninstall()
    print("Uninstalled the service." if was_installed else "No service is installed.")


def _refuse_beside_a_foreground_daemon(remains: Remains) -> None:
    """Refuse before the service is stopped in vain. Even with a cache of its own, such a daemon writes the history."""
    with installed.folders_of(remains.service):
        for socket in filter(sockets.answers, paths.socket_dir().glob("admin-*.sock")):
            if not client.ask(socket, "status")["service"]:
                raise _InUseError(paths.history_file().parent)


def _lock_out_daemons(remains: Remains) -> ExitStack:
    """Take the caches' locks, once the service has ended. Raises UserError if another daemon uses these folders."""
    deadline = time.monotonic() + (_EXIT_SECONDS if remains.service else 0)
    while True:
        try:
            return _try_to_lock(remains)
        except _InUseError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(_POLL_SECONDS)


def _try_to_lock(remains: Remains) -> ExitStack:
    with installed.folders_of(remains.service):
        if sockets.announced_ports():
            raise _InUseError(paths.history_file().parent)
    with ExitStack() as locks:
        for root in remains.caches:
            with suppress(FileNotFoundError, NotADirectoryError):  # then no daemon has it
                lock = locks.enter_context((root / LOCK_FILE).open("rb"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError as error:
                    raise _InUseError(root) from error
        return locks.pop_all()


def _has_files(groups: list[Group]) -> bool:
    return any(group.files for group in groups)


def _print_files(title: str, groups: list[Group]) -> None:
    sizes = [(group, group.num_bytes) for group in groups if group.files]
    total = format_bytes(sum(size for _, size in sizes))
    lines = [f"{format_bytes(size):>10}  {group.kind}, in {group.folder}" for group, size in sizes]
    _print_list(f"{title}, {total} in all:", lines)


def _print_list(title: str, lines: Iterable[str]) -> None:
    if indented := [f"  {printable(line)}" for line in lines]:
        print(title, *indented, sep="\n", flush=True)

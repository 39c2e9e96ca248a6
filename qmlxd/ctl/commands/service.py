"""`qmlxctl service`."""

import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from qmlxd.core.errors import UserError, printable
from qmlxd.core.monitoring.status import Status
from qmlxd.ctl import client, wait
from qmlxd.ctl.launchd import diagnose, installed, keys, launchctl, outdated
from qmlxd.ctl.output import AsJson, note, warn
from qmlxd.settings import paths

app = typer.Typer(no_args_is_help=True, help="Run qmlxd as a launchd agent.")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def install(
    context: typer.Context, dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plist.")] = False
) -> None:
    """Install and start the service. Takes MODEL and the flags of `qmlxd serve`."""
    from qmlxd.ctl.launchd import plist

    given = {"--config": client.options.config, "--port": client.options.port}
    own_options = [f"{flag}={value}" for flag, value in given.items() if value is not None]
    installation = plist.prepare([*own_options, *context.args])
    if installation.key:
        note(f"The API key goes into {paths.service_key_file()}, not the plist.")
    if installation.secrets:
        note(f"Kept out of the plist, in {paths.service_secrets_file()}: {', '.join(sorted(installation.secrets))}.")
    if dry_run:
        sys.stdout.buffer.write(installation.plist)
        return
    is_first = not installed.plist_path().exists()
    had_key = keys.service_has_key()
    stderr_since = diagnose.stderr_size(paths.stderr_file())
    launchctl.install(installation)
    status = wait.for_service(stderr_since)
    print(f"Installed {printable(installed.plist_path())}.")
    _report_start(status)
    if had_key and not status.api_key:
        warn("the service had an API key and now has none; to keep one, install again with QMLXD_API_KEY set")
    if is_first:
        _name_larger_models(status)


def _name_larger_models(status: Status) -> None:
    """Tell a user who has not chosen a model what else would fit."""
    from qmlxd.ctl.models.recommended import larger_than_the_default

    if larger := larger_than_the_default(status):
        print(f"This Mac has room for larger models than the default: {', '.join(larger)}.")
        print("`qmlxctl models --recommended` compares them, and `qmlxctl pull NAME` fetches one.")


@app.command()
def uninstall(
    purge: Annotated[bool, typer.Option("--purge", help="Also remove the files that qmlxd has written.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Stop the service and remove it, and say what remains.

    --purge asks, and then removes checkpoints, stored responses and documents, the history, the logs and the files that
    `connect` wrote for agents. The config, the models, the record of pulls and every other file stay.
    With no service installed, it goes by this shell's settings.
    """
    from qmlxd.ctl.uninstall import uninstall

    if purge:
        uninstall.purge(yes)
    else:
        uninstall.uninstall()


@app.command()
def start() -> None:
    """Start the installed service."""
    _start(restart=False)


@app.command()
def stop() -> None:
    """Stop it until the next start or login."""
    launchctl.stop()
    print("Stopped.")


@app.command()
def restart() -> None:
    """Restart it, to take up an upgrade or a changed config file. Its flags, variables and key stay."""
    _start(restart=True)


def _start(restart: bool) -> None:
    service = installed.read()
    stderr_since = diagnose.stderr_size(service.stderr_file) if service else 0
    running_pid = client.service_pid()
    replaced_pid = running_pid if restart else None
    if service and not outdated.runs_this_qmlxd(service) and (restart or not running_pid):
        outdated.update(service)
    else:
        launchctl.start(restart)
    status = wait.for_service(stderr_since, replaced_pid)
    _report_start(status)


def _report_start(status: Status) -> None:
    outlook = "It is ready." if status.state == "ready" else "`qmlxctl status` says when it is ready."
    print(f"launchd is running qmlxd on port {status.port}. {outlook}")


@app.command()
def logs(
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, help="How many to start with.")] = 40,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new ones.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print the end of the daemon's log."""
    from qmlxd.ctl.views.common import console
    from qmlxd.ctl.views.logs import log_line

    service = installed.here()
    stderr_file = service.stderr_file if service else paths.stderr_file()
    with installed.folders_of(service):
        path = paths.log_file()
    if stderr_file.exists() and stderr_file.stat().st_size:
        note(f"Downloads and crashes are reported in {stderr_file}.")
    if not path.exists():
        raise UserError(f"there is no log at {path} yet")
    for text in _tail(path, lines, follow):
        if as_json:
            print(text, flush=True)
        else:
            console.print(log_line(text), soft_wrap=True)


def _tail(path: Path, first_lines: int, follow: bool) -> Iterator[str]:
    """Yield the last lines of a file, and with `follow` each new one, also after the file is rotated."""
    position = 0
    inode = None
    while True:
        with suppress(FileNotFoundError), path.open("rb") as file:  # it may be rotating
            if path.stat().st_ino == inode:
                file.seek(position)
            limit = first_lines if inode is None else None
            for line in deque(file, limit):
                yield line.decode(errors="replace").rstrip("\n")
            position = file.tell()
            inode = path.stat().st_ino
        if not follow:
            return
        time.sleep(0.3)

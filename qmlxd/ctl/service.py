"""`qmlxctl service`."""

import sys
import time
from collections import deque
from contextlib import suppress
from typing import Annotated

import typer

from qmlxd import paths
from qmlxd.ctl import client, launchd
from qmlxd.ctl.output import AsJson
from qmlxd.errors import UserError, printable

app = typer.Typer(no_args_is_help=True, help="Run qmlxd as a launchd agent.")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def install(
    context: typer.Context, dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plist.")] = False
) -> None:
    """Install and start the service. Takes MODEL and the flags of `qmlxd serve`."""
    from qmlxd.ctl import plist

    given = {"--config": client.options.config, "--port": client.options.port}
    data, key = plist.prepare(
        [*(f"{flag}={value}" for flag, value in given.items() if value is not None), *context.args]
    )
    if key:
        print(f"The API key goes into {printable(paths.service_key_file())}, not the plist.", file=sys.stderr)
    if dry_run:
        sys.stdout.buffer.write(data)
        return
    launchd.install(data, key)
    print(f"Installed {printable(launchd.plist_path())}.")
    _report_start()


@app.command()
def uninstall() -> None:
    """Stop the service and remove it. The cache stays."""
    launchd.uninstall()
    print("Uninstalled. The cache is kept.")


@app.command()
def start() -> None:
    """Start the installed service."""
    launchd.start()
    _report_start()


@app.command()
def stop() -> None:
    """Stop it until the next start or login."""
    launchd.stop()
    print("Stopped.")


@app.command()
def restart() -> None:
    """Restart it, to take up a changed config file."""
    launchd.start("-k")
    _report_start()


def _wait_for_daemon(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not client.service_is_up() and not paths.start_error_file().exists() and time.monotonic() < deadline:
        time.sleep(0.1)


def _report_start() -> None:
    _wait_for_daemon(2)
    if paths.start_error_file().exists():
        raise UserError(f"qmlxd could not start: {paths.start_error_file().read_text()}")
    print("launchd is running qmlxd. `qmlxctl status` says when it is ready.")


def wait_if_starting() -> None:
    """Just after an install, the daemon may not have opened its socket yet."""
    if launchd.plist_path().exists() and launchd.available() and not client.status_if_running() and launchd.loaded():
        _wait_for_daemon(30)


@app.command()
def logs(
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, help="How many to start with.")] = 40,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new ones.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print the end of the daemon's log."""
    from qmlxd.ctl import views

    path, position, inode = paths.log_file(), 0, 0
    if launchd.stderr_path().exists() and launchd.stderr_path().stat().st_size:
        print(f"Downloads and crashes are reported in {printable(launchd.stderr_path())}.", file=sys.stderr)
    if not path.exists():
        raise UserError(f"there is no log at {path} yet")
    while True:
        with suppress(FileNotFoundError), path.open("rb") as file:  # it may be rotating
            file.seek(position if path.stat().st_ino == inode else 0)
            for line in deque(file, None if inode else lines):
                text = line.decode(errors="replace").rstrip("\n")
                if as_json:
                    print(text, flush=True)
                else:
                    views.console.print(views.log_line(text), soft_wrap=True)
            position, inode = file.tell(), path.stat().st_ino
        if not follow:
            return
        time.sleep(0.3)

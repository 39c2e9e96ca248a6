"""The `qmlxctl` command."""

import json
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console, RenderableType
from rich.live import Live

from qmlxd import paths, settings
from qmlxd.ctl import client, connect, views
from qmlxd.errors import UserError
from qmlxd.request import Json
from qmlxd.units import parse_bytes

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
cache_app = typer.Typer(no_args_is_help=True, help="Look at or clean the cache, with the daemon running or stopped.")
service_app = typer.Typer(no_args_is_help=True, help="Run qmlxd as a launchd agent.")
app.add_typer(cache_app, name="cache")
app.add_typer(service_app, name="service")
console = Console(highlight=False, markup=False, emoji=False)

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
CacheDir = Annotated[str | None, typer.Option(help="The cache folder, if it is not the configured one.")]
ConfigFile = Annotated[str | None, typer.Option(help="The config file, if it is not the default one.")]


@dataclass
class _Options:
    port: int | None = None
    config: str | None = None


options = _Options()


@app.callback()
def _options(
    port: Annotated[int | None, typer.Option(help="Which daemon, when several run.")] = None, config: ConfigFile = None
) -> None:
    """Operate a qmlxd daemon."""
    options.port, options.config = port, config


def _ask(command: str, seconds: float | None = 10, **arguments: Any) -> Json:
    configured = settings.Settings().port
    with suppress(UserError):  # a broken config file must not hide a running daemon
        configured = settings.load({}, options.config).port
    return client.ask(client.find_socket(options.port, configured), command, seconds, **arguments)


def _status_if_running() -> Json | None:
    with suppress(client.NotRunningError):
        return _ask("status")
    return None


def _show(report: Json, as_json: bool, view: Callable[[Json], RenderableType]) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        console.print(view(report))


@app.command()
def status(as_json: AsJson = False) -> None:
    """The model, the running job, the queue and the cache."""
    _show(_ask("status"), as_json, views.status)


@app.command()
def top(as_json: AsJson = False) -> None:
    """The status, live, with tokens restored against computed. In a pipe it prints once."""
    report = _ask("status")
    if as_json or not console.is_terminal:
        _show(report, as_json, lambda report: views.top(report, console.width))
        return
    with suppress(KeyboardInterrupt), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(views.top(report, console.width), refresh=True)
            time.sleep(1)
            report = _ask("status")


@app.command()
def sessions(as_json: AsJson = False) -> None:
    """Each session's context, reuse, GPU share and bytes, and whether its next turn is warm."""
    _show(_ask("sessions"), as_json, views.sessions)


@app.command()
def why(id: Annotated[str | None, typer.Argument(help="A request's id.")] = None, as_json: AsJson = False) -> None:
    """Why the latest miss, or one request, was computed instead of restored."""
    _show(_ask("why", id=id), as_json, views.why)


@app.command()
def cancel(
    id: Annotated[str, typer.Argument(help="A request's id, or the start of it.")], as_json: AsJson = False
) -> None:
    """Stop a request. The prefill done so far is kept."""
    _show(_ask("cancel", id=id), as_json, lambda report: f"Cancelled {report['id']}.")


@app.command("connect")
def connect_client(
    name: Annotated[str, typer.Argument(metavar="CLIENT", help=", ".join(connect.CLIENTS))], as_json: AsJson = False
) -> None:
    """Print an agent's set-up for this daemon. Only the set-up goes to standard output."""
    name = "claude-code" if name.lower() in ("claude", "claude code") else name.lower()
    if name not in connect.CLIENTS:
        raise UserError(f"unknown client {name!r}; choose one of {', '.join(connect.CLIENTS)}")
    if (report := _ask("status"))["state"] == "loading":
        print("Waiting for the model to load...", file=sys.stderr)
    while report["state"] == "loading":
        time.sleep(0.5)
        report = _ask("status")
    setup = connect.setup(name, connect.target(report))
    if not as_json:
        key = ", with the daemon's key in QMLXD_API_KEY" if setup["needs_key"] else ""
        where = f"Merge this into {setup['file']}" if setup["file"] else "Run this in your shell"
        print(f"# {where}{key}. Then run: {setup['run']}", file=sys.stderr)
    print(json.dumps(setup, indent=2) if as_json else setup["text"])


@app.command()
def doctor(
    check_restore: Annotated[bool, typer.Option("--check-restore", help="Also run the model.")] = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Check the config, the service, the disk and the model. Exits 1 if a check fails."""
    from qmlxd.ctl.doctor import examine

    found = list(examine(config or options.config, _status_if_running(), check_restore, lambda: _ask("check", None)))
    _show({"findings": [finding._asdict() for finding in found]}, as_json, views.findings)
    raise typer.Exit(any(finding.status == "fail" for finding in found))


def _maintain(cache_dir: str | None, action: str, *arguments: Any) -> Json:
    """Through the daemon when it holds the folder, and else on the folder itself."""
    running = _status_if_running()
    if running and (not cache_dir or Path(cache_dir).resolve() == Path(running["cache"]["folder"]).resolve()):
        return _ask("cache", None, action=action, arguments=arguments)
    # numpy and structlog would slow every other command down.
    from qmlxd.store.folder import Folder
    from qmlxd.store.maintenance import Maintenance
    from qmlxd.telemetry import log

    root = settings.load({"cache_dir": cache_dir}, options.config).cache_path
    if cache_dir and not (root / "qmlxd.lock").exists():
        raise UserError(f"{root} is not a qmlxd cache folder")
    log.configure(None, to_stderr=False)
    return Maintenance(Folder(root)).run(action, list(arguments))


@cache_app.command("ls")
def cache_ls(cache_dir: CacheDir = None, as_json: AsJson = False) -> None:
    """List each model's tree and its sessions."""
    _show(_maintain(cache_dir, "ls"), as_json, views.cache)


@cache_app.command("verify")
def cache_verify(cache_dir: CacheDir = None, as_json: AsJson = False) -> None:
    """Read every record, and set the damaged ones aside. Exits 1 if there were any."""
    report = _maintain(cache_dir, "verify")
    _show(report, as_json, views.verified)
    raise typer.Exit(bool(report["bad"]))


@cache_app.command("prune")
def cache_prune(
    max_bytes: Annotated[str | None, typer.Option(metavar="SIZE", help="Then evict down to this size.")] = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Remove what no next turn needs; with the daemon running, other models' trees too."""
    try:
        size = None if max_bytes is None else parse_bytes(max_bytes)
    except ValueError as error:
        raise UserError(f"--max-bytes: {error}") from error
    _show(_maintain(cache_dir, "prune", size), as_json, views.freed)


@cache_app.command("clear")
def cache_clear(
    session: Annotated[str | None, typer.Option(help="Forget only this session.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Remove every checkpoint, or one session's text."""
    if session is None and not yes and sys.stdin.isatty():
        typer.confirm("Remove every checkpoint?", abort=True)
    _show(
        _maintain(cache_dir, "clear") if session is None else _maintain(cache_dir, "forget", session),
        as_json,
        views.freed,
    )


@service_app.command("install", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def service_install(
    context: typer.Context, dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plist.")] = False
) -> None:
    """Install and start the service. Takes MODEL and the flags of `qmlxd serve`."""
    from qmlxd.ctl import launchd

    given = {"--config": options.config, "--port": options.port}
    plist = launchd.make_plist([*(f"{flag}={value}" for flag, value in given.items() if value), *context.args])
    if dry_run:
        sys.stdout.buffer.write(plist)
        return
    launchd.install(plist)
    console.print(views.plain(f"Installed {launchd.plist_path()}."))
    _report_start()


def _report_start() -> None:
    """Wait a moment, so that the next command finds the daemon, and a bad setting is reported here."""
    for _ in range(30):
        with suppress(UserError):
            console.print(f"qmlxd is {_ask('status')['state']}. `qmlxctl status` follows it.")
            return
        if paths.start_error_file().exists():
            raise UserError(f"qmlxd could not start: {paths.start_error_file().read_text()}")
        time.sleep(0.1)
    console.print("launchd has the service. `qmlxctl status` says when it is up.")


def _add_service_command(name: str, help: str, done: str | None) -> None:
    @service_app.command(name, help=help)
    def command() -> None:
        from qmlxd.ctl import launchd

        getattr(launchd, name)()
        console.print(done) if done else _report_start()


_add_service_command("uninstall", "Stop the service and remove it. The cache stays.", "Uninstalled. The cache is kept.")
_add_service_command("start", "Start the installed service.", None)
_add_service_command("stop", "Stop it until the next start or login.", "Stopped.")
_add_service_command("restart", "Restart it, to take up a changed config file.", None)


@service_app.command("logs")
def service_logs(
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, help="How many to start with.")] = 40,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new ones.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print the end of the daemon's log."""
    path, position, inode = paths.log_file(), 0, 0
    if not path.exists():
        raise UserError(f"there is no log at {path} yet")
    while True:
        with suppress(FileNotFoundError), path.open("rb") as file:  # it may be rotating
            file.seek(position if path.stat().st_ino == inode else 0)
            for line in deque(file, None if inode else lines):
                text = line.decode(errors="replace").rstrip("\n")
                print(text, flush=True) if as_json else console.print(views.log_line(text), soft_wrap=True)
            position, inode = file.tell(), path.stat().st_ino
        if not follow:
            return
        time.sleep(0.3)


def main() -> None:
    try:
        app()
    except (UserError, OSError) as error:
        print(f"qmlxctl: {views.plain(error)}", file=sys.stderr)
        sys.exit(1)

"""`qmlxctl cache`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from qmlxd.ctl import client
from qmlxd.ctl.output import AsJson, show
from qmlxd.errors import UserError
from qmlxd.units import parse_bytes

app = typer.Typer(no_args_is_help=True, help="Look at or clean the cache, with the daemon running or stopped.")
CacheDir = Annotated[str | None, typer.Option(help="The cache folder, if it is not the daemon's.")]


def _maintain(cache_dir: str | None, action: str, *arguments: Any) -> client.Json:
    """Through the daemon when it holds the folder, and else on the folder itself."""
    running = client.status_if_running()
    if cache_dir:
        root = Path(cache_dir).expanduser()
    else:
        root = (
            Path(running["cache"]["folder"])
            if running and not client.options.config
            else client.configured().cache_path
        )
    if running and root.resolve() == Path(running["cache"]["folder"]).resolve():
        return client.call("cache", None, action=action, arguments=arguments)
    if cache_dir and not (root / "qmlxd.lock").exists():
        raise UserError(f"{root} is not a qmlxd cache folder")
    # numpy and structlog would slow every other command down.
    from qmlxd.store.folder import Folder
    from qmlxd.store.maintenance import Maintenance
    from qmlxd.telemetry import log

    log.configure(None, to_stderr=False)
    return Maintenance(Folder(root)).run(action, list(arguments))


@app.command()
def ls(cache_dir: CacheDir = None, as_json: AsJson = False) -> None:
    """List each model's tree and its sessions."""
    show(_maintain(cache_dir, "ls"), as_json, "cache")


@app.command()
def verify(cache_dir: CacheDir = None, as_json: AsJson = False) -> None:
    """Read every record, and set the damaged ones aside. Exits 1 if there were any."""
    show(report := _maintain(cache_dir, "verify"), as_json, "verified")
    raise typer.Exit(bool(report["bad"]))


@app.command()
def prune(
    max_bytes: Annotated[str | None, typer.Option(metavar="SIZE", help="Then evict down to this size.")] = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Remove what no next turn needs; with the daemon running, other models' trees too."""
    try:
        size = None if max_bytes is None else parse_bytes(max_bytes)
    except ValueError as error:
        raise UserError(f"--max-bytes: {error}") from error
    show(_maintain(cache_dir, "prune", size), as_json, "freed")


@app.command()
def clear(
    session: Annotated[str | None, typer.Option(help="Forget only this session.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Remove every checkpoint, or one session's text."""
    if session is None and not yes and sys.stdin.isatty():
        typer.confirm("Remove every checkpoint?", abort=True)
    show(
        _maintain(cache_dir, "clear") if session is None else _maintain(cache_dir, "forget", session), as_json, "freed"
    )

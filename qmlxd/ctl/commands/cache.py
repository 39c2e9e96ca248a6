"""`qmlxctl cache`."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from qmlxd.core.errors import UserError
from qmlxd.core.request import Json
from qmlxd.core.units import parse_bytes, parse_duration
from qmlxd.ctl import client
from qmlxd.ctl.launchd import installed
from qmlxd.ctl.output import AsJson, show
from qmlxd.settings import paths
from qmlxd.util.system import volumes

app = typer.Typer(no_args_is_help=True, help="Look at or clean the cache, with the daemon running or stopped.")
CacheDir = Annotated[str | None, typer.Option(help="The cache folder, if it is not the daemon's.")]


def maintain(cache_dir: str | None, action: str, *arguments: Any) -> Json:
    """Run a cache action through the daemon if it holds the folder, and else on the folder itself."""
    running = client.status_if_running()
    if cache_dir:
        root = Path(cache_dir).expanduser()
    elif running and not client.options.config:
        root = Path(running.cache.folder)
    else:
        root = client.configured().cache_path
    if running and root.resolve() == Path(running.cache.folder).resolve():
        return client.call("cache", None, action=action, arguments=arguments)
    if cache_dir and not (root / "qmlxd.lock").exists():
        raise UserError(f"{root} is not a qmlxd cache folder")
    return _maintain_stopped(root, action, *arguments)


def _maintain_stopped(root: Path, action: str, *arguments: Any) -> Json:
    """Run a cache action with no daemon. `ls` and a dry run take no lock, so they work beside another command."""
    # numpy and structlog would slow every other command down.
    from qmlxd.store.admin import listing
    from qmlxd.store.admin.maintenance import Maintenance
    from qmlxd.store.admin.prune import PrunePlan
    from qmlxd.store.disk.folder import Folder
    from qmlxd.telemetry import log

    log.configure(None, to_stderr=False)
    volumes.probe_volume(root)
    if action == "ls":
        return listing.ls(root, ())
    if action == "preview":
        return PrunePlan(root, (), *arguments).report(dry_run=True)
    maintenance = Maintenance(Folder(root))
    if action in ("clear", "forget"):
        with client.folders_of_the_last_daemon():
            paths.images_file().unlink(missing_ok=True)
    if action == "forget":
        return maintenance.forget(arguments[0], partial(_forget_history_and_settings, root))
    return maintenance.run(action, list(arguments))


def _forget_history_and_settings(root: Path, session: str) -> bool:
    from qmlxd.store.admin.session_settings import SessionSettings

    had_a_setting = SessionSettings(root).forget(session)
    with client.history() as history:
        return history.forget(session) or had_a_setting


def _parsed(flag: str, text: str | None, parse: Callable[[str], float]) -> float | None:
    if text is None:
        return None
    try:
        return parse(text)
    except ValueError as error:
        raise UserError(f"{flag}: {error}") from error


@app.command()
def ls(cache_dir: CacheDir = None, as_json: AsJson = False) -> None:
    """List each model's tree and its sessions."""
    report = maintain(cache_dir, "ls")
    show(report | {"max_bytes": _cap(Path(report["folder"]))}, as_json, "cache:cache")


def _cap(root: Path) -> int | None:
    """Return a folder's cap in the running daemon, or at the next start. 0 is none, and None is not known."""
    from qmlxd.store.admin import listing

    running = client.status_if_running()
    if running and root.resolve() == Path(running.cache.folder).resolve():
        return listing.cap_in_force(running.cache)
    service = None if client.options.config else installed.here()
    with suppress(UserError):  # a bad setting must not hide the listing
        chosen = service.settings() if service else client.configured()
        return listing.cap_in_force(listing.unmeasured_status(root, chosen.cache_max_bytes, chosen.kv_precision))
    return None


@app.command()
def verify(cache_dir: CacheDir = None, as_json: AsJson = False) -> None:
    """Read every record, and set the damaged ones aside. Exits 1 if there were any."""
    report = maintain(cache_dir, "verify")
    show(report, as_json, "cache:verified")
    raise typer.Exit(bool(report["bad"]))


@app.command()
def prune(
    max_bytes: Annotated[str | None, typer.Option(metavar="SIZE", help="Then evict down to this size.")] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Remove only conversations unused for this long: 12h, 7d, 2w.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would go, and change nothing.")] = False,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Remove what no next turn needs; with the daemon running, unconfigured models' unpinned checkpoints too."""
    size = _parsed("--max-bytes", max_bytes, parse_bytes)
    seconds = _parsed("--older-than", older_than, parse_duration)
    action = "preview" if dry_run else "prune"
    report = maintain(cache_dir, action, size, seconds)
    show(report, as_json, "cache:pruned")


@app.command()
def clear(
    session: Annotated[str | None, typer.Option(help="Forget only this session.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Remove every checkpoint, or one session's text, figures, pin and priority. Fails if an open request keeps any."""
    if session is None:
        if not yes and sys.stdin.isatty():
            typer.confirm("Remove every checkpoint?", abort=True)
        report = maintain(cache_dir, "clear")
    else:
        report = maintain(cache_dir, "forget", session)
    show(report, as_json, "cache:freed")

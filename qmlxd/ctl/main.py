"""The `qmlxctl` command."""

import json
import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from qmlxd.ctl import cache, client, connect, service
from qmlxd.ctl.output import AsJson, show
from qmlxd.errors import UserError, printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(cache.app, name="cache")
app.add_typer(service.app, name="service")


@app.callback()
def _options(
    port: Annotated[int | None, typer.Option(help="Which daemon, when several run.")] = None,
    config: Annotated[str | None, typer.Option(help="The config file, if it is not the default one.")] = None,
) -> None:
    """Operate a qmlxd daemon."""
    client.options.port, client.options.config = port, config


@app.command()
def status(as_json: AsJson = False) -> None:
    """The model, the running job, the queue and the cache."""
    show(client.call("status"), as_json, "status")


@app.command()
def top(as_json: AsJson = False) -> None:
    """The status, live, with tokens restored against computed. In a pipe it prints once."""
    report = client.call("status")
    if as_json or not sys.stdout.isatty():
        show(report, as_json, "top")
        return
    from rich.live import Live

    from qmlxd.ctl import views

    with suppress(KeyboardInterrupt), Live(console=views.console, screen=True, auto_refresh=False) as live:
        while True:
            try:
                live.update(views.top(client.call("status")), refresh=True)
            except UserError as error:  # it may be restarting
                live.update(views.plain(error), refresh=True)
            time.sleep(1)


@app.command()
def sessions(as_json: AsJson = False) -> None:
    """Each session's context, reuse, GPU share and bytes, and whether its next turn is warm."""
    show(client.call("sessions"), as_json, "sessions")


@app.command()
def why(id: Annotated[str | None, typer.Argument(help="A request's id.")] = None, as_json: AsJson = False) -> None:
    """Why the latest miss, or one request, was computed instead of restored."""
    show(client.call("why", id=id), as_json, "why")


@app.command()
def cancel(id: Annotated[str, typer.Argument(help="A request's id, or part of it.")], as_json: AsJson = False) -> None:
    """Stop a request. The prefill done so far is kept."""
    show(client.call("cancel", id=id), as_json, "cancelled")


@app.command("connect")
def connect_client(
    name: Annotated[str, typer.Argument(metavar="CLIENT", help=", ".join(connect.CLIENTS))], as_json: AsJson = False
) -> None:
    """Print an agent's set-up for this daemon. Only the set-up goes to standard output."""
    name = "claude-code" if name.lower() in ("claude", "claude code") else name.lower()
    if name not in connect.CLIENTS:
        raise UserError(f"unknown client {name!r}; choose one of {', '.join(connect.CLIENTS)}")
    service.wait_if_starting()
    if (report := client.call("status"))["state"] == "loading":
        print("Waiting for the model to download and load...", file=sys.stderr)
    while report["state"] == "loading":
        time.sleep(0.5)
        report = client.call("status")
    setup = connect.setup(name, connect.target(report))
    if not as_json:
        where = f"Merge this into {setup['file']}" if setup["file"] else "These lines are for your shell"
        key = " Export the daemon's API key as QMLXD_API_KEY first." if setup["needs_key"] else ""
        print(f"# {where}.{key} Then run: {setup['run']}", file=sys.stderr)
    print(json.dumps(setup, indent=2) if as_json else setup["text"])


@app.command()
def doctor(
    check_restore: Annotated[bool, typer.Option("--check-restore", help="Also run the model.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check the config, the service, the disk and the model. Exits 1 if a check fails."""
    from qmlxd.ctl.doctor import examine

    found = list(examine(client.status_if_running(), check_restore))
    show({"findings": [finding._asdict() for finding in found]}, as_json, "findings")
    raise typer.Exit(any(finding.status == "fail" for finding in found))


def _own_options_first(arguments: list[str]) -> list[str]:
    """People put --port and --config after the command too."""
    own, rest, stream = [], [], iter(arguments)
    for argument in stream:
        if argument.partition("=")[0] in ("--port", "--config"):
            own += [argument] if "=" in argument else [argument, next(stream, "")]
        else:
            rest.append(argument)
    return own + rest


def main() -> None:
    try:
        app(_own_options_first(sys.argv[1:]))
    except (UserError, OSError) as error:
        print(f"qmlxctl: {printable(error)}", file=sys.stderr)
        sys.exit(1)

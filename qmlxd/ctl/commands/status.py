"""The commands that look at a daemon and its requests: `status`, `top`, `stats`, `ui`, `why` and `cancel`."""

import sys
from typing import Annotated

import typer

from qmlxd.ctl import client
from qmlxd.ctl.agents import configs
from qmlxd.ctl.launchd import outdated
from qmlxd.ctl.output import AsJson, draw, note, print_json, show, warn

app = typer.Typer()


@app.command()
def status(as_json: AsJson = False) -> None:
    """The model, the running jobs, the queue and the cache."""
    outdated.warn_if_outdated()
    if as_json:
        print_json(client.call("status"))
    else:
        draw(client.status(), "status:status")


@app.command()
def top(as_json: AsJson = False) -> None:
    """The status, live, with tokens restored against computed. q leaves it. In a pipe it prints once."""
    if as_json:
        print_json(client.call("status"))
    elif not sys.stdout.isatty():
        draw(client.status(), "top:top")
    else:
        from qmlxd.ctl.commands.top import run

        client.status()  # with no daemon, fail before taking over the screen
        run()


@app.command()
def stats(
    days: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="Only the last so many, today among them.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Tokens reused and computed, time saved, bytes written and the costliest misses, by day and by client."""
    if client.status_if_running():
        show(client.call("stats", days=days), as_json, "stats:stats")
        return
    from qmlxd.telemetry.stats import stats

    with client.history() as history:
        show(stats(history, days), as_json, "stats:stats")


@app.command()
def ui(
    browser: Annotated[bool, typer.Option("--open/--no-open", help="Open it, or only print the link.")] = True,
    as_json: AsJson = False,
) -> None:
    """Open the daemon's page in a browser, with a link that lets it show your conversations."""
    import webbrowser

    report = client.status()
    url = f"{configs.url_of(report.host, report.port)}/ui"
    link = client.call("page")
    if link["token"]:
        url += f"#token={link['token']}"
    else:
        warn("the daemon does not listen on loopback, so the page cannot show conversations")
    if as_json:
        print_json({"url": url, "expires_seconds": link["seconds"]})
        return
    print(url, flush=True)
    if not (browser and webbrowser.open(url)):
        note(f"Open this link within {link['seconds']} s, in a browser on this machine. It works once.")


@app.command()
def why(id: Annotated[str | None, typer.Argument(help="A request's id.")] = None, as_json: AsJson = False) -> None:
    """Why the latest miss, or one request, was computed instead of restored. It also names the costliest miss."""
    show(client.call("why", id=id), as_json, "why:why")


@app.command()
def cancel(
    id: Annotated[str, typer.Argument(help="A request's id or part of it, or a session's name.")],
    as_json: AsJson = False,
) -> None:
    """Stop a request, or all of a session's. The prefill done so far is kept."""
    show(client.call("cancel", id=id), as_json, "sessions:cancelled")

"""`qmlxctl models`, `pull`, `use`, `rm`, `load` and `unload`. Each imports its own part, so that others start fast."""

import sys
from typing import Annotated

import msgspec
import typer

from qmlxd.core.errors import UserError, printable
from qmlxd.core.request import Json
from qmlxd.ctl import client, wait
from qmlxd.ctl.output import AsJson, note, show, warn

app = typer.Typer()


@app.command()
def models(
    recommended: Annotated[bool, typer.Option("--recommended", help="List models to pull for this Mac.")] = False,
    memory: Annotated[
        int | None, typer.Option(metavar="GB", min=1, max=65536, help="Recommend for a Mac with this much memory.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """The models and presets that requests can name, with their size and context, and whether each fits."""
    status = client.status_if_running()
    if recommended or memory:
        from qmlxd.ctl.models.recommended import recommend

        show(recommend(status, memory), as_json, "models:recommended")
        return
    if not status:
        from qmlxd.ctl.models.setup import Setup

        setup = Setup.find()

        from qmlxd.ctl.models.listing import while_stopped

        report = {"models": msgspec.to_builtins(while_stopped(setup))}
    elif status.state == "loading":
        report = {"models": msgspec.to_builtins(status.models)}
    else:
        report = client.call("models", None)
    show(report, as_json, "models:models")


@app.command()
def pull(
    name: Annotated[str, typer.Argument(help="A hub model's name, or one from `qmlxctl models`.")],
    force: Annotated[bool, typer.Option("--force", help="Download it even if it cannot be loaded.")] = False,
    as_json: AsJson = False,
) -> None:
    """Download a model, once its config shows that it can be loaded, and serve it by its name from then on.

    A model that is in the Hugging Face cache already is served from there.
    If the model lacks a prediction head and one is published, that is named.
    """
    from qmlxd.ctl.models.setup import Setup

    setup = Setup.find()

    from qmlxd.ctl.models.pull import pull

    show(pull(setup, name, force), as_json, "models:pulled")


@app.command()
def use(
    name: Annotated[str, typer.Argument(help="A name from `qmlxctl models`, or a folder.")], as_json: AsJson = False
) -> None:
    """Make a downloaded model the default: in the config file, whose other bytes stay, and in the running daemon.

    The last default, if it is a hub model, is still served by its name.
    """
    from qmlxd.ctl.models.setup import Setup

    setup = Setup.find()

    from qmlxd.ctl.models.use import use

    report = use(setup, name)
    show(report, as_json, "models:used")
    for override in [] if as_json else report["overrides"]:
        warn(f"at a start, the file is overridden by {override['by']}. To end that, run: {override['command']}")


@app.command()
def rm(
    name: Annotated[str, typer.Argument(help="A model that `pull` has fetched, or has begun to.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove a pulled model's weights and checkpoints, pinned ones too, and end its open requests.

    Files that `pull` did not fetch stay, and so does a model that the settings name.
    """
    from qmlxd.ctl.models.setup import Setup

    setup = Setup.find()

    from qmlxd.ctl.models.remove import remove
    from qmlxd.ctl.views.models import removal_lines

    def confirm(report: Json) -> None:
        for line in removal_lines(report):
            print(printable(line), file=sys.stderr if as_json else sys.stdout, flush=True)
        if yes:
            return
        if not sys.stdin.isatty():
            raise UserError("nothing is removed, because there is no terminal to ask on; add --yes")
        typer.confirm("Remove it?", abort=True, err=True)

    show(remove(setup, name, confirm), as_json, "models:removed")


@app.command()
def load(
    name: Annotated[str | None, typer.Argument(help="By default, the default model.")] = None, as_json: AsJson = False
) -> None:
    """Bring a model into memory now, so that its next request need not wait."""
    wait.until_ready(name)
    show(client.call("load", None, name=name), as_json, "models:loaded")


@app.command()
def unload(as_json: AsJson = False) -> None:
    """Give the model's memory back, once it has no open request. The next request loads it again."""
    status = wait.until_ready()
    if status.running or status.queue:
        note("Waiting for the open requests to end...")
    show(client.call("unload", None), as_json, "models:unloaded")

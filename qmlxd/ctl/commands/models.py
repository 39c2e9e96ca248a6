"""`qmlxctl models`, `pull`, `use`, `rm`, `load` and `unload`. Each imports its own part, so that others start fast."""

from typing import Annotated

import msgspec
import typer

from qmlxd.ctl import client, wait
from qmlxd.ctl.output import AsJson, note, show

app = typer.Typer()


@app.command()
def models(as_json: AsJson = False) -> None:
    """The models and presets that requests can name, with their size and context, and whether each fits."""
    status = client.status_if_running()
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

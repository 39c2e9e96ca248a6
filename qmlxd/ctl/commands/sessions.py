"""`qmlxctl sessions`."""

from typing import Annotated

import typer

from qmlxd.core.monitoring.status import Priority
from qmlxd.ctl import client
from qmlxd.ctl.output import AsJson, show

app = typer.Typer()
SessionName = Annotated[str, typer.Argument(help="A session's name, or its start.")]


@app.callback(invoke_without_command=True)
def sessions(context: typer.Context, as_json: AsJson = False) -> None:
    """Each session's client, first words, context, reuse and bytes, and whether its next turn is warm."""
    if context.invoked_subcommand is None:
        show(client.call("sessions"), as_json, "sessions:sessions")


@app.command()
def pin(name: SessionName, as_json: AsJson = False) -> None:
    """Protect its conversation from eviction, within the cap."""
    show(client.call("update_session", session=name, pinned=True), as_json, "sessions:session_settings")


@app.command()
def unpin(name: SessionName, as_json: AsJson = False) -> None:
    """Let it be evicted like any other."""
    show(client.call("update_session", session=name, pinned=False), as_json, "sessions:session_settings")


@app.command()
def priority(
    name: SessionName, level: Annotated[Priority, typer.Argument(case_sensitive=False)], as_json: AsJson = False
) -> None:
    """Give it four times a normal session's share of the GPU, the same, or a quarter."""
    show(client.call("update_session", session=name, priority=level), as_json, "sessions:session_settings")

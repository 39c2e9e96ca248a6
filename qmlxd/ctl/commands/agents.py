"""`qmlxctl launch` and `connect`."""

import os
from typing import Annotated

import typer
from msgspec.structs import replace

from qmlxd.ctl import client, wait
from qmlxd.ctl.agents import configs, launch, programs
from qmlxd.ctl.launchd import keys, outdated
from qmlxd.ctl.output import AsJson, note, print_json, warn

app = typer.Typer()

ClientName = Annotated[str, typer.Argument(metavar="CLIENT", help=", ".join(configs.CLIENTS))]
ModelName = Annotated[str | None, typer.Option(metavar="NAME", help="One of `qmlxctl models`, if not the default.")]


def _ready_for(name: str, model: str | None) -> configs.Target:
    """Wait for the daemon, warn of what will go wrong between it and this agent, and describe it."""
    outdated.warn_if_outdated()
    report = wait.until_ready(model)
    if model is not None or report.context is None:
        chosen = client.call("model", None, name=model)
        report = replace(
            report, model=chosen["name"], **{each: chosen[each] for each in ("context", "tools", "images")}
        )
    for warning in configs.warnings(name, report):
        warn(warning)
    return configs.target_of(report)


@app.command("launch")
def launch_client(
    name: ClientName,
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGS]", help="For the client.")] = None,
    model: ModelName = None,
) -> None:
    """Run an agent against this daemon, once it is ready. None of the agent's files is edited."""
    name = configs.client_named(name)
    program = launch.find_program(name)
    target = _ready_for(name, model)
    key = keys.accepted_by(target.url) if target.needs_key else configs.NO_KEY
    command = launch.command(name, target, key, arguments or [], os.environ)
    programs.exec_program(program, command.arguments, command.environ)


@app.command("connect")
def connect_client(name: ClientName, model: ModelName = None, as_json: AsJson = False) -> None:
    """Print an agent's set-up for this daemon. Only the set-up goes to standard output."""
    name = configs.client_named(name)
    target = _ready_for(name, model)
    setup = configs.setup(name, target, os.environ)
    if as_json:
        print_json(setup)
        return
    where = f"Merge this into {setup['file']}" if setup["file"] else "These lines are for your shell"
    key = " Export the daemon's API key as QMLXD_API_KEY first." if target.needs_key else ""
    if name == "claude-code":
        where += ". Their `claude` function turns WebSearch off, and auto mode unless you chose it"
    note(f"# {where}.{key} Then run: {setup['run']}")
    print(setup["text"])

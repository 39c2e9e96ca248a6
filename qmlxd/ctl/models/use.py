"""Makes a model the default: in the config file, and in the running daemon."""

import os
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qmlxd.core.errors import UserError
from qmlxd.core.request import Json
from qmlxd.ctl import client
from qmlxd.ctl.launchd import installed, outdated
from qmlxd.ctl.models import config_file
from qmlxd.ctl.models.setup import Setup
from qmlxd.models.config import read_json
from qmlxd.models.libraries import find_library
from qmlxd.models.locate import NotDownloadedError, is_hub_name, locate_on_disk
from qmlxd.models.mtp import is_mtp
from qmlxd.models.names import PoolingModelError
from qmlxd.models.task import task_of
from qmlxd.settings.settings import Settings

_VARIABLE = "QMLXD_MODEL"


def use(setup: Setup, typed: str) -> Json:
    """Make a model the default, and return the report of `qmlxctl use`."""
    name, chosen = setup.resolve(typed)
    # The daemon may have another HF_HOME than this shell.
    found_by_daemon = client.call("read_pulled", None)["folders"] if setup.status else {}
    folder = _require_chat_model(name, chosen, setup.pulled_to(chosen.model) or found_by_daemon.get(chosen.model))
    file = setup.config_file()
    _refuse_if_a_table_decides(setup, name)
    config_file.set_model(file, _value_for(setup, name, chosen.model, folder))
    last = _last_default(setup)
    for model in (last, chosen.model):
        _keep_serving(setup, model, found_by_daemon.get(model))
    has_changed = last != chosen.model
    return {
        "name": name,
        "model": chosen.model,
        "last_model": last,
        "file": str(file),
        "running": setup.status is not None,
        "in_force": _tell_the_daemon(setup, name),
        "restart": "qmlxctl service restart" if setup.service else None,
        "also_applies": _tied_to_the_default(setup) if has_changed else [],
        "overrides": _overrides(setup),
    }


def _refuse_if_a_table_decides(setup: Setup, name: str) -> None:
    """Refuse if a table has the default's served name. It replaces the default, so `model` would change nothing."""
    written = setup.file_values()
    for table in written.get("models", ()):
        if table.name == written.get("served_model_name") != name and "model" in table.values:
            cause = f"served_model_name makes [models.{table.name}] the default, whatever `model` says"
            raise UserError(f"{setup.config_file()}: {cause}; remove served_model_name, and run this again")


def _value_for(setup: Setup, name: str, model: str, folder: Path) -> str:
    """Return what the file's `model` must be: a table's name, a hub name or an absolute folder."""
    tables = {table.name for table in setup.file_values().get("models", ())}
    if name in tables and name != model:
        if "model" in next(table.values for table in setup.settings.models if table.name == name):
            return name
        if name != setup.settings.model_name:
            advice = f"give [models.{name}] a `model` of its own"
            raise UserError(f"{name} is a preset of whichever model is the default, so it cannot be that; {advice}")
    return model if is_hub_name(model) else str(folder.absolute())


def _require_chat_model(name: str, chosen: Settings, known_folder: str | None) -> Path:
    """Return the model's folder. A default that cannot be served would keep the daemon from starting."""
    try:
        folder = locate_on_disk(chosen.model, known_folder)
    except NotDownloadedError as error:
        raise UserError(f"{name} is not downloaded; first run: qmlxctl pull {shlex.quote(name)}") from error
    if is_mtp(folder):
        raise UserError(f"{name} is a prediction head, and not a model")
    if (task := task_of(folder)) != "generate":
        raise PoolingModelError(name, task)
    if chosen.resident:
        raise UserError(
            f"{name} stays beside the default model, so it cannot be that; remove `resident` from its table"
        )
    try:
        find_library(read_json(folder / "config.json"))
    except UserError as error:
        raise UserError(f"{name} cannot be loaded: {error}") from error
    return folder


def _last_default(setup: Setup) -> str:
    if setup.status:
        return next(each.model for each in setup.status.models if each.default)
    return setup.settings.by_name()[setup.settings.model_name].model


def _keep_serving(setup: Setup, model: str, known_folder: str | None) -> None:
    """Record a hub model on this disk as `pull` would, so that it is served even when it is not the default."""
    if is_hub_name(model) and not setup.pulled_to(model):
        with suppress(UserError), setup.pulled.editing(model, wait=False) as record:
            record.set_folder(locate_on_disk(model, known_folder))


def _tell_the_daemon(setup: Setup, name: str) -> bool:
    """Change the running daemon's default, and return whether that worked.

    It fails if the daemon is starting, or has not read the table or folder in question.
    """
    if setup.status and setup.status.state == "ready":
        with suppress(UserError):
            client.call("use", None, name=name)
            return True
    return False


def _tied_to_the_default(setup: Setup) -> list[str]:
    """Describe the settings that pass to the new default at the next start."""
    written = setup.file_values()
    before = setup.settings
    tied = []
    tables = written.get("models", ())
    is_a_tables_name = any(table.name == before.served_model_name for table in tables)  # as when `model` names a table
    if before.served_model_name and ("served_model_name" in written or not is_a_tables_name):
        tied.append(f"served_model_name: requests for {before.served_model_name} get it")
    if before.mtp_model:
        tied.append(f"mtp_model: {before.mtp_model} becomes its prediction head; remove that unless it is made for it")
    if before.max_context:
        tied.append(f"max_context: its context is {before.max_context:,} tokens")
    for table in tables:
        if "model" not in table.values and not setup.pulled_to(table.name):
            tied.append(f"[models.{table.name}] has no `model`, so it is a preset of it")
    return tied


def _overrides(setup: Setup) -> list[Json]:
    """List what wins over the file at a start, each with the command that removes it."""
    found = []
    if os.environ.get(_VARIABLE):
        found.append({"by": f"{_VARIABLE} in this shell", "command": f"unset {_VARIABLE}"})
    if service := setup.service or installed.here():
        arguments = list(service.arguments)
        if given := service.flags().settings["model"]:
            arguments.remove(given)
        variables = {name: value for name, value in service.variables.items() if name != _VARIABLE}
        if given or service.variables.get(_VARIABLE):
            command = outdated.install_command(replace(service, arguments=arguments, variables=variables))
            by = f"the service's plist, which names {given or service.variables[_VARIABLE]}"
            found.append({"by": by, "command": command})
    if setup.given_model:
        by = f"the running daemon's command line or {_VARIABLE}, which names {setup.given_model}"
        words = ["env", "-u", _VARIABLE, "qmlxd", *client.call("started_with")["arguments"]]
        found.append({"by": by, "command": shlex.join(words)})
    return found

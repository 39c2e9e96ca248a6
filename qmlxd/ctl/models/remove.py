"""Removes a pulled model: its name, its checkpoints and its weights, in that order, so that a rerun can finish it."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from qmlxd.core.errors import UserError
from qmlxd.core.request import Json
from qmlxd.ctl import client
from qmlxd.ctl.commands.cache import maintain
from qmlxd.ctl.launchd import installed
from qmlxd.ctl.models.setup import Setup
from qmlxd.models.downloads import hub
from qmlxd.models.downloads.pulled import PulledModel
from qmlxd.models.downloads.removal import Removal
from qmlxd.models.fingerprint import fingerprints
from qmlxd.models.locate import is_hub_name, locate_on_disk, weight_bytes
from qmlxd.models.names import match_name
from qmlxd.settings import paths, settings
from qmlxd.store.admin.session_settings import SessionSettings
from qmlxd.telemetry import log


def remove(setup: Setup, typed: str, confirm: Callable[[Json], None]) -> Json:
    """Remove a model, and return the report of `qmlxctl rm`. `confirm` gets that first, and raises to call it off."""
    _, chosen = setup.resolve(typed)
    pulled = setup.pulled.find(chosen.model) if is_hub_name(chosen.model) else None
    if not pulled:
        raise UserError(_why_not_ours(chosen.model))
    _refuse_if_named(setup, pulled)
    with setup.pulled.editing(pulled.name, wait=False) as record:
        report = _preview(setup, record.model)
        confirm(report)
        record.set_folder(None)
        twin = report["checkpoints_left_to"]
        is_running = client.status_if_running() is not None
        if is_running:
            client.call("read_pulled", None, model=twin)
        if is_running or twin or report["checkpoint_bytes"]:
            report["checkpoint_bytes"] = maintain(None, "remove_model", pulled.name, twin)["freed_bytes"]
        removal = Removal(record.model)  # again, since the question may have waited long
        removal.delete()
        record.delete()
    report["weight_bytes"] = removal.num_bytes
    return report | {"freed_bytes": report["weight_bytes"] + report["checkpoint_bytes"]}


def _why_not_ours(model: str) -> str:
    rule = "`rm` deletes only what `pull` has fetched"
    if not is_hub_name(model):
        return f"{model} is a folder of yours, and {rule}"
    if cached := match_name(model, hub.cached_names()):
        return f"{cached} was not pulled, and {rule}; to delete it anyway, remove the folder {hub.repo_folder(cached)}"
    return f"no pulled model is named {model!r}; `qmlxctl models` lists them"


def _refuse_if_named(setup: Setup, pulled: PulledModel) -> None:
    """Refuse a model that a start would miss, whether it is named as at the hub, by its folder or through links."""
    folder = os.path.realpath(pulled.folder) if pulled.folder else None
    removal = Removal(pulled)
    for model, where in _named_models(setup):
        if not model:
            continue
        is_it = model.casefold() == pulled.name.casefold() or os.path.realpath(model) == folder
        if is_it or removal.would_break(Path(model)):
            raise UserError(f"{pulled.name} is not removed, because {where}")


def _named_models(setup: Setup) -> Iterator[tuple[str | None, str]]:
    """Yield each model that the settings name, with a clause that says where and what to do."""
    file = setup.config_file()
    written = setup.file_values()
    another = "first run `qmlxctl use` with another model"
    yield written.get("model"), f"{file} makes it the default; {another}"
    yield written.get("mtp_model"), f"{file} names it as mtp_model; first remove that line"
    for table in written.get("models", ()):
        where = f"{file} names it in [models.{table.name}]; first remove that table"
        yield table.values.get("model", table.name), where
    if service := setup.service or installed.here():
        own = service.settings()
        for chosen in own.by_name().values():
            yield chosen.model, f"the service starts with it; {another}"
        yield own.mtp_model, "the service starts with it as its prediction head; first install it without that"
    elif not setup.status:
        yield settings.load({}, setup.config).model, f"it is the default model; {another}"
    yield setup.given_model, "the running daemon was started with it; first restart that with another model"
    if setup.status:
        for name, model in client.call("read_pulled", None)["configured"].items():
            yield model, f"the running daemon's settings name it, as {name}; change them, and restart it"


def _preview(setup: Setup, model: PulledModel) -> Json:
    listing = maintain(None, "ls")
    trees = [tree for tree in listing["trees"] if tree["model"] == model.name]
    twin = _twin_of(setup, model) if trees else None
    if twin:
        trees = []
    sessions = {each["session"] for tree in trees for each in tree["sessions"]}
    removal = Removal(model)
    status = setup.status
    open_requests = [*status.running_requests, *status.queue] if status else []
    return {
        "name": model.name,
        "weight_bytes": removal.num_bytes,
        "checkpoint_bytes": sum(tree["bytes"] for tree in trees),
        "pinned_sessions": sorted(sessions & SessionSettings(Path(listing["folder"])).pinned),
        "open_requests": sum(request.model == model.name for request in open_requests),
        "kept": [{"folder": str(folder), "bytes": size} for folder, size in removal.kept().items()],
        "checkpoints_left_to": twin,
    }


def _twin_of(setup: Setup, model: PulledModel) -> str | None:
    """Name another served model with the same weights, which therefore has the same checkpoints."""
    if not model.folder:
        return None
    log.configure(None, to_stderr=False)
    with installed.folders_of(setup.service):
        hashes = paths.hashes_file()
    ours = Path(model.folder)
    for other in setup.known().values():
        if other.model == model.name or other.resident:
            continue
        with suppress(UserError, OSError):
            theirs = locate_on_disk(other.model, setup.pulled_to(other.model))
            is_as_large = weight_bytes(theirs) == weight_bytes(ours)
            if is_as_large and fingerprints(theirs, hashes)[0] == fingerprints(ours, hashes)[0]:
                return other.model
    return None

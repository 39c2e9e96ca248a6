"""Downloads a model, records it, and has the running daemon serve it."""

from contextlib import ExitStack, suppress
from pathlib import Path

from huggingface_hub.utils.tqdm import disable_progress_bars
from msgspec.structs import replace

from qmlxd.core.errors import UserError
from qmlxd.core.request import Json
from qmlxd.ctl import client
from qmlxd.ctl.doctor.before_download import problems_before_pull
from qmlxd.ctl.models.setup import Setup
from qmlxd.ctl.output import note, warn
from qmlxd.ctl.progress import watching
from qmlxd.models.downloads import hub
from qmlxd.models.downloads.download import Download
from qmlxd.models.downloads.preview import spelled_as_at_hub
from qmlxd.models.downloads.pulled import BeingPulledError
from qmlxd.models.locate import is_hub_name, locate
from qmlxd.models.mtp import is_mtp, missing_mtp, published_mtp
from qmlxd.models.names import match_name
from qmlxd.models.task import task_of
from qmlxd.settings.settings import Settings


def pull(setup: Setup, typed: str, force: bool) -> Json:
    """Download a model unless it is on this disk, have it served, and return the report of `qmlxctl pull`."""
    disable_progress_bars()
    name, chosen = setup.resolve(typed)
    configured = {each.model for each in setup.settings.by_name().values()}
    running = {each.model for each in setup.status.models} if setup.status else set()
    if is_hub_name(name) and name == chosen.model and name not in {*configured, *running, setup.settings.mtp_model}:
        name = match_name(name, hub.cached_names()) or spelled_as_at_hub(name)
        chosen = replace(chosen, model=name)
    model = chosen.model
    is_named_mtp = model in (setup.settings.mtp_model, published_mtp(model))
    if not (force or is_named_mtp):
        for problem in problems_before_pull(model, setup.settings, setup.config):
            warn(problem)
    folder = _download(setup, model, is_named_mtp)
    is_mtp_module = is_named_mtp or is_mtp(folder)
    task = None if is_mtp_module else task_of(folder)
    missing_mtp_name = _pull_or_name_mtp(setup, chosen, folder) if task == "generate" else None
    needs_the_cluster = task == "generate" and (setup.status or setup.settings).cluster
    is_served_by_name = is_hub_name(model) and not is_mtp_module and not needs_the_cluster
    return {
        "name": name,
        "model": model,
        "folder": str(folder),
        "configured": model in configured | running or is_served_by_name,  # that is, a request can name it
        "is_head": is_mtp_module,
        "missing_head": missing_mtp_name,
        "task": task,
        "running": _tell_the_daemon(name),
    }


def _download(setup: Setup, model: str, is_named_mtp: bool) -> Path:
    """Fetch a hub model, and record each file that is made. A folder is only checked: it stays the user's."""
    if not is_hub_name(model):
        return locate(model)
    download = Download()
    with ExitStack() as stack:
        try:
            record = stack.enter_context(setup.pulled.editing(model, wait=False))
        except BeingPulledError as error:
            note(f"Waiting, because {error}...")
            record = stack.enter_context(setup.pulled.editing(model, wait=True))
        with watching(lambda: download.latest):
            folder = download.pull(model, record.add_files)
        record.model.name = model
        record.set_folder(folder, is_named_mtp or is_mtp(folder))
    return folder


def _pull_or_name_mtp(setup: Setup, chosen: Settings, folder: Path) -> str | None:
    """Download the default model's MTP module. Returns the published one that a model still lacks."""
    mtp_name = missing_mtp(chosen.model, folder) if chosen.looks_for_mtp else None
    if not (mtp_name and chosen.downloads_mtp):
        return mtp_name
    try:
        _download(setup, mtp_name, is_named_mtp=True)
    except UserError as error:
        warn(str(error))
        return mtp_name
    return None


def _tell_the_daemon(name: str) -> bool:
    """Have the daemon serve the model, and return whether one runs. That may have changed during the download."""
    with suppress(client.NotRunningError):
        client.call("read_pulled", None, model=name)
        return True
    return False

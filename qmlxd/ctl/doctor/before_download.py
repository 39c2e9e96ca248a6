"""Judges a hub model before its weights are downloaded: whether it loads, fits and calls tools."""

import dataclasses
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from qmlxd.core.errors import UserError
from qmlxd.core.request import Json
from qmlxd.core.units import format_bytes
from qmlxd.ctl.doctor import Finding, fit, pooling, tool_calls
from qmlxd.ctl.doctor.probe import NotKnownError, cannot_load, judge
from qmlxd.engine.memory.plan import make_plan
from qmlxd.engine.memory.sizes import ModelDims
from qmlxd.models.config import read_json
from qmlxd.models.downloads.preview import Preview, preview
from qmlxd.models.libraries import find_library
from qmlxd.models.locate import NotDownloadedError, locate
from qmlxd.models.mtp import is_mtp
from qmlxd.models.ngram_table import ngram_table_bytes
from qmlxd.models.task import task_of
from qmlxd.settings.settings import Settings
from qmlxd.util.system import volumes

_ANY_CHUNK = 2048  # the context does not depend on it


def examine(download: Preview, chosen: Settings, config: str | None) -> list[Finding]:
    """Check whether a model fits and calls tools. Raises UserError, in one line, only if it is sure not to load."""
    task = task_of(download.small_files, chosen.model)
    if task != "generate":
        return [pooling.verdict(download.small_files, task, chosen.model, download.weight_bytes)]
    _require_library(download.config, chosen.model)
    try:
        answer = judge("estimate", download.small_files, chosen, config)
    except NotKnownError as error:
        return [fit.not_known(chosen.model, error)]
    return [_estimated_fit(download, chosen, answer), tool_calls.of_probe(chosen.model, answer)]


def problems_before_pull(source: str, configured: Settings, config: str | None) -> list[str]:
    """List what is wrong with a model that is about to be pulled, or is not known. Raises as `examine` does."""
    chosen = replace(configured, model=source, max_context=None)
    with suppress(NotDownloadedError):
        return _problems_on_disk(locate(source, download=False), chosen, config)
    with ExitStack() as stack:
        try:
            download = stack.enter_context(preview(source))
        except UserError:
            return []  # the download will say what is wrong with the hub or the name
        if is_mtp(download.small_files):
            return []
        try:
            findings = examine(download, chosen, config)
        except UserError as error:
            raise UserError(f"{error} (to download it anyway, add --force)") from error
    if chosen.cluster:  # only the running ranks know whether it fits
        findings = [each for each in findings if each.check != "model"]
    return [each.detail for each in findings if each.status != "ok"]


def _problems_on_disk(folder: Path, chosen: Settings, config: str | None) -> list[str]:
    """List the problems of a model whose weights are here already, so that there is no download to spare."""
    if is_mtp(folder):
        return []
    task = task_of(folder)
    try:
        if task != "generate":
            pooling.max_length(folder, task, chosen.model)
            return []
        _require_library(read_json(folder / "config.json"), chosen.model)
        tools = tool_calls.of_probe(chosen.model, judge("format", folder, chosen, config))
    except NotKnownError as error:
        return [fit.not_known(chosen.model, error).detail]
    except UserError as error:
        return [str(error)]
    return [] if tools.status == "ok" else [tools.detail]


def _require_library(model_config: Json, model: str) -> None:
    try:
        find_library(model_config)
    except UserError as error:
        raise cannot_load(model, error) from error


def _estimated_fit(download: Preview, chosen: Settings, estimate: Json) -> Finding:
    """Plan the model's memory. It errs on the large side, since a vision tower counts as weights."""
    if "unknown" in estimate:
        return fit.not_known(chosen.model, f"it cannot be run without its weights ({estimate['unknown']})")
    if conflict := estimate["settings_conflict"]:
        detail = f"{chosen.model} cannot be served with these settings: {conflict}"
        return Finding("model", "fail", detail, "Change that setting, or choose another model.")
    resident_bytes = max(download.weight_bytes - ngram_table_bytes(download.config), 0)
    dims = msgspec.convert(estimate["dims"], ModelDims)
    dims = dataclasses.replace(dims, weight_bytes=resident_bytes * estimate["weight_growth"])
    plan = make_plan(dims, estimate["working_set_bytes"], _ANY_CHUNK, chosen.max_context)
    subject = f"{chosen.model} is not downloaded yet; going by the hub's figures, it"
    return fit.verdict(subject, plan.peak_bytes, plan.working_set, plan.context)


def room_for(download: Preview, downloader: str = "the first start") -> Finding:
    """Check that the disk has room for what is still missing."""
    move = "Free some room, or set HF_HOME to a folder on another disk."
    try:
        volumes.probe_volume(download.folder)
        free = shutil.disk_usage(volumes.nearest_existing(download.folder)).free
    except (UserError, OSError) as error:
        return Finding("download", "fail", str(error), move)
    size = format_bytes(download.missing_bytes)
    detail = f"{downloader} downloads {size} into {download.folder}, where {format_bytes(free)} are free"
    if download.missing_bytes > free:
        return Finding("download", "fail", f"{detail}: too little", move)
    return Finding("download", "ok", detail)

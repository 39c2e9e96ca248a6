"""Describes the served models while no daemon runs. A short-lived process looks at each, as for `doctor`."""

from pathlib import Path

from msgspec.structs import replace

from qmlxd.core.errors import UserError, printable
from qmlxd.core.monitoring.status import ModelStatus
from qmlxd.core.request import Json
from qmlxd.ctl.doctor import pooling
from qmlxd.ctl.doctor.probe import inspect, unless_refused
from qmlxd.ctl.models.setup import Setup
from qmlxd.models.locate import NotDownloadedError, is_hub_name, locate_on_disk, weight_bytes
from qmlxd.models.task import task_of
from qmlxd.settings.settings import Settings


def while_stopped(setup: Setup) -> list[ModelStatus]:
    plans: dict[object, Json] = {}
    found = []
    for name, chosen in setup.served().items():
        status = ModelStatus(name, chosen.model, default=name == setup.settings.model_name, state="unloaded")
        status.resident = chosen.resident
        found.append(status)
        try:
            folder = locate_on_disk(chosen.model, setup.pulled_to(chosen.model))
            status.task = task = task_of(folder)
            if task != "generate":
                status.context = pooling.max_length(folder, task, chosen.model)
                status.weight_bytes = weight_bytes(folder)
                continue
            if chosen.load_key not in plans:
                plans[chosen.load_key] = _plan(folder, chosen, setup.config)
        except UserError as error:
            status.state = "not downloaded" if isinstance(error, NotDownloadedError) else "failed"
            status.error = printable(error)
            continue
        plan = plans[chosen.load_key]
        status.weight_bytes = plan["weight_bytes"]
        if not chosen.cluster:  # or only the running ranks know
            status.context = plan["context"]
            status.fits = plan["fits"]
        status.images = plan["why_no_images"] is None
    return found


def _plan(folder: Path, chosen: Settings, config: str | None) -> Json:
    located = replace(chosen, model=str(folder)) if is_hub_name(chosen.model) else chosen
    return unless_refused(inspect("plan", located, config), chosen.model)

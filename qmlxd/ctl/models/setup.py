"""Finds the daemon, service, settings and pulled models that a command is about, and resolves a typed name."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from qmlxd.core.errors import UserError
from qmlxd.core.monitoring.status import Status
from qmlxd.core.request import Json
from qmlxd.ctl import client
from qmlxd.ctl.launchd import installed
from qmlxd.ctl.launchd.installed import Installed
from qmlxd.models.downloads.pulled import PulledModels
from qmlxd.models.names import match_name
from qmlxd.settings import paths, settings
from qmlxd.settings.settings import Settings

_HUB_ADDRESS = re.compile(
    r"(?:hf://|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)?"
    r"(?P<name>\w[\w.-]*/\w[\w.-]*)"
    r"(?:/|/tree/main/?|/blob/main/[^?#]*)?(?:[?#].*)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Setup:
    status: Status | None  # of the running daemon
    service: Installed | None  # unless the running daemon is not the service
    config: str | None  # the config file, if one is named
    settings: Settings
    pulled: PulledModels
    given_model: str | None  # what a daemon in the foreground has from its command line or its variables

    @classmethod
    def find(cls) -> "Setup":
        """Call this before the hub's library is imported: it sets the service's variables, which that reads once."""
        status = client.status_if_running()
        service = installed.here() if not status or status.service else None
        if service:
            service.apply_hub_variables(os.environ)
        given = client.call("started_with") if status and not status.service else {}
        with installed.folders_of(service):
            pulled = PulledModels(paths.pulled_dir())
        if service and not client.options.config:
            config = service.named_config()
            chosen = service.settings()
        else:
            config = client.options.config or given.get("config")
            chosen = client.configured(config)
        return cls(status, service, config, chosen.with_pulled(pulled.served_names()), pulled, given.get("model"))

    def config_file(self) -> Path:
        """Return the file that the daemon reads, whether or not it exists."""
        with installed.folders_of(self.service):
            variables = self.service.variables if self.service else os.environ
            return settings.config_path(self.config, variables) or paths.config_file()

    def file_values(self) -> Json:
        """Return what that file itself says, with no flag or variable on top."""
        file = self.config_file()
        return settings.read_file(file) if file.exists() else {}

    def served(self) -> dict[str, Settings]:
        """Return the settings of each name that the next start would serve, the default first."""
        served = self.settings.by_name()
        for model in self.pulled.served():
            if not self.settings.cluster or model.is_served_beside_cluster():
                served.setdefault(model.name, self.settings.for_model(model.name))
        return served

    def known(self) -> dict[str, Settings]:
        """Return the names of `served`, and those of the running daemon, which may have flags of its own."""
        known = self.served()
        for each in self.status.models if self.status else []:
            if each.name not in known or known[each.name].model != each.model:
                known[each.name] = self.settings.for_model(each.model)
        return known

    def resolve(self, typed: str) -> tuple[str, Settings]:
        """Return a name as it is known, in whatever letter case it was typed, with its settings.

        An unknown one is taken for a folder or a hub model, whose page's address will do too.
        """
        typed = typed.strip()
        if not typed:
            raise UserError("the model's name is empty; `qmlxctl models` lists the names")
        if address := _HUB_ADDRESS.fullmatch(typed):
            typed = typed if os.path.exists(typed) else address["name"]  # noqa: PTH110 - it may be too long
        known = self.known()
        for chosen in list(known.values()):
            known.setdefault(chosen.model, chosen)
        for model in [*(each.name for each in self.pulled.read().models), self.settings.mtp_model]:
            if model and model not in known:
                known[model] = self.settings.for_model(model)
        if name := match_name(typed, known):
            return name, known[name]
        name = os.path.expanduser(typed)  # noqa: PTH111 - Path would rewrite a hub name's slashes
        return name, self.settings.for_model(name)

    def pulled_to(self, model: str) -> str | None:
        record = self.pulled.find(model)
        return record.folder if record else None

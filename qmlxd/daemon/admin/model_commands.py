"""The admin commands about models. Each runs on its own thread, and calls into the event loop."""

import os
import sys
from contextlib import suppress

from anyio import from_thread
from msgspec.structs import replace

from qmlxd.core.errors import RequestError
from qmlxd.core.monitoring.status import ModelStatus
from qmlxd.core.request import Json
from qmlxd.daemon.admin.status import StatusBuilder
from qmlxd.daemon.models.loader import ModelLoader
from qmlxd.daemon.models.registry import ModelEntry, ModelRegistry
from qmlxd.daemon.models.served_model import ServedModel
from qmlxd.daemon.models.swapper import ModelSwapper
from qmlxd.daemon.sidecar.sidecar import Sidecar
from qmlxd.settings import flags, settings


def started_with() -> Json:
    """Say which config file this process was given, which model in place of that file's, and its other arguments."""
    arguments = sys.argv[1:]
    given = flags.parse(arguments)
    if given.settings["model"]:
        arguments.remove(given.settings["model"])
    if key := given.settings["api_key"]:
        hidden = {key: "YOUR_KEY", f"--api-key={key}": "--api-key=YOUR_KEY"}
        arguments = [hidden.get(word, word) for word in arguments]
    is_named = given.config or os.environ.get("QMLXD_CONFIG")
    return {
        "config": str(settings.config_path(given.config)) if is_named else None,
        "model": given.settings["model"] or os.environ.get("QMLXD_MODEL"),
        "arguments": arguments,
    }


class ModelCommands:
    """Handles `models`, `load`, `unload`, `use`, the ends of `pull` and `rm`, and doctor's restore check."""

    def __init__(
        self,
        registry: ModelRegistry,
        loader: ModelLoader,
        swapper: ModelSwapper,
        sidecar: Sidecar,
        status_builder: StatusBuilder,
    ) -> None:
        self._registry = registry
        self._loader = loader
        self._swapper = swapper
        self._sidecar = sidecar
        self._status_builder = status_builder

    def list(self) -> Json:
        """Describe every served name. A model that could not be opened is tried again."""
        self.read_pulled()
        entries = self._registry.entries.values()
        for entry in entries:
            self._try_to_open(entry)
        return {"models": [self._status_builder.model(entry) for entry in entries]}

    def read_pulled(self, model: str | None = None) -> Json:
        """Serve the models that are pulled now, and stop serving those that are not.

        `model` is opened, so that its first request need not wait for its weights to be hashed.
        Returns the model of each name that the daemon would serve without any pull, and the folders that it has found.
        """
        for source in from_thread.run(self._registry.read_pulled):
            from_thread.run_sync(self._sidecar.supervisor.remove, source)
            from_thread.run(self._swapper.remove, source)
        if entry := self._registry.find(model):
            self._try_to_open(entry)
        entries = [self._registry.default, *self._registry.configured.values()]
        return {
            "configured": {entry.name: entry.source.settings.model for entry in entries},
            "folders": {each.settings.model: str(each.folder) for each in self._registry.sources if each.folder},
        }

    def use(self, name: str) -> Json:
        """Make a served model the default until the daemon ends. It is loaded by its first request."""
        self.read_pulled()
        entry = self._registry.named(name)
        self._served_model(entry)
        from_thread.run_sync(self._registry.make_default, entry)
        return {}

    def describe(self, name: str | None) -> ModelStatus:
        """Return all that an agent's set-up needs to know of a model. No weights are loaded."""
        entry = self._registry.named(name)
        if self._runs_in_sidecar(entry) and entry.source.task == "generate":
            from_thread.run(self._sidecar.supervisor.measure, entry)
            return self._status_builder.model(entry)
        takes_tools = self._served_model(entry).frontend.takes_tools
        return replace(self._status_builder.model(entry), tools=takes_tools)

    def load(self, name: str | None) -> ModelStatus:
        entry = self._registry.named(name)
        if self._runs_in_sidecar(entry):
            from_thread.run(self._sidecar.load, entry)
        else:
            from_thread.run(self._swapper.load, self._served_model(entry))
        return self._status_builder.model(entry)

    def unload(self) -> Json:
        loaded = self._loader.loaded or self._swapper.loading
        from_thread.run(self._swapper.unload)
        report: Json = {"unloaded": self._registry.source_of(loaded).settings.model_name if loaded else None}
        if small_models := from_thread.run(self._sidecar.supervisor.unload):
            report["small_models"] = small_models
        return report

    def check(self) -> Json:
        """Load the default model, and run the restore self-test on it."""
        served_model = self._served_model(self._registry.default)
        from_thread.run(self._swapper.load, served_model)
        return served_model.check_restore()

    def _try_to_open(self, entry: ModelEntry) -> None:
        with suppress(RequestError):
            if self._runs_in_sidecar(entry):
                from_thread.run(self._sidecar.supervisor.measure, entry)
            else:
                self._served_model(entry)

    def _runs_in_sidecar(self, entry: ModelEntry) -> bool:
        return from_thread.run(self._registry.runs_in_sidecar, entry)

    def _served_model(self, entry: ModelEntry) -> ServedModel:
        return from_thread.run(self._registry.served_model_for, entry)

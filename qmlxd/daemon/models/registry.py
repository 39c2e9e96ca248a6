"""Maps the names that a request may ask for to models. It runs on the event loop; any thread may read it.

The names are the config's, and those that `qmlxctl pull` has recorded. A request only ever picks one of them, so it can
neither name a path nor cause a download.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path

import anyio
import structlog

from qmlxd.core.errors import RequestError, UserError, one_line
from qmlxd.core.pooling import ModelTask
from qmlxd.core.request import Defaults, Sampling
from qmlxd.daemon.models.loader import ModelLoader
from qmlxd.daemon.models.served_model import ServedModel
from qmlxd.models.downloads.pulled import PulledModels
from qmlxd.models.locate import NotDownloadedError, locate_on_disk
from qmlxd.models.names import PoolingModelError, match_name
from qmlxd.models.task import task_of
from qmlxd.settings.settings import Settings
from qmlxd.util.threads import run_in_thread

log = structlog.get_logger()


@dataclass(eq=False)
class ModelSource:
    """A model's folder or hub name, with a context. Several names may share one."""

    settings: Settings  # those of the first such name
    served_model: ServedModel | None = None
    error: Exception | None = None  # why it could not be opened or loaded at the last try
    opening: anyio.Lock = field(default_factory=anyio.Lock)
    folder: Path | None = None  # where `locate` last found it
    task: ModelTask | None = None  # known with the folder
    is_configured: bool = True  # or it is only pulled, and is not opened until it is wanted
    is_removed: bool = False  # by `qmlxctl rm`; a request may still hold its entry


@dataclass(frozen=True, eq=False)
class ModelEntry:
    """A served name, with its model and its defaults for requests."""

    name: str
    source: ModelSource
    defaults: Defaults


class ModelRegistry:
    """Holds the served names, and opens each model when it is first needed.

    `entries` and `sources` are replaced whole and never changed, so that other threads can walk them.
    """

    def __init__(self, settings: Settings, loader: ModelLoader, pulled: PulledModels) -> None:
        self._settings = settings
        self._loader = loader
        self._pulled = pulled
        self._pulled_folders: dict[str, str | None] = {}
        self._reading = anyio.Lock()
        sources: dict[Hashable, ModelSource] = {}
        self.entries: dict[str, ModelEntry] = {}
        for name, chosen in settings.with_pulled(pulled.served_names()).by_name().items():
            source = sources.setdefault(chosen.load_key, ModelSource(chosen))
            self.entries[name] = ModelEntry(name, source, _defaults_of(chosen))
        self.sources = list(sources.values())
        self.default = self.entries[settings.model_name]
        self.configured = self.entries

    async def read_pulled(self) -> list[ModelSource]:
        """Serve the models that are pulled now. Returns the sources that have lost their name, for `drop`."""
        async with self._reading:
            records = await run_in_thread(self._pulled.read)
            for file in records.damaged:
                log.warning("a pulled model's record is damaged; pull that model again", file=str(file))
            served = [model for model in records.models if model.is_served]
            if self._settings.cluster:
                served = [model for model in served if await run_in_thread(model.is_served_beside_cluster)]
            self._pulled_folders = {model.name: model.folder for model in served}
            pulled = {name: self._pulled_entry(name) for name in self._pulled_folders if name not in self.configured}
            self.entries = {self.default.name: self.default} | self.configured | pulled
        in_use = {entry.source for entry in self.entries.values()}
        unnamed = [source for source in self.sources if source not in in_use and not source.is_removed]
        for source in unnamed:
            source.is_removed = True
        return unnamed

    def _pulled_entry(self, name: str) -> ModelEntry:
        """Make the entry that a table with only `model` would. It shares the weights of a name that has them."""
        if name in self.entries:
            return self.entries[name]
        chosen = self._settings.for_model(name)
        source = next((each for each in self.sources if each.settings.model == name and not each.is_removed), None)
        if not source:
            source = ModelSource(chosen, is_configured=False)
            self.sources = [*self.sources, source]
        return ModelEntry(name, source, _defaults_of(source.settings if source.settings.resident else chosen))

    def drop(self, source: ModelSource) -> None:
        """Forget a source that has no name and no open model."""
        self.sources = [each for each in self.sources if each is not source]

    def make_default(self, entry: ModelEntry) -> None:
        """Give `entry` the requests that name no model. A last default that was pulled can be removed from now on."""
        last = self.default.name
        if last in self._pulled_folders and all(table.name != last for table in self._settings.models):
            self.configured = {name: each for name, each in self.configured.items() if name != last}
        self.default = entry
        self.entries = {entry.name: entry} | self.entries

    def find(self, name: object) -> ModelEntry | None:
        """Return the entry of a name, in any letter case. An exact match wins."""
        entries = self.entries
        found = match_name(name, entries) if isinstance(name, str) else None
        return entries[found] if found else None

    def pick(self, name: object) -> ModelEntry:
        """Return the entry for a request's `model`. Anything that is not a known name means the default."""
        return self.find(name) or self.default

    def named(self, name: str | None) -> ModelEntry:
        """Return the entry for a name that the operator typed. An unknown name raises."""
        if name is not None and not self.find(name):
            raise UserError(f"no model is named {name!r}; the daemon serves {', '.join(self.entries)}")
        return self.pick(name)

    def source_of(self, served_model: ServedModel) -> ModelSource:
        return next(source for source in self.sources if source.served_model is served_model)

    async def served_model_for(self, entry: ModelEntry) -> ServedModel:
        """Return an entry's open model, or raise RequestError. A failed one is tried again: it may be there now."""
        try:
            return await self.open(entry.source)
        except Exception as error:
            raise refusal(entry.name, error) from error

    async def locate(self, source: ModelSource) -> Path:
        """Find a model's folder and its task. Raises UserError if it is not on this disk."""
        model = source.settings.model
        if source.is_removed:
            raise NotDownloadedError(f"{model} has been removed")
        folder = await run_in_thread(locate_on_disk, model, self._pulled_folders.get(model))
        source.task = await run_in_thread(task_of, folder)
        source.folder = folder
        return folder

    async def find_task(self, entry: ModelEntry) -> ModelTask | None:
        """Return what a model does, reading its files if that is not yet known. Raises RequestError."""
        source = entry.source
        if not source.task:
            try:
                await self.locate(source)
            except Exception as error:
                self.record_failure(source, error)
                raise refusal(entry.name, error) from error
        return source.task

    async def runs_in_sidecar(self, entry: ModelEntry) -> bool:
        """Whether a model embeds, reranks or is resident. Raises RequestError."""
        return await self.find_task(entry) != "generate" or entry.source.settings.resident

    async def open(self, source: ModelSource) -> ServedModel:
        """Open a model of the worker unless it is open, and record any failure. It never downloads."""
        async with source.opening:
            if not source.served_model:
                try:
                    folder = await self.locate(source)
                    if source.task == "generate" and not source.settings.resident:
                        source.served_model = await self._loader.open(folder, source.settings)
                except Exception as error:
                    self.record_failure(source, error)
                    raise
                source.error = None
                if source.task != "generate":
                    raise PoolingModelError(source.settings.model, str(source.task))
                if not source.served_model:
                    raise UserError("it is resident, so it cannot take the large model's place")
                self._warn_if_not_packed(source, source.served_model)
            return source.served_model

    def _warn_if_not_packed(self, source: ModelSource, served_model: ServedModel) -> None:
        why = served_model.model_info.why_no_packing
        for entry in self.entries.values():
            if why and entry.source is source and entry.defaults.max_num_seqs != 1:
                log.warning("max_num_seqs is not used, and requests run one at a time", model=entry.name, why=why)

    def record_failure(self, source: ModelSource, error: Exception) -> None:
        """Keep a model's error for `status`, and log it unless it repeats the last one."""
        is_known = source.error is not None and one_line(source.error) == one_line(error)
        is_alone = [each for each in self.sources if each.is_configured] == [source]
        ends_the_daemon = is_alone and not source.served_model  # and its exit says why
        if not (is_known or ends_the_daemon):
            log.warning("a model cannot be served", model=source.settings.model, error=one_line(error))
        source.error = error.with_traceback(None)  # its frames may hold a model


def refusal(name: str, error: Exception) -> RequestError:
    """Make the error that a request gets when its model cannot be served."""
    if isinstance(error, NotDownloadedError):
        message = f"the model {name!r} is not downloaded; the daemon's owner can run `qmlxctl pull {name}`"
        return RequestError(message, status=404, code="model_not_found", param="model")
    if isinstance(error, PoolingModelError):
        return RequestError(str(error), code="model_not_supported", param="model")
    return RequestError(f"the model {name!r} cannot be loaded: {one_line(error)}", status=500, code="model_failed")


def removal(source: ModelSource) -> RequestError:
    message = f"the model {source.settings.model!r} has been removed"
    return RequestError(message, status=404, code="model_not_found", param="model")


def _defaults_of(settings: Settings) -> Defaults:
    sampling = Sampling(
        temperature=settings.default_temperature,
        top_p=settings.default_top_p,
        top_k=settings.default_top_k,
        repetition_penalty=settings.default_repetition_penalty,
    )
    return Defaults(sampling, settings.default_thinking, settings.harness_changes, settings.max_num_seqs)

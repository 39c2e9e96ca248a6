"""Decides which small models are in memory, and keeps their process alive. It runs on the event loop.

A model is loaded by its first request, if it fits in the memory that the large model leaves, and is unloaded after
`idle_unload`. The process lives while it holds a model. When the large model needs the memory, the process is killed,
which frees all of it at once. That fails its open requests, as a crash does, and the next request starts a new one.
"""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from functools import partial

import anyio
import structlog
from msgspec.structs import replace

from qmlxd.core.errors import RequestError, UserError
from qmlxd.core.units import MiB, format_bytes
from qmlxd.daemon.models.deadlines import max_read_seconds, read_deadline
from qmlxd.daemon.models.loader import ModelLoader
from qmlxd.daemon.models.registry import ModelEntry, ModelRegistry, ModelSource, refusal, removal
from qmlxd.daemon.sidecar import messages
from qmlxd.daemon.sidecar.process import SidecarProcess
from qmlxd.daemon.sidecar.small_model import Footprint, SmallModel, read_footprint
from qmlxd.daemon.tasks import Tasks
from qmlxd.settings.settings import Settings
from qmlxd.telemetry.metrics import Metrics

log = structlog.get_logger()
PROCESS_BYTES = 384 * MiB  # Python, transformers, MLX and the tokenizers; 140 to 230 MiB were measured on Linux
_POLL_SECONDS = 0.05


class Supervisor:
    """Loads and unloads the small models, and owns their process.

    Any thread may read `models`, `process` and `active_bytes`, and call `fits`.
    """

    def __init__(
        self,
        settings: Settings,
        tasks: Tasks,
        registry: ModelRegistry,
        loader: ModelLoader,
        metrics: Metrics,
        on_reply: Callable[[messages.Answer | messages.Events], None],
        on_drop: Callable[[SmallModel, RequestError], None],
    ) -> None:
        """`on_drop` must end the requests that have been sent for a model."""
        self.models: dict[ModelSource, SmallModel] = {}  # replaced whole, so that other threads can walk it
        self.process: SidecarProcess | None = None
        self.active_bytes = 0  # of MLX, in the process
        self.refusal: RequestError | None = None  # once the daemon is ending
        self._settings = settings
        self._tasks = tasks
        self._registry = registry
        self._loader = loader
        self._metrics = metrics
        self._on_reply = on_reply
        self._on_drop = on_drop
        self._spare_memory = loader.spare_memory
        self._spare_memory.reclaim = partial(asyncio.get_running_loop().call_soon_threadsafe, self._return_memory)
        self._keys = itertools.count(1)
        metrics.sidecar_bytes.set_function(lambda: self.planned_bytes)
        metrics.sidecar_models.set_function(lambda: sum(model.state == "loaded" for model in self.models.values()))

    @property
    def planned_bytes(self) -> int:
        return self._spare_memory.lent_bytes

    async def admit(self, model: SmallModel, name: str) -> None:
        """Begin to load a model, unless it is in memory. Raises RequestError."""
        async with model.admitting:
            if model.state == "unloaded":
                await self._admit(model, name)

    async def measure(self, entry: ModelEntry) -> Footprint:
        """Return a model's sizes, without loading it. Raises RequestError if it cannot be served."""
        model = self.model_of(entry.source)
        async with model.admitting:
            return model.footprint or await self._measure(model, entry.name)

    async def unload(self) -> list[str]:
        """Unload each model once it has no open request. Returns their names."""
        names = []
        for model in self.models.values():
            while model.num_open:
                await anyio.sleep(_POLL_SECONDS)
            if model.state != "unloaded":
                self._unload(model)
                names.append(model.source.settings.model_name)
        return names

    def remove(self, source: ModelSource) -> None:
        """End the requests of a model that has lost its name, and forget it."""
        if source in self.models:
            self._drop(self.models[source], removal(source))
            self.models = {each: model for each, model in self.models.items() if each is not source}

    def forget_prompts(self) -> None:
        """Unload the idle resident models, whose caches hold their last prompts."""
        for model in self._in_memory:
            if model.source.task == "generate" and not model.num_open:
                self._unload(model)

    def fits(self, model: SmallModel, footprint: Footprint) -> bool:
        """Whether a model is in memory, or would be admitted now."""
        needed = _total_bytes([model, *self._busy_beside(model)])
        return model.state != "unloaded" or not self._spare_memory.shortage(needed, footprint.device_working_set)

    def model_of(self, source: ModelSource) -> SmallModel:
        if source not in self.models:
            self.models = self.models | {source: SmallModel(source)}
        return self.models[source]

    def close(self, reason: RequestError) -> None:
        """End the process, and start no other."""
        self.refusal = reason
        self._drop_all(reason)

    # Memory

    async def _measure(self, model: SmallModel, name: str) -> Footprint:
        source = model.source
        try:
            folder = await self._registry.locate(source)
            assert source.task
            with read_deadline(source.settings, weight_bytes=0):
                model.footprint = await self._loader.opener.run(read_footprint, folder, source.task, source.settings)
        except Exception as error:
            model.footprint = None
            self._registry.record_failure(source, error)
            refused = refusal(name, error)
            if source.task != "generate" and type(error) is UserError:  # its files rule it out, and SDKs retry a 500
                refused = RequestError(refused.message, code="model_not_supported", param="model")
            raise refused from error
        assert model.footprint
        return model.footprint

    async def _admit(self, model: SmallModel, name: str) -> None:
        """Borrow a model's memory, and begin to load it. Idle small models make room, the least recently used first."""
        if model.footprint:  # so that a refusal reads no file
            self._check_room(model, name)
        footprint = await self._measure(model, name)  # its files may have changed
        if self.refusal:
            raise self.refusal
        if model.source.is_removed:
            raise removal(model.source)
        while not self._spare_memory.borrow(_total_bytes([model, *self._in_memory]), footprint.device_working_set):
            self._check_room(model, name)
            if idle := [other for other in self._in_memory if not other.num_open]:
                self._unload(min(idle, key=lambda other: other.last_used))
        if (loaded := self._loader.loaded) and loaded.worker:
            loaded.worker.apply_loan()
        source = model.source
        assert source.folder and source.task
        model.state = "loading"
        model.load_seconds_left = max_read_seconds(source.settings, footprint.weight_bytes)
        model.key = next(self._keys)
        settings = replace(source.settings, api_key=None)
        self._running_process().send(messages.LoadModel(model.key, source.folder, source.task, settings))

    def _check_room(self, model: SmallModel, name: str) -> None:
        assert model.footprint
        others = self._busy_beside(model)
        needed = _total_bytes([model])
        shortage = self._spare_memory.shortage(_total_bytes([model, *others]), model.footprint.device_working_set)
        if not shortage:
            return
        takers = []
        if shortage.claimed_bytes:
            takers.append(f"the large model and its running conversations take {format_bytes(shortage.claimed_bytes)}")
        if others:
            takers.append(f"other small models at work take {format_bytes(sum(each.planned_bytes for each in others))}")
        message = f"the model {name!r} does not fit in memory: it needs {format_bytes(needed)}"
        message += f" of {format_bytes(shortage.working_set)}" + "".join(f", and {each}" for each in takers)
        raise RequestError(message, status=503, code="insufficient_memory")

    @property
    def _in_memory(self) -> list[SmallModel]:
        return [model for model in self.models.values() if model.state != "unloaded"]

    def _busy_beside(self, model: SmallModel) -> list[SmallModel]:
        return [other for other in self._in_memory if other is not model and other.num_open]

    def _unload(self, model: SmallModel) -> None:
        assert self.process
        model.state = "unloaded"
        self._spare_memory.reduce_loan(_total_bytes(self._in_memory))
        if self._in_memory:
            self.process.send(messages.UnloadModel(model.key))
        else:
            self.process.kill()
            self.process = None
        log.info("unloaded", model=model.source.settings.model, sidecar=True)

    def _drop(self, model: SmallModel, reason: RequestError) -> None:
        """End a model's requests, and unload it."""
        self._on_drop(model, reason)
        if model.state != "unloaded":
            self._unload(model)

    # The process

    def _running_process(self) -> SidecarProcess:
        if not self.process:
            self.process = SidecarProcess(self._receive, self._settings.stall_seconds)
            self.active_bytes = 0
            self._tasks.start("the sidecar", partial(self._supervise, self.process))
            self._metrics.sidecar_starts.inc()
        return self.process

    async def _supervise(self, process: SidecarProcess) -> None:
        ending = await process.run()
        if process is self.process:
            self._record_death(ending)

    def _record_death(self, ending: str) -> None:
        log.error(f"the sidecar {ending}")
        message = f"the process that runs the small models {ending}; the next request starts a new one"
        self._drop_all(RequestError(message, status=500, code="sidecar_failed"))

    def _return_memory(self) -> None:
        if self.process:
            log.info("the small models give their memory to the large one")
            message = "the small models no longer fit in memory beside the large model and its running conversations"
            self._drop_all(RequestError(message, status=503, code="insufficient_memory"))

    def _drop_all(self, reason: RequestError) -> None:
        for model in self._in_memory:
            self._drop(model, reason)

    def _receive(self, message: messages.ToDaemon) -> None:
        match message:
            case messages.Answer() | messages.Events():
                self._on_reply(message)
            case messages.Loaded(key, error):
                for model in self._in_memory:
                    if model.key == key:
                        self._record_load(model, error)
            case messages.Alive(active_bytes):
                self.active_bytes = active_bytes
                self._unload_idle_models()
                self._end_stalled_load()
            case messages.LogLine(level, fields):
                getattr(log, level)(**fields, sidecar=True)

    def _record_load(self, model: SmallModel, error: str | None) -> None:
        source = model.source
        if error:
            self._registry.record_failure(source, UserError(error))
            self._drop(model, refusal(source.settings.model_name, UserError(error)))
            return
        source.error = None
        model.state = "loaded"
        model.last_used = time.monotonic()
        log.info("loaded", model=source.settings.model, sidecar=True, planned=format_bytes(model.planned_bytes))

    def _unload_idle_models(self) -> None:
        oldest = time.monotonic() - (self._settings.idle_unload or math.inf)
        for model in self._in_memory:
            if model.state == "loaded" and model.last_used < oldest and not model.num_open:
                self._unload(model)

    def _end_stalled_load(self) -> None:
        for model in self._in_memory:
            if model.state == "loading":
                model.load_seconds_left -= messages.HEARTBEAT_SECONDS
                if model.load_seconds_left < 0:
                    self._record_death("has stalled while it loaded a model")


def _total_bytes(models: list[SmallModel]) -> int:
    return PROCESS_BYTES + sum(model.planned_bytes for model in models) if models else 0

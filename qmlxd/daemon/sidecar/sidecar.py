"""Serves the small models' requests through the sidecar. It runs on the event loop; any thread may ask for `status`.

A model is loaded by its first request, if it fits in the memory that the large model leaves, and is unloaded after
`idle_unload`. The process lives while it holds a model. When the large model needs the memory, the process is killed,
which frees all of it at once. That fails its open requests, as a crash does, and the next request starts a new one.
"""

import asyncio
import itertools
import math
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
import structlog
from msgspec.structs import replace

from qmlxd.api.adapter import new_id
from qmlxd.api.backend import Accepted
from qmlxd.core.errors import RequestError, UserError
from qmlxd.core.events import Done, Failed
from qmlxd.core.pooling import PoolingRequest, PoolingResult
from qmlxd.core.progress import Progress
from qmlxd.core.request import Request
from qmlxd.core.status import SidecarRequest, SidecarStatus
from qmlxd.core.units import MiB, format_bytes
from qmlxd.daemon.models.deadlines import max_read_seconds, read_deadline
from qmlxd.daemon.models.loader import ModelLoader
from qmlxd.daemon.models.registry import ModelEntry, ModelRegistry, ModelSource, refusal, removal
from qmlxd.daemon.models.served_model import CANCELLED
from qmlxd.daemon.sidecar import messages
from qmlxd.daemon.sidecar.process import SidecarProcess
from qmlxd.daemon.sidecar.small_model import Footprint, SmallModel, read_footprint
from qmlxd.daemon.tasks import Tasks
from qmlxd.scheduler.job import Emit
from qmlxd.settings.settings import Settings
from qmlxd.telemetry.metrics import Metrics

log = structlog.get_logger()
PROCESS_BYTES = 384 * MiB  # Python, transformers, MLX and a tokenizer or two
_POLL_SECONDS = 0.05


@dataclass(eq=False)
class _OpenRequest:
    id: str
    name: str
    model: SmallModel
    emit: Emit | None
    session: str | None
    answer: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    arrived: float = field(default_factory=time.monotonic)
    is_sent: bool = False
    num_reused: int = 0


class Sidecar:
    """Admits small models, supervises their process, and relays their requests."""

    def __init__(
        self, settings: Settings, tasks: Tasks, registry: ModelRegistry, loader: ModelLoader, metrics: Metrics
    ) -> None:
        self.models: dict[ModelSource, SmallModel] = {}  # replaced whole, so that other threads can walk it
        self._settings = settings
        self._tasks = tasks
        self._registry = registry
        self._loader = loader
        self._metrics = metrics
        self._spare_memory = loader.spare_memory
        self._spare_memory.reclaim = partial(asyncio.get_running_loop().call_soon_threadsafe, self._give_way)
        self._process: SidecarProcess | None = None
        self._requests: dict[str, _OpenRequest] = {}
        self._keys = itertools.count(1)
        self._active_bytes = 0
        self._refusal: RequestError | None = None
        metrics.sidecar_bytes.set_function(lambda: self._spare_memory.lent_bytes)
        metrics.sidecar_models.set_function(lambda: sum(model.state == "loaded" for model in self.models.values()))
        metrics.sidecar_open_requests.set_function(lambda: len(self._requests))

    # Requests

    async def submit(self, entry: ModelEntry, request: Request, id: str, arrived: float, emit: Emit) -> Accepted:
        opened = self._open(id, entry, emit, request.session)
        queued: messages.Queued = await self._ask(opened, messages.Generate(request, arrived))
        return Accepted(**queued._asdict(), cached=lambda: opened.num_reused, counted=anyio.lowlevel.checkpoint)

    async def count_tokens(self, entry: ModelEntry, request: Request) -> int:
        count: int = await self._ask(self._open(new_id("count-"), entry), messages.CountTokens(request))
        return count

    async def pool(self, entry: ModelEntry, request: PoolingRequest) -> PoolingResult:
        result: PoolingResult = await self._ask(self._open(new_id(f"{entry.source.task}-"), entry), request)
        return result

    def cancel(self, id: str) -> bool:
        """Stop a request, and return whether it was open."""
        return id in self._requests and self._fail(self._requests[id], CANCELLED)

    def open_requests(self) -> list[Progress]:
        """List the open requests' ids and sessions. Any thread may call this."""
        requests = self._requests.copy().values()
        return [Progress(opened.id, opened.session or "", 0, 0, 0, opened.arrived) for opened in requests]

    def _open(self, id: str, entry: ModelEntry, emit: Emit | None = None, session: str | None = None) -> _OpenRequest:
        if self._refusal:
            raise self._refusal
        self._requests[id] = _OpenRequest(id, entry.name, self._model_of(entry.source), emit, session)
        return self._requests[id]

    async def _ask(self, opened: _OpenRequest, work: messages.Work) -> Any:
        """Wait for a request's answer. A hang-up ends the request, but not the load: the next keystroke needs that."""
        self._tasks.start("the sidecar", partial(self._send, opened, work))
        try:
            answer = await asyncio.shield(opened.answer)
        except BaseException:
            self._fail(opened, CANCELLED)
            raise
        if isinstance(answer, RequestError):
            raise answer
        return answer

    async def _send(self, opened: _OpenRequest, work: messages.Work) -> None:
        model = opened.model
        try:
            async with model.admitting:
                if model.state == "unloaded":
                    await self._admit(model, opened.name)
                if opened.id in self._requests:
                    assert self._process
                    self._process.send(messages.Serve(opened.id, model.key, work))
                    opened.is_sent = True
        except RequestError as error:
            self._fail(opened, error)
        except RecursionError:
            self._fail(opened, RequestError("the request is nested too deeply"))

    def _fail(self, opened: _OpenRequest, error: RequestError) -> bool:
        """End a request unless it has ended, and return whether it was open."""
        if opened.id not in self._requests:
            return False
        if opened.is_sent and self._process:
            self._process.send(messages.Cancel(opened.id))
        if not opened.answer.done():
            opened.answer.set_result(error)
        elif opened.emit:
            opened.emit([Failed(error)])
        self._close(opened, "cancelled" if error.code == CANCELLED.code else "error")
        return True

    def _close(self, opened: _OpenRequest, finish: str) -> None:
        del self._requests[opened.id]
        opened.model.last_used = time.monotonic()
        self._metrics.sidecar_requests.labels(finish).inc()

    # Models

    async def measure(self, entry: ModelEntry) -> Footprint:
        """Return a model's sizes, without loading it. Raises RequestError if it cannot be served."""
        model = self._model_of(entry.source)
        async with model.admitting:
            return model.footprint or await self._measure(model, entry.name)

    async def load(self, entry: ModelEntry) -> None:
        await self._ask(self._open(new_id("load-"), entry), None)

    async def unload(self) -> list[str]:
        """Unload each model once it has no open request. Returns their names."""
        names = []
        for model in self.models.values():
            while self._is_busy(model):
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
            if model.source.task == "generate" and not self._is_busy(model):
                self._unload(model)

    def fits(self, model: SmallModel, footprint: Footprint) -> bool:
        """Whether a model is in memory, or would be admitted now."""
        needed = _total_bytes([model, *self._busy_beside(model)])
        return model.state != "unloaded" or not self._spare_memory.shortage(needed, footprint.device_working_set)

    def _model_of(self, source: ModelSource) -> SmallModel:
        if source not in self.models:
            self.models = self.models | {source: SmallModel(source)}
        return self.models[source]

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
            raise refusal(name, error) from error
        assert model.footprint
        return model.footprint

    async def _admit(self, model: SmallModel, name: str) -> None:
        """Borrow a model's memory, and begin to load it. Idle small models make room, the least recently used first."""
        if model.footprint:  # so that a refusal reads no file
            self._check_room(model, name)
        footprint = await self._measure(model, name)  # its files may have changed
        if self._refusal:
            raise self._refusal
        if model.source.is_removed:
            raise removal(model.source)
        while not self._spare_memory.borrow(_total_bytes([model, *self._in_memory]), footprint.device_working_set):
            self._check_room(model, name)
            if idle := [other for other in self._in_memory if not self._is_busy(other)]:
                self._unload(min(idle, key=lambda other: other.last_used))
        if (loaded := self._loader.loaded) and loaded.worker:
            loaded.worker.follow_sidecar()
        source = model.source
        assert source.folder and source.task
        model.state = "loading"
        model.load_seconds_left = max_read_seconds(source.settings, footprint.weight_bytes)
        model.key = next(self._keys)
        settings = replace(source.settings, api_key=None)
        self._running_process().send(messages.Load(model.key, source.folder, source.task, settings))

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

    def _is_busy(self, model: SmallModel) -> bool:
        return any(opened.model is model for opened in self._requests.copy().values())

    def _busy_beside(self, model: SmallModel) -> list[SmallModel]:
        return [other for other in self._in_memory if other is not model and self._is_busy(other)]

    def _drop(self, model: SmallModel, reason: RequestError) -> None:
        """End a model's requests, and unload it."""
        for opened in list(self._requests.values()):
            if opened.model is model and opened.is_sent:
                self._fail(opened, reason)
        if model.state != "unloaded":
            self._unload(model)

    def _unload(self, model: SmallModel) -> None:
        assert self._process
        model.state = "unloaded"
        self._spare_memory.reduce_loan(_total_bytes(self._in_memory))
        if self._in_memory:
            self._process.send(messages.Unload(model.key))
        else:
            self._process.kill()
            self._process = None
        log.info("unloaded", model=model.source.settings.model, sidecar=True)

    # The process

    def status(self) -> SidecarStatus | None:
        process = self._process
        now = time.monotonic()
        requests = [
            SidecarRequest(opened.id, opened.name, round(now - opened.arrived, 1))
            for opened in self._requests.copy().values()
        ]
        if not process:
            return SidecarStatus(None, 0, 0, requests) if requests else None
        return SidecarStatus(process.pid, self._spare_memory.lent_bytes, self._active_bytes, requests)

    def close(self, reason: RequestError) -> None:
        """End every request and the process, and refuse later requests."""
        self._refusal = reason
        for opened in list(self._requests.values()):
            self._fail(opened, reason)
        self._drop_all(reason)

    def _running_process(self) -> SidecarProcess:
        if not self._process:
            self._process = SidecarProcess(self._receive, self._settings.stall_seconds)
            self._active_bytes = 0
            self._tasks.start("the sidecar", partial(self._supervise, self._process))
            self._metrics.sidecar_starts.inc()
        return self._process

    async def _supervise(self, process: SidecarProcess) -> None:
        ending = await process.run()
        if process is self._process:
            self._record_death(ending)

    def _record_death(self, ending: str) -> None:
        log.error(f"the sidecar {ending}")
        message = f"the process that runs the small models {ending}; the next request starts a new one"
        self._drop_all(RequestError(message, status=500, code="sidecar_failed"))

    def _give_way(self) -> None:
        if self._process:
            log.info("the small models give their memory to the large one")
            message = "the small models no longer fit in memory beside the large model and its running conversations"
            self._drop_all(RequestError(message, status=503, code="insufficient_memory"))

    def _drop_all(self, reason: RequestError) -> None:
        for model in self._in_memory:
            self._drop(model, reason)

    def _receive(self, message: messages.ToDaemon) -> None:
        match message:
            case messages.Answer(id, value) if id in self._requests:
                self._record_answer(self._requests[id], value)
            case messages.Events(id) if id in self._requests:
                self._relay(self._requests[id], message)
            case messages.Loaded(key, error):
                for model in self._in_memory:
                    if model.key == key:
                        self._record_load(model, error)
            case messages.Heartbeat(active_bytes):
                self._active_bytes = active_bytes
                self._unload_idle_models()
                self._end_stalled_load()
            case messages.LogLine(level, fields):
                getattr(log, level)(**fields, sidecar=True)

    def _record_answer(self, opened: _OpenRequest, value: object) -> None:
        if isinstance(value, RequestError):
            self._fail(opened, value)
            return
        opened.answer.set_result(value)
        if isinstance(value, PoolingResult):
            self._metrics.sidecar_tokens.labels("computed").inc(value.num_tokens)
        if not isinstance(value, messages.Queued):
            self._close(opened, "done")

    def _relay(self, opened: _OpenRequest, message: messages.Events) -> None:
        assert opened.emit
        opened.num_reused = message.num_reused
        opened.emit(message.events)
        match message.events[-1]:
            case Done(usage=usage):
                self._metrics.count_sidecar_usage(usage)
                self._close(opened, "done")
            case Failed():
                self._close(opened, "error")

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
            if model.state == "loaded" and model.last_used < oldest and not self._is_busy(model):
                self._unload(model)

    def _end_stalled_load(self) -> None:
        for model in self._in_memory:
            if model.state == "loading":
                model.load_seconds_left -= messages.HEARTBEAT_SECONDS
                if model.load_seconds_left < 0:
                    self._record_death("has stalled while it loaded a model")


def _total_bytes(models: list[SmallModel]) -> int:
    return PROCESS_BYTES + sum(model.planned_bytes for model in models) if models else 0

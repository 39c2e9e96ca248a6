"""Serves the API's routes: it picks a request's model, and hands the request to the worker or to the sidecar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import anyio

from qmlxd.api.backend import Accepted, ModelCard
from qmlxd.core.errors import RequestError, UserError
from qmlxd.core.monitoring.status import DaemonState, Residence, Status
from qmlxd.core.pooling import EmbedRequest, ModelTask, PoolingRequest, PoolingResult
from qmlxd.core.request import Json, Request
from qmlxd.daemon.models.loader import ModelLoader
from qmlxd.daemon.models.registry import ModelEntry, ModelRegistry, refusal
from qmlxd.daemon.models.served_model import ServedModel
from qmlxd.daemon.models.swapper import ModelSwapper
from qmlxd.daemon.preparer import RequestPreparer
from qmlxd.daemon.sidecar.sidecar import Sidecar
from qmlxd.scheduler.job import Emit
from qmlxd.telemetry.collector import StatsCollector
from qmlxd.telemetry.qmlx_status import qmlx_status

_TASK_WORDS = {"generate": "a model that generates text", "embed": "an embedding model", "rerank": "a reranking model"}
_TO_PULL = {"embed": "sentence-transformers/all-MiniLM-L6-v2", "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2"}


class EngineClient:
    """The API's backend. It runs on the event loop."""

    def __init__(
        self,
        loader: ModelLoader,
        registry: ModelRegistry,
        swapper: ModelSwapper,
        sidecar: Sidecar,
        collector: StatsCollector,
        status: Callable[[], Status],
    ) -> None:
        self.state: DaemonState = "loading"
        self._loader = loader
        self._registry = registry
        self._swapper = swapper
        self._sidecar = sidecar
        self._collector = collector
        self._status = status
        self._takes_requests = anyio.Event()
        self._takes_default_requests = anyio.Event()
        self._preparer = RequestPreparer(loader.documents)

    def take_requests(self, for_default: bool = True) -> None:
        """Start to accept requests. The models are open, so one can be queued while the first still loads.

        While the default model downloads, only its own requests wait.
        """
        self._takes_requests.set()
        if for_default:
            self._takes_default_requests.set()

    def close(self, state: DaemonState, refusal: RequestError) -> None:
        """Answer every request that is being prepared, and every later one, with `refusal`."""
        self.state = state
        self._preparer.close(refusal)
        self._sidecar.close(refusal)
        self.take_requests()

    @property
    def residence(self) -> Residence:
        if self._swapper.loading or self.state == "loading":
            return "loading"
        return "loaded" if self._loader.loaded else "unloaded"

    def name_for(self, asked: object) -> str:
        return self._registry.pick(asked).name

    async def submit(self, request: Request, id: str, arrived: float, emit: Emit) -> Accepted:
        entry = await self._generating_entry(request)
        if entry.source.settings.resident:
            return await self._sidecar.submit(entry, request, id, arrived, emit)
        served_model = await self._served_model_for(entry)
        with self._blaming(entry):
            job = await self._preparer.submit(served_model, request, id, arrived, emit)
        self._swapper.wake()
        progress = job.progress
        return Accepted(
            prompt_tokens=progress.prompt_tokens,
            reasoning_first=job.prompt.in_reasoning,
            cached=lambda: progress.reused,
            sampling=job.sampling,
            session=progress.session,
            counted=self._collector.counted,
        )

    async def count_tokens(self, request: Request) -> int:
        entry = await self._generating_entry(request)
        if entry.source.settings.resident:
            return await self._sidecar.count_tokens(entry, request)
        served_model = await self._served_model_for(entry)
        with self._blaming(entry):
            return await self._preparer.count_tokens(served_model, request)

    async def pool(self, request: PoolingRequest) -> PoolingResult:
        entry = await self._pooling_entry(request.model, "embed" if isinstance(request, EmbedRequest) else "rerank")
        request.model = entry.name
        return await self._sidecar.pool(entry, request)

    async def cards(self) -> list[ModelCard]:
        await self._when_open()
        return [await self._card(entry) for entry in self._registry.entries.values()]

    async def cancel(self, id: str) -> bool:
        if self._sidecar.cancel(id):
            return True
        served_models = self._loader.served_models
        return await anyio.to_thread.run_sync(lambda: any(served_model.cancel(id) for served_model in served_models))

    def qmlx_status(self) -> Json:
        return qmlx_status(self._status(), steps=self._loader.heartbeat.beats)

    def metrics(self) -> bytes:
        return self._collector.metrics.render()

    async def _card(self, entry: ModelEntry) -> ModelCard:
        if entry.source is self._registry.default.source and not self._takes_default_requests.is_set():
            return ModelCard(entry.name, context=None, reads_images=False)  # it is downloading
        try:
            if await self._registry.runs_in_sidecar(entry):
                footprint = await self._sidecar.supervisor.measure(entry)
                return ModelCard(entry.name, footprint.context, reads_images=False, task=entry.source.task)
            served_model = await self._registry.served_model_for(entry)
        except RequestError:
            return ModelCard(entry.name, context=None, reads_images=False, task=entry.source.task)
        return ModelCard(entry.name, served_model.context, served_model.sees_images, "generate")

    async def _generating_entry(self, request: Request) -> ModelEntry:
        """Pick a request's model, and give it that name's defaults. A resident one waits for no other to open."""
        if not self._registry.pick(request.model).source.settings.resident:
            await self._when_open()
        entry = self._registry.pick(request.model)
        if entry.source is self._registry.default.source:
            await self._takes_default_requests.wait()
            await self._when_open()
        await self._require_task(entry, "generate")
        request.defaults = entry.defaults
        return entry

    async def _pooling_entry(self, name: str, task: ModelTask) -> ModelEntry:
        """Find the model that a request names. It is never the default, whose vectors would match no others."""
        if not self._registry.find(name):
            await self._when_open()  # the pulled models may not have been read yet
        if entry := self._registry.find(name):
            await self._require_task(entry, task)
            return entry
        names = []
        for entry in self._registry.entries.values():
            with suppress(RequestError):
                if await self._registry.runs_in_sidecar(entry) and entry.source.task == task:
                    names.append(entry.name)
        advice = f"choose one of {', '.join(names)}" if names else f"get one with `qmlxctl pull {_TO_PULL[task]}`"
        if not name:
            raise RequestError(f"`model` must name {_TASK_WORDS[task]}; {advice}", param="model")
        raise RequestError(
            f"no model is named {name!r:.200}; {advice}", status=404, code="model_not_found", param="model"
        )

    async def _require_task(self, entry: ModelEntry, task: ModelTask) -> None:
        if entry.source is self._registry.default.source and task != "generate":
            actual: ModelTask | None = "generate"  # it may not be on disk yet
        else:
            actual = await self._registry.find_task(entry)
        if actual and actual != task:
            message = f"the model {entry.name!r} is {_TASK_WORDS[actual]}, and this route needs {_TASK_WORDS[task]}"
            raise RequestError(message, code="model_not_supported", param="model")

    async def _served_model_for(self, entry: ModelEntry) -> ServedModel:
        with anyio.CancelScope(shield=True):  # a hang-up must not leave a model half open
            served_model = await self._swapper.served_model_for(entry)
        self._preparer.raise_if_closed()
        return served_model

    @contextmanager
    def _blaming(self, entry: ModelEntry) -> Iterator[None]:
        """Record an error that is the model's: its tokenizer is read at its first request."""
        try:
            yield
        except UserError as error:
            self._registry.record_failure(entry.source, error)
            raise refusal(entry.name, error) from error

    async def _when_open(self) -> None:
        """Hold a request until the models are open, because some clients give up quickly on a 503."""
        await self._takes_requests.wait()
        self._preparer.raise_if_closed()

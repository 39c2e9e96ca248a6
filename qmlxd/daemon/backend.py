"""Serves the API's routes: it picks a request's model, prepares the request on a thread, and queues its job."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import anyio

from qmlxd.api.backend import Accepted, ModelCard
from qmlxd.core.documents import DocumentPart
from qmlxd.core.errors import RequestError, UserError
from qmlxd.core.request import Json, Request
from qmlxd.core.status import DaemonState, Residence, Status
from qmlxd.daemon.models.loader import ModelLoader
from qmlxd.daemon.models.registry import ModelEntry, ModelRegistry, refusal
from qmlxd.daemon.models.served_model import ServedModel
from qmlxd.daemon.models.swapper import ModelSwapper
from qmlxd.scheduler.job import Emit
from qmlxd.telemetry.collector import StatsCollector
from qmlxd.telemetry.qmlx_status import qmlx_status

T = TypeVar("T")
_LARGE_PIXELS = 2**24


class EngineClient:
    """The API's backend. It runs on the event loop, and hands all slow work to bounded pools of threads."""

    def __init__(
        self,
        loader: ModelLoader,
        registry: ModelRegistry,
        swapper: ModelSwapper,
        collector: StatsCollector,
        status: Callable[[], Status],
    ) -> None:
        self.state: DaemonState = "loading"
        self._loader = loader
        self._registry = registry
        self._swapper = swapper
        self._collector = collector
        self._status = status
        self._takes_requests = anyio.Event()
        self._takes_default_requests = anyio.Event()
        self._refusal: RequestError | None = None
        # Requests that may take seconds to prepare have threads of their own, so that they hold up no other.
        self._for_large = anyio.CapacityLimiter(2)
        self._for_constrained = anyio.CapacityLimiter(16)  # these mostly wait for a child process
        self._for_others = anyio.CapacityLimiter(8)
        # A small file may hold many pixels. Requests take turns on these threads, one image at a time.
        self._for_images = anyio.CapacityLimiter(4)
        self._for_large_images = anyio.CapacityLimiter(1)  # each takes hundreds of megabytes
        self._preparing_scopes: set[anyio.CancelScope] = set()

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
        self._refusal = refusal
        for scope in self._preparing_scopes:
            scope.cancel()
        self.take_requests()

    @property
    def residence(self) -> Residence:
        if self._swapper.loading or self.state == "loading":
            return "loading"
        return "loaded" if self._loader.loaded else "unloaded"

    def name_for(self, asked: object) -> str:
        return self._registry.pick(asked).name

    async def submit(self, request: Request, id: str, arrived: float, emit: Emit) -> Accepted:
        served_model = await self._served_model_for(request)
        submit = partial(served_model.submit, request, id, arrived, emit)
        job = await self._prepare(served_model, request, served_model.context, submit)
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
        served_model = await self._served_model_for(request)
        count = partial(served_model.count_tokens, request)
        return await self._prepare(served_model, request, served_model.max_counted_tokens, count)

    async def cards(self) -> list[ModelCard]:
        await self._when_open()
        return [await self._card(entry) for entry in self._registry.entries.values()]

    async def cancel(self, id: str) -> bool:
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
            served_model = await self._registry.served_model_for(entry)
        except RequestError:
            return ModelCard(entry.name, context=None, reads_images=False)
        return ModelCard(entry.name, served_model.context, served_model.sees_images)

    async def _served_model_for(self, request: Request) -> ServedModel:
        await self._when_open()
        entry = self._registry.pick(request.model)
        if entry.source is self._registry.default.source:
            await self._takes_default_requests.wait()
            await self._when_open()
        with anyio.CancelScope(shield=True):  # a hang-up must not leave a model half open
            served_model = await self._swapper.served_model_for(entry)
        request.defaults = entry.defaults
        return served_model

    async def _prepare(self, served_model: ServedModel, request: Request, max_tokens: int, work: Callable[[], T]) -> T:
        """Read the request's documents, decode its images, and then run `work`. Cancelling stops it between two."""
        try:
            with served_model.preparing(request):
                if any(isinstance(part, DocumentPart) for part in request.images):
                    await self._read_documents(served_model, request, max_tokens)
                if request.images:
                    await self._decode_images(served_model, request, max_tokens)
                return await self._run_in_thread(work, self._threads_for(request))
        except UserError as error:  # its tokenizer is read at its first request
            entry = self._registry.pick(request.model)
            self._registry.record_failure(entry.source, error)
            raise refusal(entry.name, error) from error

    async def _read_documents(self, served_model: ServedModel, request: Request, max_tokens: int) -> None:
        """Put the documents' text into the request's messages. A hang-up or `close` ends a PDF's reader."""
        model = served_model.document_model()
        with anyio.CancelScope() as scope:
            self._preparing_scopes.add(scope)
            try:
                await self._when_open()
                request.messages = await self._loader.documents.process(request, model, max_tokens)
            finally:
                self._preparing_scopes.remove(scope)
        await self._when_open()

    async def _decode_images(self, served_model: ServedModel, request: Request, max_tokens: int) -> None:
        """Decode one image at a time, each on a thread from the pool for its size."""
        steps = served_model.decode_images(request, max_tokens)
        threads = self._threads_for(request)  # the first step reads only headers
        while (num_pixels := await self._run_in_thread(lambda: next(steps, None), threads)) is not None:
            threads = self._for_large_images if num_pixels > _LARGE_PIXELS else self._for_images

    async def _run_in_thread(self, work: Callable[[], T], threads: anyio.CapacityLimiter) -> T:
        """Run `work` within a pool's limit. A hang-up waits for work that has begun; `close` abandons it."""
        async with threads:
            with anyio.CancelScope(shield=True) as scope:
                self._preparing_scopes.add(scope)
                try:
                    await self._when_open()
                    own_thread = anyio.CapacityLimiter(1)
                    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=own_thread)
                finally:
                    self._preparing_scopes.remove(scope)
        assert self._refusal
        raise self._refusal

    async def _when_open(self) -> None:
        """Hold a request until the models are open, because some clients give up quickly on a 503."""
        await self._takes_requests.wait()
        if self._refusal:
            raise self._refusal

    def _threads_for(self, request: Request) -> anyio.CapacityLimiter:
        if request.large:
            return self._for_large
        return self._for_constrained if request.needs_grammar else self._for_others

"""What the API's routes ask of the daemon. It runs on the event loop, and hands slow work to threads."""

from collections.abc import Callable

import anyio

from qmlxd.api.backend import Accepted
from qmlxd.core.errors import RequestError
from qmlxd.core.request import Json, Request
from qmlxd.core.status import DaemonState, Status
from qmlxd.daemon.lifecycle import Lifecycle
from qmlxd.daemon.service import Service
from qmlxd.scheduler.job import Emit
from qmlxd.telemetry.ledger import Ledger
from qmlxd.telemetry.qmlx_status import qmlx_status


class Front:
    def __init__(self, lifecycle: Lifecycle, ledger: Ledger, status: Callable[[], Status]) -> None:
        self.state: DaemonState = "loading"
        self._lifecycle = lifecycle
        self._ledger = ledger
        self._status = status
        self._loading_is_over = anyio.Event()
        self._refusal: RequestError | None = None
        # Requests that may take seconds to prepare have threads of their own, so that they hold up no other.
        self._for_large = anyio.CapacityLimiter(2)
        self._for_images = anyio.CapacityLimiter(4)  # a small file may hold many pixels
        self._for_constrained = anyio.CapacityLimiter(16)  # these mostly wait for a child process
        self._for_others = anyio.CapacityLimiter(8)

    def open(self) -> None:
        self.state = "ready"
        self._loading_is_over.set()

    def close(self, state: DaemonState, refusal: RequestError) -> None:
        self.state = state
        self._refusal = refusal
        self._loading_is_over.set()

    async def submit(self, request: Request, id: str, arrived: float, emit: Emit) -> Accepted:
        service = await self._when_ready()
        limiter = self._threads_for(request)
        job = await anyio.to_thread.run_sync(service.submit, request, id, arrived, emit, limiter=limiter)
        progress = job.progress
        return Accepted(
            prompt_tokens=progress.prompt_tokens,
            reasoning_first=job.prompt.in_reasoning,
            cached=lambda: progress.reused,
            sampling=job.sampling,
            session=progress.session,
        )

    async def count_tokens(self, request: Request) -> int:
        service = await self._when_ready()
        return await anyio.to_thread.run_sync(service.intake.count_tokens, request, limiter=self._threads_for(request))

    async def context(self) -> int:
        service = await self._when_ready()
        return service.context

    async def sees(self) -> bool:
        service = await self._when_ready()
        return service.sees

    async def cancel(self, id: str) -> bool:
        service = self._lifecycle.service
        return service is not None and await anyio.to_thread.run_sync(service.cancel, id)

    def qmlx_status(self) -> Json:
        service = self._lifecycle.service
        return qmlx_status(self._status(), steps=service.worker.pulse.beats if service else 0)

    def metrics(self) -> bytes:
        return self._ledger.metrics.render()

    async def _when_ready(self) -> Service:
        """A request is held while the model loads, because some clients give up quickly on a 503."""
        await self._loading_is_over.wait()
        if self._refusal:
            raise self._refusal
        service = self._lifecycle.service
        assert service, "the front is open only while a model is loaded"
        return service

    def _threads_for(self, request: Request) -> anyio.CapacityLimiter:
        if request.large:
            return self._for_large
        if request.images:
            return self._for_images
        return self._for_constrained if request.constrained else self._for_others

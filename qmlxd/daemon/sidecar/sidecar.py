"""Relays the small models' requests to the sidecar, and their answers back. It runs on the event loop."""

import asyncio
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio

from qmlxd.api.adapter import new_id
from qmlxd.api.backend import Accepted
from qmlxd.core.errors import RequestError
from qmlxd.core.events import Done, Failed
from qmlxd.core.monitoring.progress import Progress
from qmlxd.core.monitoring.status import SidecarRequest, SidecarStatus
from qmlxd.core.pooling import PoolingRequest, PoolingResult
from qmlxd.core.request import Request
from qmlxd.daemon.models.loader import ModelLoader
from qmlxd.daemon.models.registry import ModelEntry, ModelRegistry
from qmlxd.daemon.models.served_model import CANCELLED
from qmlxd.daemon.sidecar import messages
from qmlxd.daemon.sidecar.small_model import SmallModel
from qmlxd.daemon.sidecar.supervisor import Supervisor
from qmlxd.daemon.tasks import Tasks
from qmlxd.scheduler.job import Emit
from qmlxd.settings.settings import Settings
from qmlxd.telemetry.metrics import Metrics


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
    """Holds the open requests. Any thread may call `open_requests` and `status`."""

    def __init__(
        self, settings: Settings, tasks: Tasks, registry: ModelRegistry, loader: ModelLoader, metrics: Metrics
    ) -> None:
        self.supervisor = Supervisor(settings, tasks, registry, loader, metrics, self._receive, self._fail_sent)
        self._tasks = tasks
        self._metrics = metrics
        self._requests: dict[str, _OpenRequest] = {}
        metrics.sidecar_open_requests.set_function(lambda: len(self._requests))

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

    async def load(self, entry: ModelEntry) -> None:
        await self._ask(self._open(new_id("load-"), entry), None)

    def cancel(self, id: str) -> bool:
        """Stop a request, and return whether it was open."""
        return id in self._requests and self._fail(self._requests[id], CANCELLED)

    def open_requests(self) -> list[Progress]:
        """List the open requests' ids and sessions."""
        requests = self._requests.copy().values()
        return [Progress(opened.id, opened.session or "", 0, 0, 0, opened.arrived) for opened in requests]

    def status(self) -> SidecarStatus | None:
        supervisor = self.supervisor
        process = supervisor.process
        now = time.monotonic()
        requests = [
            SidecarRequest(opened.id, opened.name, round(now - opened.arrived, 1))
            for opened in self._requests.copy().values()
        ]
        if not process:
            return SidecarStatus(None, 0, 0, requests) if requests else None
        return SidecarStatus(process.pid, supervisor.planned_bytes, supervisor.active_bytes, requests)

    def close(self, reason: RequestError) -> None:
        """End every request and the process, and refuse later requests."""
        for opened in list(self._requests.values()):
            self._fail(opened, reason)
        self.supervisor.close(reason)

    def _open(self, id: str, entry: ModelEntry, emit: Emit | None = None, session: str | None = None) -> _OpenRequest:
        if self.supervisor.refusal:
            raise self.supervisor.refusal
        model = self.supervisor.model_of(entry.source)
        model.num_open += 1
        self._requests[id] = _OpenRequest(id, entry.name, model, emit, session)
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
        try:
            await self.supervisor.admit(opened.model, opened.name)
            if opened.id in self._requests:
                assert self.supervisor.process
                self.supervisor.process.send(messages.Serve(opened.id, opened.model.key, work))
                opened.is_sent = True
        except RequestError as error:
            self._fail(opened, error)
        except RecursionError:
            self._fail(opened, RequestError("the request is nested too deeply"))

    def _fail(self, opened: _OpenRequest, error: RequestError) -> bool:
        """End a request unless it has ended, and return whether it was open."""
        if opened.id not in self._requests:
            return False
        if opened.is_sent and self.supervisor.process:
            self.supervisor.process.send(messages.Cancel(opened.id))
        if not opened.answer.done():
            opened.answer.set_result(error)
        elif opened.emit:
            opened.emit([Failed(error)])
        self._close(opened, "cancelled" if error.code == CANCELLED.code else "error")
        return True

    def _fail_sent(self, model: SmallModel, error: RequestError) -> None:
        for opened in list(self._requests.values()):
            if opened.model is model and opened.is_sent:
                self._fail(opened, error)

    def _close(self, opened: _OpenRequest, finish: str) -> None:
        del self._requests[opened.id]
        opened.model.num_open -= 1
        opened.model.last_used = time.monotonic()
        self._metrics.sidecar_requests.labels(finish).inc()

    def _receive(self, message: messages.Answer | messages.Events) -> None:
        opened = self._requests.get(message.id)  # it may have been cancelled
        if opened and isinstance(message, messages.Answer):
            self._record_answer(opened, message.value)
        elif opened and isinstance(message, messages.Events):
            self._relay(opened, message)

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

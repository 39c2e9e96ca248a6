"""The task that loads and unloads models as `scheduler/rota.py` says. It runs on the event loop."""

import math
import time
from dataclasses import dataclass, field

import anyio

from qmlxd.core.errors import RequestError, UserError, one_line
from qmlxd.daemon.catalog import Catalog, refusal
from qmlxd.daemon.lifecycle import FilesChangedError, Lifecycle
from qmlxd.daemon.service import Service
from qmlxd.engine.protocol import EngineLostError
from qmlxd.scheduler import rota

_LOOK_AGAIN_SECONDS = 0.1  # while somebody waits for a busy model to fall idle
_LONGEST_SLEEP_SECONDS = 60


@dataclass
class _Asked:
    """A load or an unload that the operator waits for."""

    since: float = field(default_factory=time.monotonic)
    over: anyio.Event = field(default_factory=anyio.Event)
    error: Exception | None = None

    def end(self, error: Exception | None = None) -> None:
        self.error = error
        self.over.set()

    async def wait(self) -> None:
        await self.over.wait()
        if self.error:
            raise UserError(one_line(self.error))


class Rotation:
    def __init__(self, lifecycle: Lifecycle, catalog: Catalog, idle_seconds: float) -> None:
        """With `idle_seconds` of 0, a model stays until another is wanted."""
        self.loading: Service | None = None  # any thread may read it
        self._lifecycle = lifecycle
        self._catalog = catalog
        self._idle_seconds = idle_seconds or math.inf
        self._woken = anyio.Event()
        self._loads_asked: dict[Service, _Asked] = {}
        self._unload_asked: _Asked | None = None
        self._left_at: dict[Service, float] = {}
        self._loaded_at = 0.0
        self._wanted_at = 0.0  # when the model in memory was last asked for, by a load or by the operator
        self._switch_seconds = 0.0

    def wake(self) -> None:
        """A job has been queued."""
        self._woken.set()

    async def load(self, service: Service) -> None:
        """In its turn, as a job would have it loaded."""
        asked = self._loads_asked.setdefault(service, _Asked())
        self.wake()
        await asked.wait()

    async def unload(self) -> None:
        """Once the model in memory has no open request."""
        self._unload_asked = asked = self._unload_asked or _Asked()
        self.wake()
        await asked.wait()

    def close(self, reason: RequestError) -> None:
        """`run` has been cancelled."""
        for asked in filter(None, [*self._loads_asked.values(), self._unload_asked]):
            asked.end(reason)

    async def bring_in(self, service: Service) -> None:
        """At once. Raises what the load raises."""
        started = time.monotonic()
        self.loading = service
        try:
            await self._send_out()
            await self._lifecycle.load(service)
        finally:
            self.loading = None
        self._loaded_at = self._wanted_at = time.monotonic()
        self._switch_seconds = self._loaded_at - started
        self._catalog.source_of(service).error = None

    async def run(self) -> None:
        while True:
            self._woken = anyio.Event()
            self._answer_the_operator()
            idle_seconds = 0 if self._unload_asked else self._idle_seconds
            match rota.next_move(time.monotonic(), self._tenant(), self._waiting(), idle_seconds):
                case rota.Load(service):
                    await self._switch_to(service)
                case rota.Unload():
                    await self._send_out()
                case rota.Wait(seconds):
                    with anyio.move_on_after(min(max(seconds, _LOOK_AGAIN_SECONDS), _LONGEST_SLEEP_SECONDS)):
                        await self._woken.wait()

    def _answer_the_operator(self) -> None:
        loaded = self._lifecycle.loaded
        if loaded and loaded in self._loads_asked:
            self._wanted_at = time.monotonic()
            self._loads_asked.pop(loaded).end()
        if not loaded and self._unload_asked:
            self._unload_asked.end()
            self._unload_asked = None

    def _tenant(self) -> rota.Tenant | None:
        loaded = self._lifecycle.loaded
        if not loaded:
            return None
        idle_since = loaded.jobs.idle_since
        if idle_since is not None:
            idle_since = max(idle_since, self._wanted_at)
        return rota.Tenant(self._loaded_at, self._switch_seconds, idle_since)

    def _waiting(self) -> dict[Service, float]:
        """A model whose jobs were paused goes to the back."""
        waiting = {service: asked.since for service, asked in self._loads_asked.items()}
        for service in self._lifecycle.services:
            arrival = service.jobs.first_arrival
            if arrival is not None and service is not self._lifecycle.loaded:
                waiting[service] = max(arrival, self._left_at.get(service, arrival))
        return waiting

    async def _send_out(self) -> None:
        leaving = self._lifecycle.loaded
        if leaving:
            await self._lifecycle.unload()
            self._left_at[leaving] = time.monotonic()

    async def _switch_to(self, service: Service) -> None:
        try:
            with self._lifecycle.watched_load(service):
                await self.bring_in(service)
        except EngineLostError:
            raise
        except Exception as error:  # noqa: BLE001 - whatever is wrong with a model fails only its own requests
            await self.fail(service, error)

    async def fail(self, service: Service, error: Exception) -> None:
        """It could not be loaded."""
        source = self._catalog.source_of(service)
        if isinstance(error, FilesChangedError):
            source.service = None
            self._left_at.pop(service, None)
            await self._lifecycle.forget(service, RequestError(f"{error}; try again", status=503, code="model_changed"))
        else:
            self._catalog.note_failure(source, error)
            service.jobs.stop_all(refusal(source.settings.model_name, error))
        if asked := self._loads_asked.pop(service, None):
            asked.end(error)

"""The task that loads and unloads models as swap_policy.py says. It runs on the event loop."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio

from qmlxd.core.errors import RequestError, UserError, one_line
from qmlxd.core.units import format_duration
from qmlxd.daemon.models import swap_policy
from qmlxd.daemon.models.loader import FilesChangedError, ModelLoader
from qmlxd.daemon.models.registry import ModelEntry, ModelRegistry, ModelSource, refusal, removal
from qmlxd.daemon.models.served_model import ServedModel
from qmlxd.engine.protocol import EngineLostError

_MIN_SLEEP_SECONDS = 0.1  # while somebody waits for a busy model to fall idle
_MAX_SLEEP_SECONDS = 60


@dataclass
class _PendingCommand:
    """A load, an unload or a removal that the operator waits for."""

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


class BackoffError(UserError):
    """A load was not tried, because the last one failed a short while ago."""


class _Backoff(NamedTuple):
    """The time after a failed load, in which that model's requests are refused."""

    reason: str
    seconds: float
    until: float


class ModelSwapper:
    """Swaps models for queued jobs and for the operator's commands, and backs off from one that fails to load."""

    def __init__(self, loader: ModelLoader, registry: ModelRegistry, idle_seconds: float) -> None:
        """With `idle_seconds` of 0, a model stays until another is wanted."""
        self.loading: ServedModel | None = None  # any thread may read it
        self._loader = loader
        self._registry = registry
        self._idle_seconds = idle_seconds or math.inf
        self._woken = anyio.Event()
        self._pending_loads: dict[ServedModel, _PendingCommand] = {}
        self._pending_unload: _PendingCommand | None = None
        self._pending_removals: dict[ModelSource, _PendingCommand] = {}
        self._unloaded_at: dict[ServedModel, float] = {}
        self._backoffs: dict[ServedModel, _Backoff] = {}
        self._loaded_at = 0.0
        self._wanted_at = 0.0  # when the model in memory was last asked for, by a load or by the operator
        self._load_seconds = 0.0

    def wake(self) -> None:
        """Make `run` look again, because a job or a command has come."""
        self._woken.set()

    async def served_model_for(self, entry: ModelEntry) -> ServedModel:
        """Return the open model for a request, opened anew if its engine has seen its files change."""
        served_model = await self._registry.served_model_for(entry)
        if not _has_changed(served_model):
            return served_model
        with suppress(UserError):  # which says that they have changed
            await self.load(served_model)
        return await self._registry.served_model_for(entry)

    async def load(self, served_model: ServedModel) -> None:
        """Load a model in its turn, as a job would, but with no backoff."""
        if served_model not in self._loader.served_models:
            raise UserError(f"{served_model.settings.model} has just been changed or removed")
        pending = self._pending_loads.setdefault(served_model, _PendingCommand())
        self.wake()
        await pending.wait()

    async def unload(self) -> None:
        """Unload the model in memory, once it has no open request."""
        self._pending_unload = pending = self._pending_unload or _PendingCommand()
        self.wake()
        await pending.wait()

    async def remove(self, source: ModelSource) -> None:
        """End the requests of a model that has lost its name, unload it, and close its store."""
        async with source.opening:  # so that an open that has begun is over
            if source.served_model:
                source.served_model.jobs.close(removal(source))
        pending = self._pending_removals.setdefault(source, _PendingCommand())
        self.wake()
        await pending.wait()

    def close(self, reason: RequestError) -> None:
        """Fail the operator's pending commands. Call it after cancelling `run`."""
        commands = [*self._pending_loads.values(), *self._pending_removals.values(), self._pending_unload]
        for pending in filter(None, commands):
            pending.end(reason)

    async def swap_in(self, served_model: ServedModel) -> None:
        """Load a model at once, and raise if that fails. The one in memory stays if this one's files are bad."""
        self.loading = served_model
        try:
            await self._loader.check_files(served_model)
            self._refuse_during_backoff(served_model)
            await self._swap_out()
            started = time.monotonic()
            await self._load_or_back_off(served_model)
        finally:
            self.loading = None
        self._loaded_at = self._wanted_at = time.monotonic()
        self._load_seconds = self._loaded_at - started
        self._registry.source_of(served_model).error = None

    async def run(self) -> None:
        """Follow the policy until cancelled."""
        while True:
            self._woken = anyio.Event()
            await self._drop_removed()
            await self._drop_if_changed()
            await self._refuse_failed_models()
            self._finish_pending_commands()
            idle_seconds = 0 if self._pending_unload else self._idle_seconds
            match swap_policy.next_move(time.monotonic(), self._resident(), self._waiting(), idle_seconds):
                case swap_policy.Load(served_model):
                    await self._swap_in_or_fail(served_model)
                case swap_policy.Unload():
                    await self._swap_out()
                case swap_policy.Wait(seconds):
                    with anyio.move_on_after(min(max(seconds, _MIN_SLEEP_SECONDS), _MAX_SLEEP_SECONDS)):
                        await self._woken.wait()

    async def _drop_removed(self) -> None:
        for source in list(self._pending_removals):
            if served_model := source.served_model:
                if served_model is self._loader.loaded:
                    await self._swap_out()
                await self._forget(served_model, removal(source))
                if pending := self._pending_loads.pop(served_model, None):
                    pending.end(removal(source))
            await self._loader.stores.unreserve(source.settings)
            self._registry.drop(source)
            self._pending_removals.pop(source).end()

    async def _drop_if_changed(self) -> None:
        """Unload a model whose files have changed. Its requests get a 503, and the next one opens it anew."""
        loaded = self._loader.loaded
        if loaded and _has_changed(loaded):
            error = FilesChangedError(loaded)
            loaded.jobs.close(_try_again(error))
            await self._swap_out()
            await self._fail(loaded, error)

    async def _refuse_failed_models(self) -> None:
        """Fail the requests of models in backoff now, instead of making them wait for a swap."""
        for served_model in self._waiting():
            if self._backoff_left(served_model) > 0:
                await self._swap_in_or_fail(served_model)

    def _backoff_left(self, served_model: ServedModel) -> float:
        backoff = self._backoffs.get(served_model)
        if not backoff or served_model in self._pending_loads:
            return 0
        return backoff.until - time.monotonic()

    def _refuse_during_backoff(self, served_model: ServedModel) -> None:
        left = self._backoff_left(served_model)
        if left > 0:
            reason = self._backoffs[served_model].reason
            raise BackoffError(f"{reason:.300}; the next try is in {format_duration(left)}, or at `qmlxctl load`")

    async def _load_or_back_off(self, served_model: ServedModel) -> None:
        last = self._backoffs.pop(served_model, None)
        try:
            await self._loader.load(served_model)
        except Exception as error:
            if served_model not in self._pending_loads:
                seconds = swap_policy.next_backoff(last.seconds if last else 0)
                self._backoffs[served_model] = _Backoff(one_line(error), seconds, time.monotonic() + seconds)
            raise

    def _finish_pending_commands(self) -> None:
        loaded = self._loader.loaded
        if loaded and loaded in self._pending_loads:
            self._wanted_at = time.monotonic()
            self._pending_loads.pop(loaded).end()
        if not loaded and self._pending_unload:
            self._pending_unload.end()
            self._pending_unload = None

    def _resident(self) -> swap_policy.ResidentModel | None:
        loaded = self._loader.loaded
        if not loaded:
            return None
        idle_since = loaded.jobs.idle_since
        if idle_since is not None:
            idle_since = max(idle_since, self._wanted_at)
        return swap_policy.ResidentModel(self._loaded_at, self._load_seconds, idle_since)

    def _waiting(self) -> dict[ServedModel, float]:
        """Return when each wanted model began to wait. One whose jobs were preempted goes to the back."""
        waiting = {served_model: pending.since for served_model, pending in self._pending_loads.items()}
        for served_model in self._loader.served_models:
            arrival = served_model.jobs.first_arrival
            if arrival is not None and served_model is not self._loader.loaded:
                waiting[served_model] = max(arrival, self._unloaded_at.get(served_model, arrival))
        return waiting

    async def _swap_out(self) -> None:
        leaving = self._loader.loaded
        if leaving:
            await self._loader.unload()
            self._unloaded_at[leaving] = time.monotonic()

    async def _swap_in_or_fail(self, served_model: ServedModel) -> None:
        try:
            await self.swap_in(served_model)
        except EngineLostError:
            raise
        except Exception as error:  # noqa: BLE001 - whatever is wrong with a model fails only its own requests
            await self._fail(served_model, error)

    async def _fail(self, served_model: ServedModel, error: Exception) -> None:
        """End the requests of a model that could not be loaded."""
        source = self._registry.source_of(served_model)
        if isinstance(error, FilesChangedError):
            await self._forget(served_model, _try_again(error))
        else:
            if not isinstance(error, BackoffError):  # its cause has been noted
                self._registry.record_failure(source, error)
            served_model.jobs.stop_all(refusal(source.settings.model_name, error))
        if pending := self._pending_loads.pop(served_model, None):
            pending.end(error)

    async def _forget(self, served_model: ServedModel, reason: RequestError) -> None:
        """Close a model that is not in memory."""
        self._registry.source_of(served_model).served_model = None
        self._unloaded_at.pop(served_model, None)
        self._backoffs.pop(served_model, None)
        await self._loader.forget(served_model, reason)


def _has_changed(served_model: ServedModel) -> bool:
    return served_model.engine is not None and served_model.engine.files_changed()


def _try_again(error: FilesChangedError) -> RequestError:
    return RequestError(f"{error}; try again", status=503, code="model_changed")

"""Wires the parts into one task group, and ends them in order at a signal or at the first failure."""

import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import structlog

from qmlxd.api import heap
from qmlxd.api.access import is_loopback
from qmlxd.api.app import make_app
from qmlxd.api.responses_memory import Memory
from qmlxd.api.server import BACKLOG, serve
from qmlxd.core.errors import RequestError, UserError, one_line
from qmlxd.core.status import CacheStatus, Status
from qmlxd.daemon import sockets
from qmlxd.daemon.admin import Admin
from qmlxd.daemon.front import Front
from qmlxd.daemon.lifecycle import Lifecycle
from qmlxd.daemon.tasks import Failure, Tasks
from qmlxd.models.locate import locate, locate_head
from qmlxd.settings import paths
from qmlxd.settings.settings import Settings
from qmlxd.store.disk.folder import Folder
from qmlxd.telemetry import reports
from qmlxd.telemetry.ledger import Ledger

log = structlog.get_logger()
_LAST_ANSWER_SECONDS = 3  # for the servers to send what they have
# After each MLX call the worker waits this long for a thread that is busy with a large request. Python's own is 5 ms.
_SWITCH_SECONDS = 0.001


def run(settings: Settings, launchd: bool, notes: Callable[[], None]) -> int:
    """Returns the exit status, or raises UserError if the daemon cannot start.

    `notes` logs what would be noise before a failure to start.
    """
    heap.limit_slack()
    sys.setswitchinterval(_SWITCH_SECONDS)
    failure = anyio.run(_run, settings, launchd, notes)
    if failure and isinstance(failure.error, UserError):
        raise failure.error
    return 1 if failure else 0


async def _run(settings: Settings, launchd: bool, notes: Callable[[], None]) -> Failure | None:
    async with Tasks.open() as tasks:
        try:
            await _Daemon(settings, launchd, notes, tasks).serve()
        except UserError as error:  # the group would wrap it
            tasks.fail("the start", error)
    return tasks.failure


class _Daemon:
    def __init__(self, settings: Settings, launchd: bool, notes: Callable[[], None], tasks: Tasks) -> None:
        self._settings = settings
        self._launchd = launchd
        self._notes = notes
        self._tasks = tasks
        self._listener = sockets.listen(settings.host, settings.port, BACKLOG)
        address, self._port = self._listener.getsockname()[:2]
        self._loopback = is_loopback(address)
        self._folder = Folder(settings.cache_path)
        self._ledger = Ledger()
        self._lifecycle = Lifecycle(tasks, self._folder, self._ledger)
        self._front = Front(self._lifecycle, self._ledger, self._status)

    async def serve(self) -> None:
        tasks = self._tasks
        responses = Memory()
        api = make_app(self._front, responses, self._settings, self._loopback)
        admin = Admin(self._lifecycle, self._folder, self._ledger, responses).app(self._status)
        admin_listener, admin_path = sockets.listen_admin(self._port)
        closing = anyio.Event()

        tasks.start("the signal handler", self._end_at_signals)
        http_server = tasks.start("the HTTP server", partial(serve, api, self._listener, closing.wait))
        admin_server = tasks.start("the admin socket", partial(serve, admin, admin_listener, closing.wait))
        loading = tasks.start("the engine", self._load)  # it adds the worker, the writer and the watchdog
        await tasks.ending.wait()

        await loading.stop()
        refusal = _refusal(tasks.failure)
        self._front.close("failed" if tasks.failure else "stopping", refusal)
        await self._lifecycle.unload(refusal)
        closing.set()
        with anyio.move_on_after(_LAST_ANSWER_SECONDS):
            await http_server.ended.wait()
            await admin_server.ended.wait()
        admin_path.unlink(missing_ok=True)

    async def _end_at_signals(self) -> None:
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async for _ in signals:  # a second one must not cut the flush short
                self._tasks.ending.set()

    async def _load(self) -> None:
        settings = self._settings
        model_folder = await anyio.to_thread.run_sync(self._locate, abandon_on_cancel=True)
        service = await self._lifecycle.load(model_folder, settings)
        self._front.open()
        self._notes()
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        log.info("ready", url=f"http://{host}:{self._port}", **service.describe())

    def _locate(self) -> Path:
        """This may download the model."""
        settings = self._settings
        model_folder = locate(settings.model)
        if settings.mtp_model and settings.speculation == "auto":
            locate_head(settings.mtp_model)
        if not self._loopback and not settings.api_key:
            log.warning("listening beyond loopback with no API key: anyone on the network can use the model")
        is_a_path = model_folder == Path(settings.model)
        _note_start(str(model_folder.absolute()) if is_a_path else settings.model, self._folder.root)
        return model_folder

    def _status(self) -> Status:
        """Any thread may ask."""
        settings = self._settings
        service = self._lifecycle.service
        activity = reports.activity(self._ledger.snapshot())
        return Status(
            state=self._front.state,
            pid=os.getpid(),
            service=self._launchd,
            busy=service.worker.pulse.busy if service else False,
            model=settings.model_name,
            host=settings.host,
            port=self._port,
            api_key=bool(settings.api_key),
            context=service.context if service else None,
            tools=service.model.takes_tools if service else None,
            images=service.sees if service else None,
            why_no_images=service.model.facts.why_no_images if service else None,
            drafts=list(service.draft_sources()) if service else [],
            memory=service.memory() if service else None,
            cache=service.store.status() if service else self._unopened_cache(),
            uptime_seconds=activity.uptime_seconds,
            running=activity.running,
            queue=activity.queue,
            totals=activity.totals,
            chart=activity.chart,
        )

    def _unopened_cache(self) -> CacheStatus:
        settings = self._settings
        folder = str(self._folder.root)
        return CacheStatus(folder=folder, max_bytes=settings.cache_max_bytes, precision=settings.kv_precision)


def _note_start(model: str, cache: Path) -> None:
    """For qmlxctl, when no daemon runs."""
    with suppress(OSError):
        paths.start_error_file().unlink(missing_ok=True)
        paths.run_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        paths.last_start_file().write_text(json.dumps({"model": model, "cache_dir": str(cache)}))


def _refusal(failure: Failure | None) -> RequestError:
    if failure:
        return RequestError(f"{failure.part} failed: {one_line(failure.error)}", status=500, code="engine_failed")
    return RequestError("the daemon is shutting down; a retry keeps the work done", status=503, code="shutting_down")

"""Wires the parts into one task group, and ends them in order at a signal or at the first failure.

The order is: stop the worker, tell the clients, flush the write queues, and close the sockets. Each step has a time
limit, and none waits for a stuck thread. All of this runs on the event loop.
"""

import json
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import structlog
from starlette.types import ASGIApp

from qmlxd import __version__
from qmlxd.api.app import make_app
from qmlxd.api.http.auth import is_loopback
from qmlxd.api.http.server import BACKLOG, serve
from qmlxd.api.openai.responses.store import ResponseStore
from qmlxd.api.ui.routes import Page
from qmlxd.api.ui.tokens import PageTokens
from qmlxd.core.errors import RequestError, TransientError, UserError, one_line
from qmlxd.core.monitoring.status import Status
from qmlxd.core.request import Json
from qmlxd.daemon import sockets
from qmlxd.daemon.admin.benchmark import BenchmarkCommands
from qmlxd.daemon.admin.commands import AdminCommands
from qmlxd.daemon.admin.model_commands import ModelCommands, started_with
from qmlxd.daemon.admin.page_reports import PageReports
from qmlxd.daemon.admin.queries import AdminQueries
from qmlxd.daemon.admin.routes import AdminHandler, admin_app
from qmlxd.daemon.admin.status import StatusBuilder
from qmlxd.daemon.backend import EngineClient
from qmlxd.daemon.cluster import Cluster, watch_cluster
from qmlxd.daemon.models.loader import ModelLoader
from qmlxd.daemon.models.loading import mlx_engine
from qmlxd.daemon.models.registry import ModelRegistry, ModelSource
from qmlxd.daemon.models.swapper import ModelSwapper
from qmlxd.daemon.sidecar.sidecar import Sidecar
from qmlxd.daemon.tasks import Task, TaskFailure, Tasks
from qmlxd.models.downloads.download import Download
from qmlxd.models.downloads.pulled import PulledModels
from qmlxd.models.locate import NotDownloadedError, locate_mtp
from qmlxd.models.mtp import missing_mtp
from qmlxd.prompt.images.hash_cache import ImageHashCache
from qmlxd.settings import paths
from qmlxd.settings.settings import Settings
from qmlxd.store import scratch
from qmlxd.store.disk.folder import WEIGHTS_FILE, Folder
from qmlxd.telemetry.collector import StatsCollector
from qmlxd.telemetry.history import HistoryDB
from qmlxd.telemetry.history_writer import HistoryWriter
from qmlxd.util.deadline import call_with_deadline
from qmlxd.util.system import heap
from qmlxd.util.threads import GIL_SWITCH_SECONDS, run_in_thread

log = structlog.get_logger()
_LAST_ANSWER_SECONDS = 3  # for the servers to send what they have
_MTP_SECONDS = 10
_MTP_SECONDS_AFTER_DOWNLOAD = 300
_OPENING_SECONDS = 30  # how long the default model waits for the others to be opened


def run(settings: Settings, launchd: bool, log_notices: Callable[[], None], cluster: Cluster | None = None) -> int:
    """Run the daemon and return its exit status. Raises UserError if it cannot start.

    `log_notices` is called once it is ready, because its lines would be noise before a failure to start.
    """
    heap.cap_free_heap()
    sys.setswitchinterval(GIL_SWITCH_SECONDS)
    failure = anyio.run(_run, settings, launchd, log_notices, cluster)
    if failure and isinstance(failure.error, UserError):
        raise failure.error
    return 1 if failure else 0


async def _run(
    settings: Settings, launchd: bool, log_notices: Callable[[], None], cluster: Cluster | None
) -> TaskFailure | None:
    async with Tasks.open() as tasks:
        try:
            await _Daemon(settings, launchd, log_notices, cluster, tasks).serve()
        except UserError as error:  # the group would wrap it
            tasks.fail("the start", error)
    return tasks.failure


class _Daemon:
    """Builds the daemon's parts, and runs them from start to shutdown."""

    def __init__(
        self, settings: Settings, launchd: bool, log_notices: Callable[[], None], cluster: Cluster | None, tasks: Tasks
    ) -> None:
        self._settings = settings
        self._log_notices = log_notices
        self._cluster = cluster
        self._tasks = tasks
        self._listener = sockets.listen(settings.host, settings.port, BACKLOG)
        address, self._port = self._listener.getsockname()[:2]
        self._loopback = is_loopback(address)
        self._is_everywhere = address in ("0.0.0.0", "::")
        self._folder = Folder(settings.cache_path)
        scratch.remove_leftovers(self._folder)
        self._responses = ResponseStore(self._folder.root)
        self._collector = StatsCollector(HistoryWriter(HistoryDB(paths.history_file(), self._folder.root)))
        make_engine = partial(cluster.engine, self._folder.root / WEIGHTS_FILE) if cluster else mlx_engine
        self._loader = ModelLoader(
            tasks, self._folder, self._collector, ImageHashCache(paths.images_file()), make_engine
        )
        self._registry = ModelRegistry(settings, self._loader, PulledModels(paths.pulled_dir()))
        self._swapper = ModelSwapper(self._loader, self._registry, settings.idle_unload)
        self._swapping: Task | None = None
        self._sidecar = Sidecar(settings, tasks, self._registry, self._loader, self._collector.metrics)
        self._download = Download()
        self._status_builder = StatusBuilder(
            settings,
            self._port,
            launchd,
            self._loader,
            self._registry,
            self._swapper,
            self._sidecar,
            self._download,
            self._collector,
            cluster,
        )
        self._backend = EngineClient(
            self._loader, self._registry, self._swapper, self._sidecar, self._collector, self._status
        )
        self._benchmark = BenchmarkCommands(self._registry, self._loader, self._swapper, self._collector, tasks)

    def _apps(self, page_tokens: PageTokens) -> tuple[ASGIApp, ASGIApp]:
        """Build the apps of the HTTP port and of the admin socket. The page gets only the commands that read."""
        responses = self._responses
        queries = AdminQueries(self._loader, self._collector)
        changes = AdminCommands(self._loader, self._collector, responses, self._sidecar)
        models = ModelCommands(self._registry, self._loader, self._swapper, self._sidecar, self._status_builder)
        page_reports = PageReports(self._status, queries, self._loader, self._collector)
        page = Page(page_reports.by_name(), page_tokens, on_loopback=self._loopback or self._is_everywhere)
        commands: dict[str, AdminHandler] = {
            "status": self._status,
            "sessions": queries.sessions,
            "why": queries.why,
            "stats": queries.stats,
            "version": lambda: {"version": __version__},
            "settings": self._status_builder.settings_in_force,
            "cancel": changes.cancel,
            "update_session": changes.update_session,
            "cache": changes.cache,
            "models": models.list,
            "model": models.describe,
            "read_pulled": models.read_pulled,
            "use": models.use,
            "started_with": started_with,
            "load": models.load,
            "unload": models.unload,
            "check": models.check,
            "page": page.new_link,
        }
        admin = admin_app(commands | self._benchmark.commands(), self._benchmark.routes(self._backend))
        return make_app(self._backend, responses, page, self._settings, self._loopback), admin

    async def serve(self) -> None:
        """Start the tasks, wait for a signal or a failure, and shut down."""
        tasks = self._tasks
        api, admin = self._apps(await run_in_thread(PageTokens, paths.page_tokens_file(self._port)))
        admin_listener, admin_path = sockets.listen_admin(self._port)
        closing = anyio.Event()

        tasks.start("the signal handler", self._end_at_signals)
        http_server = tasks.start("the HTTP server", partial(serve, api, self._listener, closing.wait))
        admin_server = tasks.start("the admin socket", partial(serve, admin, admin_listener, closing.wait))
        models = tasks.start("the engine", self._serve_models)  # it adds the worker, the writers and the watchdog
        if self._cluster:
            tasks.start("the cluster", partial(watch_cluster, self._cluster, self._loader.record_engine_lost))
        await tasks.ending.wait()

        await models.stop()
        if self._swapping:
            await self._swapping.stop()
        refusal = _refusal(tasks.failure)
        self._backend.close("failed" if tasks.failure else "stopping", refusal)
        self._swapper.close(refusal)
        await self._loader.close(refusal)
        await self._benchmark.end()
        await self._collector.history_writer.close()
        closing.set()
        with anyio.move_on_after(_LAST_ANSWER_SECONDS):
            await http_server.ended.wait()
            await admin_server.ended.wait()
        await self._responses.caught_up()
        await self._loader.documents.caught_up()
        admin_path.unlink(missing_ok=True)

    async def _end_at_signals(self) -> None:
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async for _ in signals:  # a second one must not cut the flush short
                if self._cluster:
                    self._cluster.record_stopping()
                self._tasks.ending.set()

    async def _serve_models(self) -> None:
        """Load the default model, and then run the swapper. Fail only if it cannot load and no other opens."""
        settings = self._settings
        await self._registry.read_pulled()
        try:
            about = await self._load_the_default()
        except Exception as error:
            default = self._registry.default.source
            if not any(source.served_model for source in self._registry.sources if source is not default):
                raise
            about = {"default_model": one_line(error)}
            self._registry.record_failure(default, error)
        self._backend.state = "ready"
        self._backend.take_requests()
        self._log_notices()
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        log.info("ready", version=__version__, url=f"http://{host}:{self._port}", **about)
        self._start_swapping()

    def _start_swapping(self) -> None:
        self._swapping = self._swapping or self._tasks.start("the engine", self._swapper.run)

    async def _load_the_default(self) -> Json:
        """Open the configured models, and load the default one. Returns the fields of the `ready` log line.

        Eviction is paused until each model has its tree, or the first writes would take those for unused ones.
        """
        registry = self._registry
        default = registry.default.source
        self._loader.stores.pause_eviction()
        others = self._tasks.start("opening the models", self._open_the_others)
        try:
            if await self._must_download(default):
                await self._serve_the_others(others)
            model_folder = await run_in_thread(self._fetch_the_default, default)
            await run_in_thread(self._announce_start, default.settings, model_folder)
            served_model = await registry.open(default)
        finally:
            await self._wait_for(others)
            if any(source.served_model for source in registry.sources):  # or the daemon is about to end
                await self._reserve_trees()
        self._backend.take_requests()
        if not self._swapping:
            await self._swapper.swap_in(served_model)
        elif self._loader.loaded or self._swapper.loading:  # that one stays until the default is wanted
            return {}
        else:
            await self._swapper.load(served_model)
        return served_model.describe()

    async def _must_download(self, default: ModelSource) -> bool:
        settings = default.settings
        try:
            await self._registry.locate(default)
            if settings.mtp_model and settings.speculation == "auto":
                await run_in_thread(locate_mtp, settings.mtp_model, False)
        except NotDownloadedError:
            return True
        return False

    async def _serve_the_others(self, others: Task) -> None:
        """Take requests for the other models, and for any that is pulled meanwhile, while the default downloads."""
        await self._wait_for(others)
        await self._reserve_trees()
        self._backend.take_requests(for_default=False)
        self._start_swapping()

    async def _wait_for(self, others: Task) -> None:
        with anyio.move_on_after(_OPENING_SECONDS):
            await others.ended.wait()

    async def _reserve_trees(self) -> None:
        """Keep the trees of the models that are not open, and resume eviction."""
        for source in self._registry.sources:
            if not source.served_model:
                await self._loader.stores.reserve_by_name(source.settings)
        await self._loader.stores.resume_eviction()

    async def _open_the_others(self) -> None:
        """Open the configured models. A pulled one only keeps its tree until it is wanted."""
        for source in self._registry.sources:
            if source is self._registry.default.source:
                continue
            if source.is_configured:
                with suppress(Exception):  # it has been logged, and its requests will be told
                    await self._registry.open(source)
            else:
                await self._loader.stores.reserve_by_name(source.settings)

    def _fetch_the_default(self, default: ModelSource) -> Path:
        """Download the default model and its MTP module, if need be, and return its folder. No other is downloaded."""
        settings = default.settings
        model_folder = default.folder or self._download.model(settings.model)
        if settings.mtp_model and settings.speculation == "auto":
            self._download.mtp_model(settings.mtp_model)
        elif settings.downloads_mtp:
            self._fetch_published_mtp(settings.model, model_folder)
        return model_folder

    def _announce_start(self, settings: Settings, model_folder: Path) -> None:
        """Warn of an open port, and record the start for qmlxctl."""
        if not self._loopback and not settings.api_key:
            log.warning("listening beyond loopback with no API key: anyone on the network can use the model")
        is_a_path = model_folder == Path(settings.model)
        _record_start(
            str(model_folder.absolute()) if is_a_path else settings.model, self._folder.root, settings.cluster
        )

    def _fetch_published_mtp(self, model: str, folder: Path) -> None:
        """Download the model's MTP module if it has none. A start that needs nothing else from the hub hardly waits."""
        mtp_name = missing_mtp(model, folder)
        if not mtp_name:
            return
        seconds = _MTP_SECONDS_AFTER_DOWNLOAD if self._download.latest else _MTP_SECONDS
        slow = TransientError(f"{mtp_name} is still downloading, and the next start will use it")
        try:
            call_with_deadline(partial(self._download.mtp_model, mtp_name), seconds, slow)
        except UserError as error:
            log.warning("serving without the prediction head", reason=one_line(error))

    def _status(self) -> Status:
        return self._status_builder.status(self._backend.state, self._backend.residence)


def _record_start(model: str, cache: Path, cluster: str | None) -> None:
    """Record this daemon's model, cache folder and cluster mode, for qmlxctl to use when none runs."""
    settings = {"model": model, "cache_dir": str(cache)}
    if cluster:
        settings["cluster"] = cluster
    with suppress(OSError):
        paths.start_error_file().unlink(missing_ok=True)
        paths.run_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        paths.last_start_file().write_text(json.dumps(settings))


def _refusal(failure: TaskFailure | None) -> RequestError:
    """Make the error that open requests get when the daemon ends."""
    if failure:
        return RequestError(f"{failure.part} failed: {one_line(failure.error)}", status=500, code="engine_failed")
    return RequestError("the daemon is shutting down; a retry keeps the work done", status=503, code="shutting_down")

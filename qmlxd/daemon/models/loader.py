"""Opens models, and loads and unloads their weights, one model at a time. It runs on the event loop.

A model is opened once, which reads only shapes and hashes, and may be loaded many times. The swapper decides when.
"""

import gc
import time
from contextlib import suppress
from pathlib import Path

import anyio
import structlog
from msgspec.structs import replace

from qmlxd.core.errors import RequestError, UserError
from qmlxd.core.units import format_bytes
from qmlxd.daemon.models.deadlines import load_watchdog, read_deadline
from qmlxd.daemon.models.loading import MakeEngine, mlx_engine, read_model_info, warm_up
from qmlxd.daemon.models.profile_cache import ProfileCache
from qmlxd.daemon.models.served_model import ModelFiles, ServedModel
from qmlxd.daemon.models.stores import Stores
from qmlxd.daemon.models.worker_tasks import WorkerTasks
from qmlxd.daemon.tasks import Tasks
from qmlxd.engine.protocol import DeviceError, Engine, LatencyProfile, NumericsProbe
from qmlxd.models.fingerprint import fingerprints
from qmlxd.models.locate import weight_bytes
from qmlxd.prompt.files.processor import DocumentProcessor
from qmlxd.prompt.images.hash_cache import ImageHashCache
from qmlxd.scheduler.context import ModelContext, WorkerContext
from qmlxd.scheduler.profiler import IdleProfiler
from qmlxd.scheduler.queues.queue import RequestQueue
from qmlxd.scheduler.spare_memory import SpareMemory
from qmlxd.scheduler.worker import Worker
from qmlxd.settings.settings import Settings
from qmlxd.store.disk.folder import COSTS_FILE, WEIGHTS_FILE, Folder
from qmlxd.telemetry.collector import StatsCollector
from qmlxd.util.heartbeat import WorkerHeartbeat
from qmlxd.util.system import heap
from qmlxd.util.threads import SingleThreadExecutor, run_in_thread

log = structlog.get_logger()

_FREE_SECONDS = 3  # at shutdown; with the last chunk and the flush, this stays under launchd's ExitTimeOut


class FilesChangedError(UserError):
    """The open model is not the one that its folder holds now."""

    def __init__(self, served_model: ServedModel) -> None:
        super().__init__(f"the files of {served_model.settings.model} have changed since it was opened")


class ModelLoader:
    """Owns the open models, their stores and the MLX threads."""

    def __init__(
        self,
        tasks: Tasks,
        folder: Folder,
        collector: StatsCollector,
        images: ImageHashCache,
        make_engine: MakeEngine = mlx_engine,
    ) -> None:
        self.images = images
        self.documents = DocumentProcessor(folder.root)
        self.stores = Stores(tasks, folder, collector)
        self.served_models: tuple[ServedModel, ...] = ()  # the open ones; any thread may read it
        self.heartbeat = WorkerHeartbeat()
        self.spare_memory = SpareMemory()
        self._tasks = tasks
        self._root = folder.root
        self._collector = collector
        self._make_engine = make_engine
        # MLX keeps a stream for each thread that has ever used it, so these two serve every model.
        self._thread = SingleThreadExecutor("worker")
        self.opener = SingleThreadExecutor("opener")
        self._worker_tasks: WorkerTasks | None = None
        collector.metrics.model_loaded.set_function(lambda: self._worker_tasks is not None)

    @property
    def loaded(self) -> ServedModel | None:
        """The model that is in memory. Any thread may read it."""
        running = self._worker_tasks
        return running.served_model if running else None

    async def open(self, model_folder: Path, settings: Settings) -> ServedModel:
        """Open a model, so that it can accept requests. No weights are loaded."""
        with self.stores.expecting_a_tree():
            num_bytes = await run_in_thread(weight_bytes, model_folder)
            with read_deadline(settings, num_bytes):
                model_info = await self.opener.run(read_model_info, model_folder, settings, self._make_engine)
                files = ModelFiles(model_folder, model_info, await self._fingerprints(model_folder))
            jobs = RequestQueue(self._collector, lambda session: self.stores.session_settings.of(session).priority)
            served_model = ServedModel(files, settings, jobs, self.images)
            await self.stores.assign_by_weights(served_model)
        self.served_models += (served_model,)
        return served_model

    async def forget(self, served_model: ServedModel, reason: RequestError) -> None:
        """Close a model that is not in memory, and end its requests with `reason`."""
        served_model.jobs.close(reason)
        self.served_models = tuple(each for each in self.served_models if each is not served_model)
        await self.stores.release(served_model)

    async def check_files(self, served_model: ServedModel) -> None:
        """Raise if the model's tokenizer cannot be read, or its files have changed. It needs no memory for weights."""
        with read_deadline(served_model.settings, served_model.model_info.plan.model_bytes):
            await self._check_fingerprints(served_model)
            await run_in_thread(lambda: served_model.frontend)

    async def load(self, served_model: ServedModel) -> None:
        """Load a model's weights, warm it up and start its worker. If this raises, no model is in memory."""
        assert not self._worker_tasks, "one model at a time"
        started = time.monotonic()
        files = served_model.files
        name = served_model.settings.model
        frontend = await run_in_thread(lambda: served_model.frontend)
        log.info("loading", model=name, weights=format_bytes(files.model_info.plan.model_bytes))
        with load_watchdog(self._tasks, served_model, "loading") as heartbeat:
            engine = await self._thread.run(self._make_engine, files.folder, _settings_as_planned(served_model))
            try:
                self.spare_memory.claim(files.model_info.plan, files.model_info.plan.least_bytes([0]))
                heartbeat.beat()
                numerics = await self._thread.run(engine.load)
                heartbeat.beat()
                await self._check_fingerprints(served_model)  # they may have been overwritten while they were read
                await self._thread.run(warm_up, engine, frontend.defaults)
                heartbeat.beat()
                profiler = await self._start_profile(served_model, engine)
                if served_model.engine is None:
                    await self._finish_first_load(served_model, numerics)
            except Exception:
                await self._free(engine)
                raise
        assert served_model.store
        served_model.engine = engine
        ctx = WorkerContext(
            engine=engine,
            model_info=files.model_info,
            tokenizer=frontend.renderer.tokenizer,
            store=served_model.store,
            collector=self._collector,
            heartbeat=self.heartbeat,
            spare_memory=self.spare_memory,
        )
        served_model.worker = Worker(ctx, served_model.jobs, profiler)
        gc.freeze()  # or each full collection would walk the model, the tokenizer and the index
        self._worker_tasks = WorkerTasks(served_model, served_model.worker, self._thread, self._tasks)
        self._collector.metrics.model_loads.inc()
        log.info("loaded", model=name, seconds=round(time.monotonic() - started, 2))

    async def unload(self) -> None:
        """Free the loaded model's memory. A running job is preempted, or runs to its end if it cannot be saved."""
        running = self._worker_tasks
        if not running:
            return
        served_model = running.served_model
        assert served_model.engine and served_model.store
        await running.wind_down()
        served_model.worker = None
        with load_watchdog(self._tasks, served_model, "unloading"):
            await self._free(served_model.engine)
        self._worker_tasks = None
        await self.stores.flush(served_model.store)  # the next model needs the write queue's memory
        await run_in_thread(heap.trim_heap)
        log.info("unloaded", model=served_model.settings.model)

    def record_engine_lost(self) -> None:
        """Make `close` stop waiting for the worker, which may be stuck for good on a lost rank."""
        if self._worker_tasks:
            self._worker_tasks.chunk_wait.cancel()

    async def close(self, reason: RequestError) -> None:
        """End every request with `reason`, and put the checkpoints on disk."""
        for served_model in self.served_models:
            served_model.jobs.close(reason)
        running = self._worker_tasks
        engine_is_sound = await running.stop(reason) if running else False
        had_stores = bool(self.stores.open)
        flushed = await self.stores.close()
        if running and running.served_model.engine and engine_is_sound:
            with anyio.move_on_after(_FREE_SECONDS):
                await self._free(running.served_model.engine)
        self._worker_tasks = None
        self._thread.close()
        self.opener.close()
        if had_stores:
            log.info("stopped", checkpoints_flushed=flushed)

    async def _check_fingerprints(self, served_model: ServedModel) -> None:
        if await self._fingerprints(served_model.files.folder) != served_model.files.fingerprints:
            raise FilesChangedError(served_model)

    async def _fingerprints(self, model_folder: Path) -> list[str]:
        return await run_in_thread(fingerprints, model_folder, self._root / WEIGHTS_FILE)

    async def _finish_first_load(self, served_model: ServedModel, numerics: NumericsProbe) -> None:
        """Give a model the store that its numerics match, and admit its waiting jobs."""
        store = await self.stores.assign_by_numerics(served_model, numerics)
        served_model.jobs.attach(ModelContext(served_model.model_info, store))

    async def _start_profile(self, served_model: ServedModel, engine: Engine) -> IdleProfiler | None:
        """Give a model its stored latency profile, or else the built-in one. Returns what will improve on it."""
        files = served_model.files
        if not files.model_info.can_draft:
            return None
        jobs = served_model.jobs
        profiles = ProfileCache(self._root / COSTS_FILE, files.fingerprints[0], files.model_info)
        stored = await run_in_thread(profiles.read)
        jobs.latency_profile = stored or jobs.latency_profile or await self._thread.run(engine.estimate_latency)
        served_model.has_measured_profile |= stored is not None

        def adopt(profile: LatencyProfile) -> None:
            jobs.latency_profile = profile
            served_model.has_measured_profile = True
            profiles.write_soon(profile)

        return IdleProfiler(engine, stored, adopt)

    async def _free(self, engine: Engine) -> None:
        gc.unfreeze()
        with suppress(DeviceError):
            await self._thread.run(engine.unload)
        self.spare_memory.end_claim()


def _settings_as_planned(served_model: ServedModel) -> Settings:
    """Leave out an MTP module that was downloaded after the model was opened, since its plan has none."""
    settings = served_model.settings
    if settings.looks_for_mtp and not served_model.model_info.plan.mtp_bytes:
        return replace(settings, speculation="lookup")
    return settings

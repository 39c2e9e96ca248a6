"""The daemon's side of `qmlxctl bench`.

A benchmark lasts as long as the connection that began it, so it ends however qmlxctl does. Its requests take the
ordinary chat API, but on the admin socket, which alone can mark them. They wait in the same queue as any other, use a
scratch store, and are counted nowhere. Each may carry a `max_num_seqs` of its own, so no setting is ever changed.

The routes run on the event loop, and each command on a thread of its own.
"""

import json
import platform
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version

import anyio
import msgspec
import structlog
from anyio import from_thread
from starlette.requests import Request as HttpRequest
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from qmlxd.api.backend import Backend
from qmlxd.api.handler import RequestHandler, until_hang_up
from qmlxd.api.openai.chat import Chat
from qmlxd.core.errors import UserError
from qmlxd.core.request import BenchmarkOptions, Json
from qmlxd.daemon.admin.routes import AdminHandler
from qmlxd.daemon.models.loader import ModelLoader
from qmlxd.daemon.models.registry import ModelRegistry
from qmlxd.daemon.models.served_model import ServedModel
from qmlxd.daemon.models.swapper import ModelSwapper
from qmlxd.daemon.tasks import Tasks
from qmlxd.engine import device
from qmlxd.models.config import text_config_of
from qmlxd.scheduler.diagnostics.selftest import check_restore
from qmlxd.store import scratch
from qmlxd.store.store import StoreOptions
from qmlxd.telemetry.collector import StatsCollector
from qmlxd.util.system import page_cache
from qmlxd.util.threads import run_in_thread

log = structlog.get_logger()
_SETTLE_SECONDS = 60  # for the last reply's checkpoint, and again for the disk
_STOP_SECONDS = 3  # for a stopped job, and again for the writer; neither can write once the folder has gone
_HELD_HEADERS = [(b"content-type", b"text/event-stream")]  # the server probes only such a response for a hang-up
_NUM_STATES = 12  # that a benchmark's conversations hold at once, besides those of the intervals


class BenchmarkSession:
    """One run of `qmlxctl bench` on one model, with its scratch store."""

    def __init__(self, served_model: ServedModel, max_num_seqs: int, loader: ModelLoader, tasks: Tasks) -> None:
        assert served_model.store
        self.served_model = served_model
        self.max_num_seqs = max_num_seqs  # of its requests that do not say
        self._cache = loader.stores.folder
        self._tasks = tasks
        self._path = scratch.new_path(self._cache)
        self._max_bytes = served_model.store.disk_room // 2  # the user's cache may want the rest meanwhile
        self.scratch: scratch.ScratchStore | None = None

    async def open_store(self) -> None:
        info = self.served_model.model_info
        options = StoreOptions(info.sizes, cap=max(self._max_bytes, 1), max_queue_bytes=info.plan.queue_bytes)
        self.scratch = await run_in_thread(scratch.ScratchStore, self._cache, self._path, options)
        self._writer = self._tasks.start("the benchmark's writer", self.scratch.store.run_writer)
        self.served_model.benchmark_store = self.scratch.store

    async def remove_store(self) -> None:
        """Stop the benchmark's requests, and delete all that they saved."""
        leaving = self.scratch
        if not leaving:
            return
        self.scratch = None
        await run_in_thread(self.served_model.stop_benchmark, _STOP_SECONDS)
        await run_in_thread(leaving.store.close, 0)
        with anyio.move_on_after(_STOP_SECONDS):
            await self._writer.ended.wait()
        await self._writer.stop()
        await run_in_thread(leaving.remove)

    def describe(self) -> Json:
        """Tell qmlxctl the limits to keep within, and what may be published: no path and no name."""
        served_model = self.served_model
        info = served_model.model_info
        config = json.loads((served_model.files.folder / "config.json").read_bytes())
        text_config = text_config_of(config)
        return {
            "scratch_folder": str(self._path),
            "max_stored_tokens": self._max_stored_tokens(),
            "versions": {"mlx": version("mlx"), "mlx-lm": version("mlx-lm"), "Python": platform.python_version()},
            "model": {
                "architecture": config.get("model_type"),
                "layers": text_config.get("num_hidden_layers"),
                "bits": (config.get("quantization") or {}).get("bits"),
                "dtype": info.dtype,
                "weight_bytes": info.plan.model_bytes,
                "context": served_model.context,
                "device": info.device,
                "cluster": served_model.settings.cluster,
                "drafts": served_model.draft_sources(),
                "draft_costs_measured": served_model.has_measured_profile,
                "checkpoints": info.can_checkpoint,
                "kv_precision": served_model.settings.kv_precision,
                "attention_window": info.window,
                "max_num_seqs": self.max_num_seqs,
                "can_pack": info.can_pack,
            },
        }

    def planned_bytes(self, num_tokens: int, num_seqs: int) -> int:
        """The most that MLX's arrays take with so many conversations of `num_tokens`, or as many as fit."""
        plan = self.served_model.model_info.plan
        while not plan.fits_together([num_tokens] * num_seqs):
            num_seqs -= 1
        return plan.beside([num_tokens] * (num_seqs - 1)).peak_array_bytes(num_tokens)

    def _max_stored_tokens(self) -> int:
        info = self.served_model.model_info
        sizes = info.sizes
        token_bytes = sizes.token + (sizes.state + sizes.header) / sizes.interval
        room = self._max_bytes - _NUM_STATES * (sizes.state + 2 * sizes.header)
        return max(int(room / token_bytes), 0)


class BenchmarkCommands:
    """Holds the one benchmark that may run, and answers its routes and commands."""

    def __init__(
        self,
        registry: ModelRegistry,
        loader: ModelLoader,
        swapper: ModelSwapper,
        collector: StatsCollector,
        tasks: Tasks,
    ) -> None:
        self._registry = registry
        self._loader = loader
        self._swapper = swapper
        self._collector = collector
        self._tasks = tasks
        self._running: BenchmarkSession | None = None
        self._changing = anyio.Lock()  # held while a benchmark or its store begins or ends
        self._num_ended_before = 0  # of the users' requests

    def routes(self, backend: Backend) -> list[Route]:
        def translate(path: str, body: Json) -> Chat:
            given = {name: body.pop(name) for name in BenchmarkOptions.__struct_fields__ if name in body}
            options = msgspec.convert(given, BenchmarkOptions)
            adapter = Chat(body, backend.name_for(body.get("model")))
            adapter.request.benchmark = options
            return adapter

        return [
            Route("/bench", self, methods=["POST"]),
            Route("/bench/chat/completions", RequestHandler(backend, translate), methods=["POST"]),
        ]

    def commands(self) -> dict[str, AdminHandler]:
        return {
            "bench_check": self._check_restore,
            "bench_flush": self._flush,
            "bench_clear": partial(from_thread.run, self._clear),
            "bench_report": self._report,
            "bench_end": partial(from_thread.run, self.end),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Begin a benchmark, answer with one line of JSON, and end it when the client hangs up."""
        http = HttpRequest(scope, receive)
        name = (await http.json())["model"]
        self._refuse_a_second()  # before its model can take the place of the first one's
        entry = self._registry.named(name)
        served_model = await self._swapper.served_model_for(entry)
        async with until_hang_up(http), self._benchmark(served_model, entry.defaults.max_num_seqs) as benchmark:
            line = json.dumps(await run_in_thread(benchmark.describe)) + "\n"
            await send({"type": "http.response.start", "status": 200, "headers": _HELD_HEADERS})
            await send({"type": "http.response.body", "body": line.encode(), "more_body": True})
            await self._tasks.ending.wait()
            await send({"type": "http.response.body", "body": b""})

    async def end(self, benchmark: BenchmarkSession | None = None) -> None:
        """End this benchmark if it still runs, or by default any."""
        async with self._changing:
            if self._running and benchmark in (None, self._running):
                ending = self._running
                self._running = None
                await ending.remove_store()
                log.info("a benchmark has ended")

    @asynccontextmanager
    async def _benchmark(self, served_model: ServedModel, max_num_seqs: int | None) -> AsyncIterator[BenchmarkSession]:
        await self._swapper.load(served_model)
        benchmark = BenchmarkSession(served_model, served_model.max_num_seqs(max_num_seqs), self._loader, self._tasks)
        try:
            with anyio.CancelScope(shield=True):
                await self._begin(benchmark)
            yield benchmark
        finally:
            with anyio.CancelScope(shield=True):
                await self.end(benchmark)

    def _refuse_a_second(self) -> None:
        if self._running:
            raise UserError("another benchmark is running")

    async def _begin(self, benchmark: BenchmarkSession) -> None:
        async with self._changing:
            self._refuse_a_second()
            self._running = benchmark
            await benchmark.open_store()
        if worker := benchmark.served_model.worker:
            await run_in_thread(worker.drop_resident_cache, None)  # its buffers are no part of this run's peak
        device.peak_memory.begin_window()
        self._num_ended_before = self._collector.snapshot().totals.requests
        log.info("a benchmark has begun")

    def _current(self) -> tuple[ServedModel, scratch.ScratchStore]:
        running = self._running
        if not (running and running.scratch):
            raise UserError("no benchmark is running")
        return running.served_model, running.scratch

    def _check_restore(self) -> Json:
        served_model, scratch_store = self._current()
        from_thread.run(self._swapper.load, served_model)
        try:
            return served_model.run_on_worker(partial(check_restore, store=scratch_store.store))
        except UserError as error:
            return {"failure": str(error)}

    def _flush(self, evict_pages: bool) -> Json:
        """Put every checkpoint on disk, so that none is restored from the write queue."""
        served_model, scratch_store = self._current()
        served_model.jobs.wait_for_ending(_SETTLE_SECONDS)
        if not scratch_store.store.flush(_SETTLE_SECONDS):
            raise UserError("the benchmark's checkpoints could not be written; see `qmlxctl service logs`")
        if evict_pages:
            page_cache.evict(scratch_store.files())
        return {"page_cache_share": page_cache.cached_share(scratch_store.files())}

    async def _clear(self) -> None:
        """Start again from an empty store, so that the disk holds one step's conversations at a time."""
        async with self._changing:
            if self._running:
                await self._running.remove_store()
                await self._running.open_store()

    def _report(self, num_tokens: int, num_streams: int = 1, num_stream_tokens: int = 0) -> Json:
        """Report the peak memory, the plan's for the longest conversations or the streams, and the users' requests."""
        served_model, _ = self._current()
        benchmark = self._running
        assert benchmark
        planned_bytes = max(
            benchmark.planned_bytes(num_tokens, benchmark.max_num_seqs),
            benchmark.planned_bytes(num_stream_tokens, num_streams),
        )
        snapshot = self._collector.snapshot()
        return {
            "memory": {
                "peak_bytes": device.peak_memory.in_window(),
                "planned_bytes": planned_bytes,
                "working_set_bytes": served_model.model_info.plan.working_set,
                "context": num_tokens,
            },
            "other_requests": snapshot.totals.requests - self._num_ended_before + len(snapshot.open),
        }

"""Runs a resident generating model in the sidecar, with the large model's own queue, worker and prompts.

It has no store, no history and no profiler, so it writes nothing. Only its resident caches keep a prompt warm.
"""

import asyncio
from collections.abc import AsyncIterator
from os import devnull
from pathlib import Path
from typing import Self

from qmlxd.core.events import Done, Event, Failed
from qmlxd.daemon.models.loading import mlx_engine, warm_up
from qmlxd.daemon.models.served_model import CANCELLED, ModelFiles, ServedModel
from qmlxd.daemon.models.worker_tasks import WorkerTasks
from qmlxd.daemon.preparer import RequestPreparer
from qmlxd.daemon.sidecar.messages import Answer, CountTokens, Events, Generate, LoadModel, Queued, Serve
from qmlxd.daemon.tasks import Tasks
from qmlxd.prompt.files.processor import DocumentProcessor
from qmlxd.prompt.images.hash_cache import ImageHashCache
from qmlxd.scheduler.cache.no_store import NO_STORE
from qmlxd.scheduler.context import ModelContext, WorkerContext
from qmlxd.scheduler.queues.queue import RequestQueue
from qmlxd.scheduler.worker import Worker
from qmlxd.telemetry.collector import StatsCollector
from qmlxd.telemetry.history import HistoryDB
from qmlxd.telemetry.history_writer import HistoryWriter
from qmlxd.util.threads import SingleThreadExecutor


class ResidentRunner:
    """Serves one resident model's requests on the child's event loop. Its worker has a thread of its own."""

    def __init__(self, served_model: ServedModel, worker: Worker, thread: SingleThreadExecutor, tasks: Tasks) -> None:
        self._served_model = served_model
        self._thread = thread
        self._preparer = RequestPreparer(DocumentProcessor(cache=None))
        self._worker_tasks = WorkerTasks(served_model, worker, thread, tasks)

    @classmethod
    async def load(cls, message: LoadModel, tasks: Tasks) -> Self:
        thread = SingleThreadExecutor("worker")
        served_model, worker = await thread.run(_load, message)
        return cls(served_model, worker, thread, tasks)

    async def serve(self, message: Serve) -> AsyncIterator[Answer | Events]:
        served_model = self._served_model
        if isinstance(message.work, CountTokens):
            yield Answer(message.id, await self._preparer.count_tokens(served_model, message.work.request))
            return
        assert isinstance(message.work, Generate)
        request, arrived = message.work
        loop = asyncio.get_running_loop()
        outputs = asyncio.Queue[list[Event]]()

        def emit(events: list[Event]) -> None:
            loop.call_soon_threadsafe(outputs.put_nowait, events)

        try:
            job = await self._preparer.submit(served_model, request, message.id, arrived, emit)
            progress = job.progress
            queued = Queued(progress.prompt_tokens, job.prompt.in_reasoning, job.sampling, progress.session)
            yield Answer(message.id, queued)
            while True:
                events = await outputs.get()
                yield Events(message.id, events, progress.reused)
                if isinstance(events[-1], Done | Failed):
                    return
        finally:
            served_model.cancel(message.id)

    async def unload(self) -> None:
        assert self._served_model.engine
        self._served_model.jobs.close(CANCELLED)
        await self._worker_tasks.wind_down()
        await self._thread.run(self._served_model.engine.unload)
        self._thread.close()


def _load(message: LoadModel) -> tuple[ServedModel, Worker]:
    """Load the model on its worker's thread. Raises UserError."""
    engine = mlx_engine(message.folder, message.settings)
    model_info = engine.describe()
    collector = StatsCollector(HistoryWriter(HistoryDB(Path(devnull))))  # no request of ours reaches the history
    jobs = RequestQueue(collector, priority_of=lambda session: "normal")
    served_model = ServedModel(ModelFiles(message.folder, model_info, []), message.settings, jobs, ImageHashCache())
    frontend = served_model.frontend
    served_model.engine = engine
    engine.load()
    warm_up(engine, frontend.defaults)
    if model_info.can_draft:
        jobs.latency_profile = engine.estimate_latency()
    jobs.attach(ModelContext(model_info, NO_STORE))
    ctx = WorkerContext(engine, model_info, frontend.renderer.tokenizer, NO_STORE, collector)
    return served_model, Worker(ctx, jobs, profiler=None)

"""An open model, with all that it takes to accept a request for it. Its weights may be in memory or not.

Any thread may call it, but most calls block. Only the loader and its stores change it.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import asdict

from qmlxd.core.errors import RequestError, UserError
from qmlxd.core.monitoring.progress import DraftSource
from qmlxd.core.monitoring.status import MemoryStatus
from qmlxd.core.request import Json, Request
from qmlxd.core.units import format_bytes
from qmlxd.daemon.models.loading import ModelFrontend, load_frontend
from qmlxd.engine.protocol import Engine, MemoryUse, ModelInfo
from qmlxd.prompt.files.layout import DocumentModel
from qmlxd.prompt.images.hash_cache import ImageHashCache
from qmlxd.prompt.images.processor import ImageProcessor
from qmlxd.scheduler.cache.no_store import NO_STORE
from qmlxd.scheduler.diagnostics.selftest import check_restore, scratch_store
from qmlxd.scheduler.input_processor import InputProcessor
from qmlxd.scheduler.job import Emit, Job
from qmlxd.scheduler.queues.queue import RequestQueue
from qmlxd.scheduler.worker import Worker
from qmlxd.settings.settings import Settings
from qmlxd.store.store import Store

CANCELLED = RequestError("the request was cancelled", status=499, code="cancelled")

MAX_COUNTED_TOKENS = 500_000  # `count_tokens` refuses a prompt over both this and twice the context


class ModelFiles(NamedTuple):
    """What a model's folder tells without its weights being read into memory."""

    folder: Path
    model_info: ModelInfo
    fingerprints: list[str]


class ServedModel:
    """One model's frontend, request queue and store, which outlast its loads."""

    def __init__(self, files: ModelFiles, settings: Settings, jobs: RequestQueue, images: ImageHashCache) -> None:
        self.files = files
        self.model_info = files.model_info
        self.settings = settings
        self.jobs = jobs
        self.store: Store | None = None  # a guess until the first load, and None if nothing is stored
        self.benchmark_store: Store | None = None  # while `qmlxctl bench` runs on it
        self.has_measured_profile = False  # until then its drafts follow the built-in latency profile
        self.engine: Engine | None = None  # the last one; once unloaded, it can only tell the memory in use
        self.worker: Worker | None = None  # while it is in memory
        self.context = self.model_info.plan.context
        self.sees_images = self.model_info.vision is not None
        self._images = images
        self._preparing: dict[object, Request] = {}
        self._frontend: ModelFrontend | None = None
        self._frontend_lock = threading.Lock()

    @property
    def frontend(self) -> ModelFrontend:
        """The tokenizer and template. They take seconds and memory, so they are loaded on first use, under a lock."""
        with self._frontend_lock:
            self._frontend = self._frontend or load_frontend(
                self.files.folder, self.settings, self.model_info, self._images
            )
            return self._frontend

    @property
    def takes_tools(self) -> bool | None:
        """Whether the model can call tools, or None until its template has been read. It never blocks."""
        return self._frontend.takes_tools if self._frontend else None

    @property
    def max_counted_tokens(self) -> int:
        return max(2 * self.context, MAX_COUNTED_TOKENS)

    def max_num_seqs(self, asked: int | None = None) -> int:
        """Return the limit in force on the jobs in a pass, for a preset's or a benchmark's, or else for the setting."""
        return (asked or self.settings.max_num_seqs) if self.model_info.can_pack else 1

    @contextmanager
    def preparing(self, request: Request) -> Iterator[None]:
        """Count a request as open, though it has no job yet. It never blocks."""
        key = object()
        self._preparing[key] = request
        try:
            yield
        finally:
            del self._preparing[key]

    def open_sessions(self) -> set[str | None]:
        """Return the sessions with an open request. None stands for one whose prompt has yet to name it."""
        preparing = self._preparing.copy().values()  # first, since a request is queued before it leaves these
        named = {request.session or request.cache_key or None for request in preparing if not request.benchmark}
        return named | self.jobs.sessions()

    def document_model(self) -> DocumentModel:
        """Describe the model to the document processor. It never blocks."""

        def count_tokens(text: str) -> int:
            return self.frontend.renderer.tokenizer.min_num_tokens([text], self.context)

        return DocumentModel(str(self.files.folder), self.context, self.model_info.vision, count_tokens)

    def decode_images(self, request: Request, max_tokens: int) -> Iterator[int]:
        """Decode a request's new images, one at each step of the iterator. Only taking a step blocks."""
        if self.model_info.vision:
            yield from ImageProcessor(self.model_info.vision, self._images).decode_in_steps(request, max_tokens)

    def count_tokens(self, request: Request) -> int:
        return self._input_processor(self.store).count_tokens(request, self.max_counted_tokens)

    def submit(self, request: Request, request_id: str, arrived: float, emit: Emit) -> Job:
        """Check a request and queue it."""
        scratch = self.benchmark_store if request.benchmark else None
        if request.benchmark and not scratch:
            raise RequestError("no benchmark is running on this model", status=409)
        if request.is_keystroke or self.settings.resident:
            scratch = NO_STORE
        job = self._input_processor(scratch or self.store).make_job(request, request_id, arrived, emit)
        job.progress.is_ephemeral = scratch is NO_STORE
        job.scratch_store = scratch
        asked = request.benchmark and request.benchmark.max_num_seqs
        job.max_num_seqs = self.max_num_seqs(asked or request.defaults.max_num_seqs)
        self.jobs.submit(job)
        return job

    def cancel(self, request_id: str) -> bool:
        """Cancel a request, and return whether it was open."""
        return self.jobs.stop(request_id, CANCELLED)

    def stop_benchmark(self, seconds: float) -> None:
        """Refuse a benchmark's further requests, cancel its open ones, and wait a while for them to end."""
        self.benchmark_store = None
        for request in reversed(self.jobs.open_requests()):  # the newest first, so that no waiting one starts
            if request.is_benchmark:
                self.cancel(request.id)
        self.jobs.wait_for_ending(seconds)

    def check_restore(self) -> Json:
        """Run the restore self-test, on a store in a temporary folder."""
        with scratch_store(self.model_info) as store:
            return self.run_on_worker(partial(check_restore, store=store))

    def run_on_worker(self, work: Callable[[Engine], Json]) -> Json:
        """Give `work` the engine on the worker's thread, with the resident cache freed, and wait for its result."""
        worker = self.worker
        if not (worker and self.engine):
            raise UserError("the model has left memory; run this again")
        return worker.call(partial(work, self.engine), free_cache=True).result()

    def memory(self) -> MemoryStatus:
        plan = self.model_info.plan
        use = self.engine.memory() if self.engine else MemoryUse(0, 0, 0)
        return MemoryStatus(
            **asdict(self.model_info.memory_plan()),
            **asdict(use),
            head_bytes=plan.mtp_bytes,
            tower_bytes=plan.tower_bytes,
        )

    def draft_sources(self) -> list[DraftSource]:
        profile = self.jobs.latency_profile
        if not profile:
            return []
        return ["lookup"] if profile.mtp_seconds is None else ["lookup", "mtp"]

    def describe(self) -> Json:
        """Return the fields of the `ready` log line. The model must have been loaded."""
        assert self.store
        return {
            "context": self.context,
            "prefill_chunk": self.model_info.plan.max_chunk,
            "max_num_seqs": self.max_num_seqs(),
            "device": self.model_info.device,
            "images": self.sees_images,
            "drafts": self.draft_sources(),
            "append_only_prompts": self.frontend.renderer.append_only,
            "cache": str(self.store.path.parent),
            "cache_size": format_bytes(self.store.size),
        }

    def _input_processor(self, store: Store | None) -> InputProcessor:
        frontend = self.frontend
        loop_guard = self.settings.loop_guard
        return InputProcessor(
            self.model_info,
            frontend.renderer,
            frontend.special_tokens,
            frontend.grammars,
            frontend.defaults,
            store or NO_STORE,
            loop_guard,
        )

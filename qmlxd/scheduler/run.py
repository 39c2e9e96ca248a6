"""A run: one job's time on the device, from a restore until the job ends or is preempted. On the worker's thread.

A run goes through its phases in short pieces, and other jobs' pieces come in between. A fault in restoring, saving or
explaining a miss is logged, and the request goes on. Any other fault but the device's ends this run alone.
"""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto
from weakref import WeakKeyDictionary

import structlog

from qmlxd.core.errors import RequestError, one_line
from qmlxd.core.tokens import common_length
from qmlxd.engine.protocol import DeviceError
from qmlxd.scheduler.cache.handle import CacheHandle
from qmlxd.scheduler.cache.pool import CachePool
from qmlxd.scheduler.cache.restore import PrefixHit, restore_prefix, start_from_scratch
from qmlxd.scheduler.cache.save import CheckpointSaver
from qmlxd.scheduler.chunks import SHORT_CHUNK
from qmlxd.scheduler.context import WorkerContext, best_effort
from qmlxd.scheduler.decode import Decoder
from qmlxd.scheduler.diagnostics import misses
from qmlxd.scheduler.job import Job
from qmlxd.util.steps import Stepper, Steps

log = structlog.get_logger()
_MAX_LOGITS_CHUNK = 16  # the last chunk computes logits for all of its tokens, so it is kept short
_MIN_SHARED_TOKENS = 64  # that are worth waiting for, when another job is computing them
_MIN_EPHEMERAL_SECONDS = 5  # for which a job that saves nothing keeps its slot; a keystroke is over long before


class Phase(Enum):
    """What a run does next."""

    RESTORE = auto()
    PREFILL = auto()  # a chunk, or a block of the vision encoder
    SAVE = auto()  # a checkpoint of its prefill
    DECODE = auto()
    LEAVE = auto()  # after its last save, if it has one


class Outcome(Enum):
    """Why a run is over."""

    FINISHED = auto()
    PREEMPTED = auto()
    STOPPED = auto()  # by a hang-up, the operator, or the daemon's end
    FAILED = auto()  # its cache is unsound. Without a `failure`, the job starts again


class RunningJob:
    """Takes one job through its phases. It takes a cache from the pool, and owns it until `release_cache`."""

    checkpoints: CheckpointSaver  # once it has been restored

    def __init__(self, job: Job, ctx: WorkerContext, pool: CachePool) -> None:
        self.job = job
        self.phase = Phase.RESTORE
        self.transfer: Stepper[None] | None = Stepper(self._restore())  # the restore or save under way
        self.outcome: Outcome | None = None
        self.failure: RequestError | None = None
        self._ctx = replace(ctx, store=job.store)
        self._pool = pool
        self._cache: CacheHandle | None = None
        self._decoder: Decoder | None = None
        self._diagnosis: Future[None] | None = None
        self._suspect_position: int | None = None  # of a checkpoint that may have caused NaN logits
        self._saved_position = _num_cached(job)
        self._common_lengths = WeakKeyDictionary[Job, int]()  # with the prompts of waiting jobs
        self._earlier_seconds = job.progress.device_seconds  # of its earlier runs

    @property
    def cache(self) -> CacheHandle:
        assert self._cache, "its restore has not begun"
        return self._cache

    @property
    def decoder(self) -> Decoder:
        assert self._decoder, "its prefill has not ended"
        return self._decoder

    @property
    def position(self) -> int:
        return self._cache.position if self._cache else 0

    @property
    def has_logits(self) -> bool:
        """Whether the cache has seen all of the job's tokens, so that the next can be sampled without a pass."""
        return self.position == len(self.job.tokens)

    @property
    def can_preempt(self) -> bool:
        """Whether a checkpoint here could resume the job: it must hold a token, and leave one to compute."""
        return 0 < self.position < len(self.job.tokens)

    def followers(self, jobs: Iterable[Job]) -> set[Job]:
        """Find the jobs whose prompts begin with tokens that this run has yet to compute or to save."""
        if self.phase in (Phase.DECODE, Phase.LEAVE) or not self._ctx.saves_checkpoints(self.job):
            return set()
        return {job for job in jobs if self._num_unsaved_tokens_of(job) >= _MIN_SHARED_TOKENS}

    # Its pieces of work

    def advance_transfer(self) -> None:
        """Do the next piece of the restore or the save, if it is ready."""
        assert self.transfer
        with self.isolated():
            if self.transfer.advance():
                self.transfer = None
                if not self.outcome:
                    self._choose_phase()

    def prefill(self, max_chunk: int) -> None:
        """Compute a chunk of at most `max_chunk` tokens, unless its image needs more encoder steps."""
        with self.isolated():
            started = time.monotonic()
            is_ready = self._run_encoder_step()
            self.job.progress.record_overhead(time.monotonic() - started)
            if is_ready:
                self._compute_chunk(max_chunk)
                self._choose_phase()

    def recompute(self) -> None:
        """Start again from an empty cache after NaN logits, or fail the request if the run began from one.

        The checkpoint that it began from is discarded only once the recomputed logits prove finite. If they do
        not, the fault is the request's or the model's.
        """
        job = self.job
        if not self._hit.position:
            raise RequestError("the model's logits are not numbers", status=500, code="nan_logits")
        if self._hit.source == "disk":
            self._suspect_position = self._hit.position
        job.progress.rejects += 1
        job.progress.record_restart()
        job.resume.cache_failed = True
        job.resume.first_position = None
        self._begin(start_from_scratch(job, self._ctx, self.cache))
        self._choose_phase()

    def record_finite_logits(self) -> None:
        """Discard the checkpoint that gave NaN, if any: the same tokens give numbers without it."""
        if self._suspect_position is not None:
            with best_effort("discard a checkpoint", self.job):
                self._ctx.store.discard_checkpoint(self.job.lease, self.job.cache_key[: self._suspect_position])
            self._suspect_position = None

    # Its end

    def finish(self) -> None:
        """Record the whole reply's turn, and begin to save its end."""
        with self.isolated():
            self._leave(Outcome.FINISHED, self._save_reply())
            self.checkpoints.add_turn_record()

    def stop(self) -> None:
        """Begin to save what a retry can use."""
        with self.isolated():
            self._leave(Outcome.STOPPED, self.checkpoints.save_stopped_prefill())

    def preempt(self, must_leave: bool) -> None:
        """Begin to save a checkpoint. If that fails the run goes on, unless it `must_leave` and lose its work."""
        with self.isolated():
            self._leave(Outcome.PREEMPTED, self._save_for_preemption(must_leave))

    def fail(self, error: Exception) -> None:
        if isinstance(error, RequestError):
            self.failure = error
        else:
            log.error("the request failed", id=self.job.id, exc_info=error)
            self.failure = RequestError(f"internal error: {one_line(error)}", status=500)
        self._leave(Outcome.FAILED)

    def retry_alone(self, error: Exception) -> None:
        """End the run after a fault in a pass that it shared. The job starts again from its last checkpoint."""
        log.error("a shared pass failed; the request goes on alone", id=self.job.id, exc_info=error)
        self.job.max_num_seqs = 1
        self.job.resume.preempted_at = 0
        self._leave(Outcome.FAILED)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Make any error but a `DeviceError` fail this job, and go no further."""
        try:
            yield
        except DeviceError:
            raise
        except Exception as error:  # noqa: BLE001 - `fail` logs it
            self.fail(error)

    def release_cache(self) -> None:
        """Leave a sound cache on the device as a resident one, and free any other."""
        if self._cache and self.outcome is Outcome.FAILED:
            self._pool.free(self._cache)
        elif self._cache:
            self._pool.put(self._cache, self.job.cache_key)
        self._cache = None
        if self.job.proposer:
            self.job.proposer.free_indexes()

    def _leave(self, outcome: Outcome, last_save: Steps[None] | None = None) -> None:
        self.phase = Phase.LEAVE
        self.outcome = outcome
        self.transfer = Stepper(last_save) if last_save else None
        if self._diagnosis:  # it is done long before any but the shortest run ends
            self._diagnosis.result()

    def _save_reply(self) -> Steps[None]:
        if self._decoder:
            self._decoder.feed_last_token()
        yield from self.checkpoints.save_reply()

    def _save_for_preemption(self, must_leave: bool) -> Steps[None]:
        if self.can_preempt and (yield from self.checkpoints.save_for_preemption()):
            return
        if self.job.progress.is_ephemeral:
            # It will compute everything again. Each run lasts as long as all before it, so that it still gets further.
            seconds = self.job.progress.device_seconds - self._earlier_seconds
            if must_leave or seconds > max(_MIN_EPHEMERAL_SECONDS, self._earlier_seconds):
                return
        if must_leave:
            log.info("a request leaves the memory unsaved, and will compute again", id=self.job.id)
            self.job.resume.preempted_at = 0
        else:
            self.outcome = None

    # Restoring and prefilling

    def _choose_phase(self) -> None:
        job = self.job
        num_for_decoder = 1 if len(job.generated) else 0  # a reply's last token is fed with its draft
        if self.checkpoints.is_due:
            self.phase = Phase.SAVE
            self.transfer = Stepper(self._save_checkpoint())
        elif len(job.tokens) - self.position > num_for_decoder:
            self.phase = Phase.PREFILL
        elif job.reply.max_tokens:
            self._decoder = self._decoder or Decoder(job, self.cache, self._ctx.tokenizer)
            self.phase = Phase.DECODE
        else:  # it only warms the cache
            job.reply.finish = "stop"

    def _restore(self) -> Steps[None]:
        """Take a cache, and fill it with as much of the job as is cached."""
        job = self.job
        started = time.monotonic()
        resident = self._pool.take(job)
        self._cache = resident.cache
        self._begin((yield from restore_prefix(job, self._ctx, resident)))
        job.progress.restore_seconds += time.monotonic() - started
        if self._hit.position < job.resume.preempted_at:
            # Its checkpoint was lost. Were it preempted again, a disk that writes but cannot read would make it loop.
            job.resume.cache_failed = True

    def _begin(self, hit: PrefixHit) -> None:
        job = self.job
        ctx = self._ctx
        self._hit = hit
        self._saved_position = hit.position
        self.cache.place_images([image.span for image in job.images])
        self._decoder = None
        num_reused = job.progress.record_restore(hit.position, hit.source)
        ctx.collector.record_prompt_tokens(job.progress, reused=num_reused)
        if job.resume.first_position is None:
            job.resume.first_position = hit.position
            if ctx.saves_checkpoints(job):
                with best_effort("explain a miss", job):
                    self._diagnosis = misses.start_diagnosis(job, hit, ctx)
        self.checkpoints = CheckpointSaver(job, ctx, hit)

    def _save_checkpoint(self) -> Steps[None]:
        started = time.monotonic()
        yield from self.checkpoints.save_if_due()
        self._saved_position = self.position
        self.job.progress.record_overhead(time.monotonic() - started)

    def _num_unsaved_tokens_of(self, job: Job) -> int:
        if job not in self._common_lengths:
            is_same_store = job.store is self.job.store
            self._common_lengths[job] = common_length(job.prompt.tokens, self.job.prompt.tokens) if is_same_store else 0
        return self._common_lengths[job] - max(self._saved_position, _num_cached(job))

    def _run_encoder_step(self) -> bool:
        """Encode a part of the image at the cache's position, if any. Returns whether the next chunk can follow.

        Only an image that is about to be computed is encoded, so a restored one costs nothing.
        """
        job = self.job
        image = next((each for each in job.images if each.span.start <= self.position < each.span.end), None)
        if image is None:
            return True
        grid = image.span.grid
        num_steps_left = self.cache.encode_step(grid)
        if num_steps_left is not None:
            return num_steps_left == 0
        self._ctx.engine.add_image(grid, image.pixels())
        job.progress.images_encoded += 1
        was_evicted = job.resume.last_image_start == image.span.start
        job.resume.last_image_start = image.span.start
        # Other jobs' images have evicted it. They could do so for ever, so this time it is encoded without a break.
        while was_evicted and self.cache.encode_step(grid):
            self._ctx.heartbeat.beat()
        return was_evicted

    def _compute_chunk(self, max_chunk: int) -> None:
        started = time.monotonic()
        tokens = self.job.tokens
        start = self.position
        end = self._chunk_end(max_chunk)
        self.cache.prefill(tokens[start:end], len(tokens), logits=end == len(tokens))
        seconds = time.monotonic() - started
        short_chunk = min(SHORT_CHUNK, self._ctx.model_info.plan.budget(start).chunk)
        self._ctx.chunk_timer.record(seconds, end - start, short_chunk)
        num_computed = self.job.progress.record_prefill(start, end, seconds)
        self._ctx.collector.record_prompt_tokens(self.job.progress, computed=num_computed)

    def _chunk_end(self, max_chunk: int) -> int:
        """Choose where the next chunk ends: at the latest, at a checkpoint position or where an image starts."""
        num_tokens = len(self.job.tokens)
        image_starts = (image.span.start for image in self.job.images if image.span.start > self.position)
        goal = self.checkpoints.next_position(limit=next(image_starts, num_tokens))
        if goal == num_tokens and num_tokens - self.position > _MAX_LOGITS_CHUNK:
            goal = num_tokens - 1
        return self._pool.chunk_end(self.cache, goal, max_chunk)


def _num_cached(job: Job) -> int:
    """How many tokens a waiting job can expect to restore."""
    return max(job.progress.cached_on_arrival, job.resume.preempted_at)

"""The worker's loop. Each step is schedule, forward and accept, over the running jobs; one job is the case of one.

A job is preempted only between two steps: its cache is saved, and it waits in the queue again. Each sample is keyed
by the seed and the token's index, so a preemption changes nothing but rounding. A job whose client hangs up is
stopped between two steps too, and its prefill is saved for the retry.

An idle worker flushes the write queue, measures what drafts cost, and in time frees the memory that it keeps for reuse.
"""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple, TypeVar

import structlog

from qmlxd.core.errors import UserError
from qmlxd.engine.memory.plan import RESERVE_TOKENS
from qmlxd.engine.protocol import DeviceError
from qmlxd.scheduler.batch import DecodeBatch
from qmlxd.scheduler.cache.pool import CachePool
from qmlxd.scheduler.cache.read_ahead import ReadAhead
from qmlxd.scheduler.context import WorkerContext
from qmlxd.scheduler.job import JobStatus
from qmlxd.scheduler.profiler import IdleProfiler
from qmlxd.scheduler.queues.queue import RequestQueue
from qmlxd.scheduler.run import Outcome, Phase, RunningJob
from qmlxd.scheduler.scheduler import Schedule, Scheduler
from qmlxd.util.steps import wait_for_any
from qmlxd.util.system.pressure import is_memory_short

log = structlog.get_logger()
T = TypeVar("T")
_IDLE_FLUSH_SECONDS = 0.8  # an agent's next turn often comes this soon, and makes the queued states needless
_IDLE_TICK_SECONDS = 5.0
_RELEASE_TICKS = 24  # two minutes, until an idle worker frees memory. A lone agent's tool often runs this long
_MAX_DROP_WAIT_SECONDS = 5
_TRANSFER_SECONDS = 0.02  # that a step works on one restore or save, or waits for the disk


class _WorkerTask(NamedTuple):
    function: Callable[[], Any]
    free_cache: bool
    result: Future[Any]


class Worker:
    """Runs the jobs that `Scheduler` chooses, during one load of a model.

    `run` is the worker's thread, which alone touches the engine, the caches and each run. Any thread may call the
    methods before it. `_changed` is the request queue's lock, and guards the scheduler and the tasks.
    """

    def __init__(self, ctx: WorkerContext, jobs: RequestQueue, profiler: IdleProfiler | None) -> None:
        self.heartbeat = ctx.heartbeat
        self._ctx = ctx
        self._pool = CachePool(ctx.engine)
        self._scheduler = Scheduler(jobs.queue, ctx.model_info.plan, ctx.chunk_timer)
        self._read_ahead = ReadAhead(jobs, self._pool)
        self._profiler = profiler
        self._jobs = jobs
        self._changed = jobs.changed
        self._queue = jobs.queue
        self._tasks: deque[_WorkerTask] = deque()
        self._charged_until = 0.0
        self._is_leaving = False

    # For any thread.

    def call(self, function: Callable[[], T], free_cache: bool = False) -> Future[T]:
        """Run a function on the worker's thread, while no job runs. One that needs memory must pass `free_cache`."""
        result = Future[T]()
        with self._changed:
            self._tasks.append(_WorkerTask(function, free_cache, result))
            self._changed.notify_all()
            if self._is_leaving:
                self._refuse_tasks()
        return result

    def drop_resident_cache(self, session: str | None) -> None:
        """Free the device memory that may hold this session, or with None any. Running jobs are then preempted."""
        with self._changed:
            sessions = {run.job.progress.session for run in self._scheduler.running} | self._pool.sessions
            holds_cache = session is None or session in sessions
            is_idle = not self._queue
            if not (holds_cache or is_idle):
                return
            dropped = self.call(self._ctx.engine.release, free_cache=holds_cache)
        if is_idle:
            wait([dropped], _MAX_DROP_WAIT_SECONDS)

    def apply_loan(self) -> None:
        """Have an idle worker leave the sidecar the memory that it has borrowed. A busy one does at its next step."""
        with self._changed:
            if not self._queue:
                self.call(self._claim_memory)

    def leave(self) -> None:
        """Make `run` return. Running jobs are preempted as their time slices end, and all jobs stay queued."""
        with self._changed:
            self._is_leaving = True
            self._refuse_tasks()
            self._read_ahead.close()
            self._changed.notify_all()

    def _refuse_tasks(self) -> None:
        while self._tasks:
            self._tasks.popleft().result.set_exception(UserError("the model has left memory"))

    # On the worker's thread.

    def run(self) -> None:
        """Serve tasks and jobs until `leave` is called. Raises DeviceError."""
        try:
            while self._scheduler.running or self._wait_for_jobs():
                self.step()
        finally:
            self._cancel_transfers()
        self._pool.drop()
        self._ctx.diagnostics.shutdown()
        self.heartbeat.busy = False

    def step(self) -> None:
        """Go on with the restores and saves, and then compute one prefill chunk or one decoding pass."""
        self.heartbeat.beat()
        self._advance_transfers()
        plan = self._schedule()
        if plan.prefill:
            plan.prefill.prefill(plan.max_chunk)
            self._scheduler.record_chunk(self._charge({plan.prefill: 1}))
        elif plan.decode:
            batch = DecodeBatch(plan.decode, plan.may_continue)
            batch.forward()
            batch.accept()
            self._record_pass(batch)
        else:
            wait_for_any([run.transfer for run in self._scheduler.running if run.transfer], _TRANSFER_SECONDS)
        self._retire()

    def _schedule(self) -> Schedule:
        """Decide the step, admit or preempt a job if it says so, and make room for the rest."""
        now = self._charged_until = time.monotonic()
        with self._changed:
            plan = self._scheduler.schedule(now, is_draining=self._is_leaving or bool(self._tasks))
            if plan.admit:
                plan.admit.set_status(JobStatus.RUNNING)
                self._scheduler.add(RunningJob(plan.admit, self._ctx, self._pool))
            self._update_read_ahead()
        if plan.preempt:
            plan.preempt.preempt(plan.must_leave)
        self._claim_memory()
        self._pool.make_room()
        return plan

    def _claim_memory(self) -> None:
        """Claim what the running jobs need, or the longest waiting one. The sidecar gives way if it must."""
        plan = self._ctx.model_info.plan
        with self._changed:
            running = [len(run.job.tokens) + RESERVE_TOKENS for run in self._scheduler.running]
            longest = max((len(job.tokens) + RESERVE_TOKENS for job in self._queue), default=0)
        needed = max(plan.least_bytes(running), plan.least_bytes([longest]))
        self._pool.lend(self._ctx.spare_memory.claim(plan, needed))

    def _advance_transfers(self) -> None:
        """Work on each restore and save for a moment. A pass after every piece would delay a short turn.

        A restore's reads are waited for, since its job's first token comes after them. A save gets no wait.
        """
        for run in [run for run in self._scheduler.running if run.transfer]:
            seconds = 0.0
            while run.transfer:
                run.advance_transfer()
                self._pool.make_room()
                seconds += self._charge({run: 1})
                max_wait = _TRANSFER_SECONDS - seconds if run.phase is Phase.RESTORE else 0
                if seconds > _TRANSFER_SECONDS or (run.transfer and not run.transfer.wait(max_wait)):
                    break
            self._retire()

    def _record_pass(self, batch: DecodeBatch) -> None:
        seconds = self._charge(batch.num_rows)
        if not batch.is_first_token:
            self._scheduler.record_pass(seconds)
            self._ctx.collector.record_pass([run.job.progress for run in batch.runs])

    def _charge(self, num_rows: dict[RunningJob, int]) -> float:
        """Split the time since the last charge among jobs by their rows, and return it."""
        now = time.monotonic()
        seconds = now - self._charged_until
        self._charged_until = now
        row_seconds = seconds / sum(num_rows.values())
        with self._changed:
            self._scheduler.charge({run: rows * row_seconds for run, rows in num_rows.items()})
        return seconds

    def _retire(self) -> None:
        """Begin the last save of each job that is whole or stopped, and release those whose last save is done."""
        for run in [run for run in self._scheduler.running if not run.transfer]:
            if run.outcome:
                self._release(run)
            elif run.job.reply.finish:
                self._finish(run)
            elif run.job.stop_reason:
                run.stop()

    def _finish(self, run: RunningJob) -> None:
        """Send a whole reply's last event now, so that the client does not wait for the save."""
        run.finish()
        with self._changed:
            if run.outcome is Outcome.FINISHED and run.job.status is JobStatus.RUNNING:
                run.job.stop_reason = None  # a stop comes too late
                self._jobs.end(run.job)

    def _release(self, run: RunningJob) -> None:
        """Take a job off the device, and requeue or end it."""
        job = run.job
        with run.isolated():
            run.release_cache()
        with self._changed:
            self._scheduler.remove(run)
            job.stop_reason = run.failure or job.stop_reason
            if job.status is JobStatus.RUNNING and not job.stop_reason:
                job.set_status(JobStatus.PREEMPTED)
            else:
                self._jobs.end(job)
                self._jobs.release(job)
            self._update_read_ahead()

    def _update_read_ahead(self) -> None:
        running = self._scheduler.running
        is_disk_free = not any(run.phase is Phase.RESTORE for run in running)
        self._read_ahead.set_running([run.job for run in running] if is_disk_free else [])

    def _cancel_transfers(self) -> None:
        """After a fault of the device, end the restores and saves that it has cut short."""
        for run in self._scheduler.running:
            if run.transfer:
                with suppress(DeviceError):
                    run.transfer.cancel()

    # While no job runs.

    def _wait_for_jobs(self) -> bool:
        """Run tasks and idle work until a job is queued. Returns False if the worker is to leave."""
        while True:
            self._claim_memory()
            self._idle_until_work()
            self.heartbeat.busy = True
            self.heartbeat.beat()
            if self._is_leaving:
                return False
            if not self._tasks:
                return True
            self._run_next_task()

    def _idle_until_work(self) -> None:
        """Wait for work, and meanwhile do what can wait for idleness."""
        if self._wait_for_work(_IDLE_FLUSH_SECONDS):
            return
        self._ctx.store.flush_soon()
        for num_ticks in count():
            self._profile_if_due()
            if num_ticks >= _RELEASE_TICKS:
                self._release_memory(is_first_time=num_ticks == _RELEASE_TICKS)
            self.heartbeat.busy = False
            if self._wait_for_work(_IDLE_TICK_SECONDS):
                return

    def _release_memory(self, is_first_time: bool) -> None:
        """Free what was kept for reuse, or a measurement has left since. Resident caches go only if they must."""
        if self._pool and is_memory_short():
            log.info("the system is short of memory, so the next turn will be restored from disk")
            self._pool.drop()
        if is_first_time or self._ctx.engine.memory().pool_bytes:
            self._ctx.engine.release()

    def _profile_if_due(self) -> None:
        """Measure until work comes. The worker counts as busy, so that the watchdog sees a device that hangs."""

        def beat_and_look_for_work() -> bool:
            self.heartbeat.beat()
            return self._wait_for_work(0)

        if self._profiler and self._profiler.is_due(self._pool.position):
            self.heartbeat.busy = True
            self._profiler.measure(should_stop=beat_and_look_for_work)

    def _wait_for_work(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: bool(self._queue or self._tasks or self._is_leaving), timeout)

    def _run_next_task(self) -> None:
        with self._changed:
            if not self._tasks:
                return
            task = self._tasks.popleft()
        try:
            if task.free_cache:
                self._pool.drop()
            task.result.set_result(task.function())
        except Exception as error:
            task.result.set_exception(error)
            if isinstance(error, DeviceError):
                raise

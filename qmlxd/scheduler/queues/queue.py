"""One model's open jobs. The queue outlasts the model's loads: while the model is out of memory, its jobs wait here."""

import threading
import time
from collections.abc import Callable

from qmlxd.core.errors import RequestError
from qmlxd.core.monitoring.progress import Progress
from qmlxd.core.monitoring.status import Priority
from qmlxd.engine.protocol import LatencyProfile
from qmlxd.scheduler.context import ModelContext, best_effort
from qmlxd.scheduler.diagnostics import excerpts
from qmlxd.scheduler.job import Job, JobStatus
from qmlxd.scheduler.queues.fair_queue import FairQueue
from qmlxd.scheduler.spec_decode.proposer import Proposer
from qmlxd.store.meta import ConversationKey
from qmlxd.telemetry.collector import StatsCollector


class RequestQueue:
    """Admits, stops and ends jobs. `FairQueue` decides their order, and `Worker` runs them.

    Any thread may call it. `changed` guards the queue and each job's status, and the worker shares it. The store's
    lock and the collector's may be taken under it, never the reverse. It is never held across a forward pass or
    file I/O, so the event loop may take it when a model is loaded or closed.
    """

    def __init__(self, collector: StatsCollector, priority_of: Callable[[str], Priority]) -> None:
        self.changed = threading.Condition()
        self.queue = FairQueue[Job]()
        self.closed: RequestError | None = None
        # Each job keeps the one that it was admitted with, and without one it gets no drafts. It needs no lock.
        self.latency_profile: LatencyProfile | None = None
        self._collector = collector
        self._priority_of = priority_of
        self._model: ModelContext | None = None  # known from the model's first load on
        # The model swapper polls these two without the lock.
        self.idle_since: float | None = time.monotonic()
        self.first_arrival: float | None = None

    def attach(self, model: ModelContext) -> None:
        """Admit the waiting jobs, now that the model has been loaded for the first time."""
        with self.changed:
            self._model = model
            for job in self.queue:
                _admit(job, model, self.latency_profile)

    def submit(self, job: Job) -> None:
        with self.changed:
            if self._model:
                _admit(job, self._model, self.latency_profile)
            session = job.progress.session
            self._collector.record_arrival(job.progress)
            self.queue.add(job, session, self._priority_of(session))
            self._announce_change()
            if self.closed:
                self._stop(job, self.closed)

    def update_priority(self, session: str) -> None:
        """Apply a session's new priority to its open jobs."""
        with self.changed:
            self.queue.set_priority(session, self._priority_of(session))

    def sessions(self) -> set[str]:
        with self.changed:
            return {job.progress.session for job in self.queue if not job.progress.is_benchmark}

    def open_requests(self) -> list[Progress]:
        """List the requests that have not ended, the oldest first."""
        with self.changed:
            return [job.progress for job in self.queue if job.status is not JobStatus.ENDED]

    def wait_for_ending(self, seconds: float) -> None:
        """Wait until the jobs that have been answered or stopped have made their last save, and left the queue."""
        with self.changed:
            ending = [job for job in self.queue if job.status is JobStatus.ENDED or job.stop_reason]
            self.changed.wait_for(lambda: set(self.queue).isdisjoint(ending), seconds)

    def stop(self, request_id: str, reason: RequestError) -> bool:
        """End a job, and keep the prefill that it has done. Returns whether it was open."""
        with self.changed:
            for job in self.queue:
                if job.id == request_id and job.status is not JobStatus.ENDED:
                    self._stop(job, reason)
                    return True
        return False

    def stop_all(self, reason: RequestError) -> None:
        with self.changed:
            for job in list(self.queue):
                self._stop(job, reason)

    def close(self, reason: RequestError) -> None:
        """Stop every job, and any that is submitted later."""
        with self.changed:
            self.closed = self.closed or reason
            self.stop_all(reason)
            self.changed.notify_all()

    def abort_all(self, reason: RequestError) -> None:
        """Close the queue and end the running jobs too, for a worker whose thread is dead or stuck."""
        with self.changed:
            self.close(reason)
            for job in self.queue:
                self.end(job)

    # The caller of these holds `changed`.

    def end(self, job: Job) -> None:
        """Send a job's last event, once. It stays queued, and may still save, until it is released."""
        if job.status is JobStatus.ENDED:
            return
        job.set_status(JobStatus.ENDED)
        if self._model:
            with best_effort("point at a request's words", job):
                excerpts.record_spans(job, job.store)
        self._collector.record_end(job.progress)
        job.emit([job.last_event()])

    def release(self, job: Job) -> None:
        """Close an ended job's lease, and remove the job."""
        if self._model:
            with best_effort("close a lease", job):
                job.store.close_lease(job.lease, job.reached)
        self.queue.remove(job)
        self._announce_change()

    def _announce_change(self) -> None:
        self.idle_since = None if self.queue else time.monotonic()
        self.first_arrival = next((job.progress.arrived for job in self.queue), None)
        self.changed.notify_all()

    def _stop(self, job: Job, reason: RequestError) -> None:
        """End a waiting job at once. A running one only gets the reason, which the worker sees between two steps."""
        if job.status is JobStatus.ENDED:
            return
        job.stop_reason = job.stop_reason or reason
        if job.status is not JobStatus.RUNNING:
            self.end(job)
            self.release(job)


def _admit(job: Job, model: ModelContext, profile: LatencyProfile | None) -> None:
    """Give a job its store, its proposer and its lease."""
    job.store = job.scratch_store or model.store
    if profile and job.may_draft:
        job.proposer = Proposer(profile, model.model_info, len(job.prompt.tokens), job.prediction)
    # Last, because only a queued job's lease is ever closed.
    job.lease = job.store.open_lease(ConversationKey(job.progress.session, job.prompt.lineage))

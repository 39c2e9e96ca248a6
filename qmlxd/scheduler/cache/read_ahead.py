"""Has the system read the next job's checkpoint into its page cache, while other jobs run.

It has a thread of its own, which nobody waits for: a job that arrives during a long chunk is seen at once, and a disk
that hangs holds up nothing else. It begins once the running jobs are restored, so that they do not share the disk.
"""

import threading
from collections.abc import Mapping
from contextlib import suppress
from weakref import WeakSet

from qmlxd.core.tokens import Tokens
from qmlxd.scheduler.cache.pool import CachePool
from qmlxd.scheduler.context import best_effort
from qmlxd.scheduler.job import Job
from qmlxd.scheduler.queues.queue import RequestQueue
from qmlxd.store.disk.read_ahead import advise_will_read


class ReadAhead:
    """Reads ahead once for each of a job's waits. The request queue's lock guards it, and any thread may call it."""

    def __init__(self, jobs: RequestQueue, pool: CachePool) -> None:
        self._changed = jobs.changed
        self._queue = jobs.queue
        self._pool = pool
        self._running: list[Job] = []
        self._held_segments: Mapping[str, int] = {}  # what the next job will find on the device
        self._advised = WeakSet[Job]()
        self._is_closed = False
        threading.Thread(target=self._serve, name="read-ahead", daemon=True).start()

    def set_running(self, running: list[Job]) -> None:
        """Record the running jobs, or none while a restore wants the disk. Only the worker's thread may call this."""
        if running == self._running:
            return
        with self._changed:
            self._running = running
            self._held_segments = self._pool.held_segments
            self._advised.difference_update(running)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _serve(self) -> None:
        while not self._is_closed:
            self._advise_next_job()

    def _advise_next_job(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or self._next_job())
            running = self._running
            job = self._next_job()
            if not job:
                return
            self._advised.add(job)
            tokens = job.cache_key  # under the lock, since the job may start at any time
        with best_effort("read a checkpoint ahead", job):
            self._advise(job, tokens, running)

    def _next_job(self) -> Job | None:
        job = self._queue.next_after(self._running) if self._running else None
        return None if job in self._advised else job

    def _advise(self, job: Job, tokens: Tokens, running: list[Job]) -> None:
        for path in job.store.files_to_restore(tokens, self._held_segments):
            with self._changed:
                if self._running is not running:  # a restore wants the disk, and it may be another job's
                    self._advised.discard(job)
                    return
            with suppress(OSError):  # the restore will find out what is wrong
                advise_will_read(path)

"""Decides what each of the worker's steps does. Pure: the caller passes the time in, and carries each decision out.

A step admits one job, preempts one, computes one prefill chunk, or runs one pass of all jobs that decode.

**Who runs.** The fair queue's choice takes a free slot, if it fits in memory and within every running job's limit. If
it does not, nobody overtakes it. Once a job's time slice is over, it is preempted when the queue would give its slot to
another. If that one needs more room, further jobs leave as their slices end. A job does not start beside one that is
computing a prefix of its prompt, since it can soon restore that.

**Memory.** When the running jobs outgrow it, all but the longest leave in turn, until the rest fit. One that cannot be
saved leaves all the same, and later computes what was lost.

**Prefill beside decoding.** The time is split by the jobs' weights, in chunks of about a second. Short jobs go first,
as they would with one slot: their decoding holds up a long prefill, and their prefill leaves the streams a pass now and
then. Several long prefills take turns in the queue's quanta.
"""

import math
from dataclasses import dataclass, field

from qmlxd.engine.memory.plan import RESERVE_TOKENS, MemoryPlan
from qmlxd.scheduler.chunks import SHORT_CHUNK, ChunkTimer
from qmlxd.scheduler.job import Job
from qmlxd.scheduler.queues.fair_queue import FairQueue, time_slice
from qmlxd.scheduler.run import Phase, RunningJob

_PREFILL_SLOT = -1  # the queue's slot in which running prefills take turns
_MIN_DECODE_RATIO = 1 / 20  # of the time of a short job's prefill
_MAX_STALL_SECONDS = 0.5  # after which no further chunk begins before the streams have had a pass


@dataclass
class Schedule:
    """One step's work: at most one of `admit`, `preempt`, `prefill` and `decode`, beside restores and saves."""

    admit: Job | None = None
    preempt: RunningJob | None = None
    must_leave: bool = False  # it is preempted even if it cannot be saved
    prefill: RunningJob | None = None
    max_chunk: int = 0
    decode: list[RunningJob] = field(default_factory=list)
    may_continue: bool = True  # if not, the step must end where its jobs can be preempted


@dataclass
class _Slot:
    number: int
    served_seconds: float = 0  # in this run
    slice_seconds: float | None = None  # known once the job has been restored
    slice_ends: float = math.inf  # no slice is under way while it is restored or preempted
    whole_chunk_end: int | None = None  # a slice ends there too: whoever arrived during one has waited long enough


class Scheduler:
    """Holds the running jobs. Only the worker's thread changes it, under the lock of the queue."""

    def __init__(self, queue: FairQueue[Job], plan: MemoryPlan, chunk_timer: ChunkTimer) -> None:
        self.running: list[RunningJob] = []  # in the order of their admission
        self._queue = queue
        self._plan = plan
        self._chunk_timer = chunk_timer
        self._slots: dict[RunningJob, _Slot] = {}
        self._vacated: list[int] = []  # the last is filled first, since its quantum is that of the job that won it
        self._claimant: Job | None = None  # it has won a slot, and waits until enough others have left
        self._others_waited = False  # at the last step
        # The last chunks in a row, the passes since, and the last pass.
        self._prefill_seconds = 0.0
        self._decode_seconds = 0.0
        self._pass_seconds = 0.0

    def add(self, run: RunningJob) -> None:
        """Give a slot to the job that the last schedule admitted."""
        self._slots[run] = _Slot(self._vacated.pop() if self._vacated else len(self._slots))
        self.running.append(run)
        self._claimant = None

    def remove(self, run: RunningJob) -> None:
        self._vacated.append(self._slots.pop(run).number)
        self.running.remove(run)

    def schedule(self, now: float, is_draining: bool = False) -> Schedule:
        """Decide the next step. While `is_draining`, no job is admitted, and each is preempted after its slice."""
        self._begin_slices(now)
        if self._claimant and self._claimant not in self._queue:
            self._claimant = None
        if not self._plan.fits_together([len(run.job.tokens) for run in self.running]):
            return self._make_room()
        others_wait = is_draining or len(self._queue) > len(self.running)
        if others_wait and not self._others_waited:
            self._begin_quanta()
        self._others_waited = others_wait
        if others_wait and self._may_switch(now):
            if not is_draining and (job := self._job_to_admit()):
                return Schedule(admit=job)
            if run := self._run_to_preempt(now, is_draining):
                if not run.can_preempt:
                    return self._step_to_preempt(run)
                self._slots[run].slice_ends = math.inf  # should its save fail, it gets another slice
                self._slots[run].whole_chunk_end = None
                return Schedule(preempt=run)
        return self._choose_work(is_alone=len(self.running) == 1 and not others_wait)

    def charge(self, shares: dict[RunningJob, float]) -> None:
        """Record the seconds that each job has had of the worker."""
        for run, seconds in shares.items():
            self._slots[run].served_seconds += seconds
        decoding = [run.job for run in self._in(Phase.DECODE)]
        self._queue.charge({run.job: seconds for run, seconds in shares.items()}, decoding)

    def record_chunk(self, seconds: float) -> None:
        if self._decode_seconds:
            self._prefill_seconds = 0
            self._decode_seconds = 0
        self._prefill_seconds = self._prefill_seconds + seconds if self._in(Phase.DECODE) else 0

    def record_pass(self, seconds: float) -> None:
        self._decode_seconds += seconds
        self._pass_seconds = seconds

    # Who runs

    def _begin_slices(self, now: float) -> None:
        for run, slot in self._slots.items():
            if slot.slice_ends < math.inf or run.phase in (Phase.RESTORE, Phase.LEAVE):
                continue
            if slot.slice_seconds is None:
                switch_seconds = slot.served_seconds + run.job.resume.preempt_seconds
                slot.slice_seconds = time_slice(switch_seconds, self._chunk_timer.chunk_seconds)
                self._queue.begin(run.job, slot.slice_seconds)
            slot.slice_ends = now + slot.slice_seconds

    def _begin_quanta(self) -> None:
        """Give each long job a quantum in its slot. Else one that is preempted would take the next one's, and so on."""
        for run, slot in self._slots.items():
            self._queue.next({run.job}, slot.number)

    def _is_slice_over(self, run: RunningJob, now: float) -> bool:
        slot = self._slots[run]
        return now > slot.slice_ends or run.position == slot.whole_chunk_end

    def _may_switch(self, now: float) -> bool:
        """Whether a job may come or go now. Not while one leaves: its slot is soon free, and its save may be wanted.

        Nor while a new job has yet to get through its prefill, or its first slice. The next could only wait beside it.
        """
        for run in self.running:
            is_starting = run.phase is not Phase.DECODE and not self._is_slice_over(run, now)
            if run.phase is Phase.LEAVE or (is_starting and self._queue.is_in_first_slice(run.job)):
                return False
        return True

    def _job_to_admit(self) -> Job | None:
        num_running = len(self.running)
        if any(run.job.max_num_seqs <= num_running for run in self.running):
            return None
        waiting = self._could_start_beside(self.running)
        if not waiting:
            return None
        job = self._claimant or self._queue.next(waiting, slot=self._vacated[-1] if self._vacated else num_running)
        return job if self._fits_beside(job, self.running) else None

    def _fits_beside(self, job: Job, runs: list[RunningJob]) -> bool:
        """Whether the jobs are within each one's limit, and have the memory to grow for a while."""
        jobs = [job, *(run.job for run in runs)]
        if any(each.max_num_seqs < len(jobs) for each in jobs):
            return False
        return self._plan.fits_together([len(each.tokens) + RESERVE_TOKENS for each in jobs])

    def _run_to_preempt(self, now: float, is_draining: bool) -> RunningJob | None:
        expired = [run for run in self._in(Phase.PREFILL, Phase.DECODE) if self._is_slice_over(run, now)]
        for run in self._least_owed_first(expired):
            if is_draining or self._claimant:
                return run
            others = [other for other in self.running if other is not run]
            winner = self._queue.next(self._could_start_beside(others) | {run.job}, self._slots[run].number)
            if winner is not run.job:
                self._claimant = None if self._fits_beside(winner, others) else winner
                return run
        return None

    def _could_start_beside(self, others: list[RunningJob]) -> set[Job]:
        """Find the waiting jobs that would not repeat the prefill of these running ones."""
        waiting = set(self._queue).difference(run.job for run in self.running)
        for run in others:
            waiting -= run.followers(waiting)
        return waiting

    def _make_room(self) -> Schedule:
        """Have one job leave. Nothing grows meanwhile."""
        if self._in(Phase.LEAVE):
            return Schedule()
        longest = max(self.running, key=lambda run: len(run.job.tokens))
        run = self._least_owed_first([run for run in self.running if run is not longest])[0]
        if run.phase in (Phase.RESTORE, Phase.SAVE):
            return Schedule()
        return self._step_to_preempt(run) if run.has_logits else Schedule(preempt=run, must_leave=True)

    def _step_to_preempt(self, run: RunningJob) -> Schedule:
        """Take a job to where it can be preempted: past its first token, or past the logits that it has."""
        if run.phase is Phase.DECODE:
            return Schedule(decode=self._in(Phase.DECODE), may_continue=False)
        return Schedule(prefill=run, max_chunk=SHORT_CHUNK, may_continue=False)

    def _least_owed_first(self, runs: list[RunningJob]) -> list[RunningJob]:
        if len(runs) < 2:
            return runs
        by_job = {run.job: run for run in runs}
        return [by_job[job] for job in self._queue.least_owed_first(by_job)]

    # Who computes

    def _choose_work(self, is_alone: bool) -> Schedule:
        decoding = self._in(Phase.DECODE)
        prefilling = self._in(Phase.PREFILL)
        if first_tokens := [run for run in decoding if not len(run.job.generated)]:
            return Schedule(decode=first_tokens)
        # Each piece of a restore or a save waits for a whole step, so no chunk begins beside one.
        if not prefilling or len(prefilling) + len(decoding) < len(self.running):
            return Schedule(decode=decoding)
        if is_alone:
            return self._whole_chunk(prefilling[0])
        urgent = self._queue.urgent_jobs([run.job for run in self.running])
        run = next((run for run in prefilling if run.job in urgent), None)
        if urgent and not run:
            return Schedule(decode=decoding)
        run = run or self._long_prefill(prefilling)
        if not decoding:
            return Schedule(prefill=run, max_chunk=SHORT_CHUNK)
        if self._is_pass_due(_MIN_DECODE_RATIO if urgent else self._decode_ratio(decoding, prefilling)):
            return Schedule(decode=decoding)
        is_short_turn = urgent and len(run.job.tokens) - run.position <= self._plan.max_chunk
        return Schedule(prefill=run, max_chunk=SHORT_CHUNK if is_short_turn else self._chunk_timer.brief_chunk)

    def _whole_chunk(self, run: RunningJob) -> Schedule:
        """Whole chunks are the fastest, but none can be cut short. So they are for a job that is alone."""
        max_chunk = self._plan.max_chunk
        if max_chunk > SHORT_CHUNK:
            self._slots[run].whole_chunk_end = run.position + max_chunk
        return Schedule(prefill=run, max_chunk=max_chunk)

    def _is_pass_due(self, ratio: float) -> bool:
        """Whether the streams have stood still too long, or one more pass keeps them within `ratio` of the prefill."""
        if not self._decode_seconds and self._prefill_seconds > _MAX_STALL_SECONDS:
            return True
        return self._decode_seconds + self._pass_seconds < ratio * self._prefill_seconds

    def _long_prefill(self, prefilling: list[RunningJob]) -> RunningJob:
        if len(prefilling) == 1:
            return prefilling[0]
        by_job = {run.job: run for run in prefilling}
        return by_job[self._queue.next(by_job, _PREFILL_SLOT)]

    def _decode_ratio(self, decoding: list[RunningJob], prefilling: list[RunningJob]) -> float:
        """The seconds of decoding for each second of prefill: as their weights, or half while a prefill catches up."""
        queue = self._queue
        jobs = [run.job for run in self.running]
        decode_weight = queue.weight((run.job for run in decoding), among=jobs)
        prefill_weight = queue.weight((run.job for run in prefilling), among=jobs)
        is_behind = all(queue.is_behind(run.job) for run in prefilling)
        return decode_weight / prefill_weight / (2 if is_behind else 1)

    def _in(self, *phases: Phase) -> list[RunningJob]:
        return [run for run in self.running if run.phase in phases]

"""The real scheduler over a worker that only takes time: as much as the 122B does on a Mac."""

from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

from qmlxd.scheduler.chunks import SHORT_CHUNK, ChunkTimer
from qmlxd.scheduler.job import ResumeState
from qmlxd.scheduler.queues.fair_queue import FairQueue
from qmlxd.scheduler.run import Phase
from qmlxd.scheduler.scheduler import Scheduler

ENDLESS = 10**7
RESTORE_SECONDS = 0.2
SAVE_SECONDS = 0.1


def chunk_seconds(num_tokens):
    return min(0.33, 0.025 * num_tokens) + 0.0021 * num_tokens


def pass_seconds(num_jobs):
    return 0.025 * (0.7 + 0.3 * num_jobs)


@dataclass(eq=False)
class Work:
    """Stands for a `Job`."""

    session: str
    prompt: int = 10
    reply: int = ENDLESS
    arrives: float = 0
    priority: str = "normal"
    max_num_seqs: int | None = None
    can_be_saved: bool = True
    saved: int = 0  # the position of its last checkpoint
    num_generated: int = 0
    num_computed: int = 0
    served: float = 0
    times: list[float] = field(default_factory=list)  # of its passes
    ended: float | None = None
    resume: ResumeState = field(default_factory=ResumeState)

    @property
    def tokens(self):
        return range(self.prompt + self.num_generated)

    @property
    def generated(self):
        return range(self.num_generated)


class Run:
    """Stands for a `RunningJob`. Its passes are pipelined."""

    def __init__(self, job):
        self.job = job
        self.phase = Phase.RESTORE
        self.position = job.saved
        self.must_leave = False

    @property
    def has_logits(self):
        return self.position == len(self.job.tokens)

    @property
    def can_preempt(self):
        return 0 < self.position < len(self.job.tokens)

    def followers(self, jobs):
        return set()

    def choose_phase(self):
        is_prefilled = len(self.job.tokens) - self.position <= bool(self.job.num_generated)
        self.phase = Phase.DECODE if is_prefilled else Phase.PREFILL


class Simulation:
    """Carries out each schedule, and checks that no step exceeds a limit or the memory."""

    def __init__(self, works, max_num_seqs, capacity=float("inf"), step_tokens=1):
        self.now = 0
        self.pauses = 0
        self.largest_batch = 0
        self.served = Counter()  # by session
        self.queue = FairQueue()
        self._coming = []
        self._max_num_seqs = max_num_seqs
        self._capacity = capacity
        self._step_tokens = step_tokens  # passes that one step stands for
        self._timer = ChunkTimer()
        self._scheduler = Scheduler(self.queue, SimpleNamespace(max_chunk=2048, fits_together=self._fit), self._timer)
        self.add(*works)

    def add(self, *works):
        for work in works:
            work.max_num_seqs = work.max_num_seqs or self._max_num_seqs
        self._coming = sorted([*self._coming, *works], key=lambda work: work.arrives)

    def run(self, until=float("inf")):
        while (self._coming or len(self.queue)) and self.now < until:
            if not len(self.queue):
                self.now = max(self.now, self._coming[0].arrives)
            while self._coming and self._coming[0].arrives <= self.now:
                work = self._coming.pop(0)
                self.queue.add(work, work.session, work.priority)
            before = self.now
            self._step(self._scheduler.schedule(self.now))
            assert self.now > before, "the worker is idle though jobs are open"
        return self

    def _fit(self, lengths):
        return len(lengths) < 2 or sum(lengths) <= self._capacity

    def _step(self, plan):
        running = self._scheduler.running
        if plan.admit:
            self._scheduler.add(Run(plan.admit))
            assert len(running) <= min(run.job.max_num_seqs for run in running)
        if plan.preempt:
            plan.preempt.phase = Phase.LEAVE
            plan.preempt.must_leave = plan.must_leave
        for run in list(running):
            if run.phase is Phase.RESTORE:
                self._spend([run], RESTORE_SECONDS)
                run.choose_phase()
            elif run.phase is Phase.LEAVE:
                self._leave(run)
        if plan.prefill:
            self._prefill(plan.prefill, plan.max_chunk)
        elif plan.decode:
            self._decode(plan.decode, plan.may_continue)
        assert self._fit([run.position - self._step_tokens for run in running])

    def _prefill(self, run, max_chunk):
        num_tokens = min(len(run.job.tokens) - run.position, max_chunk)
        seconds = chunk_seconds(num_tokens)
        run.position += num_tokens
        run.job.num_computed += num_tokens
        run.choose_phase()
        self._timer.record(seconds, num_tokens, SHORT_CHUNK)
        self._spend([run], seconds)
        self._scheduler.record_chunk(seconds)

    def _decode(self, runs, may_continue):
        is_first = not any(run.job.num_generated for run in runs)
        num_tokens = 1 if is_first or not may_continue else self._step_tokens
        seconds = 0.001 if is_first else num_tokens * pass_seconds(len(runs))
        self._spend(runs, seconds)
        if not is_first:
            self._scheduler.record_pass(seconds)
        self.largest_batch = max(self.largest_batch, len(runs))
        for run in runs:
            work = run.job
            work.num_generated = min(work.num_generated + num_tokens, work.reply)
            work.times.append(self.now)
            run.position = len(work.tokens) - (is_first or not may_continue)
            if work.num_generated == work.reply:
                work.ended = self.now
                run.phase = Phase.LEAVE

    def _leave(self, run):
        work = run.job
        self._spend([run], SAVE_SECONDS)
        if work.ended:
            self.queue.remove(work)
        elif work.can_be_saved or run.must_leave:
            self.pauses += 1
            work.saved = run.position if work.can_be_saved else 0
            work.resume.preempt_seconds = SAVE_SECONDS
        else:
            return run.choose_phase()
        return self._scheduler.remove(run)

    def _spend(self, runs, seconds):
        self.now += seconds
        self._scheduler.charge(dict.fromkeys(runs, seconds / len(runs)))
        for run in runs:
            run.job.served += seconds / len(runs)
            self.served[run.job.session] += seconds / len(runs)

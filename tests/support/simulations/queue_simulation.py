"""The worker's use of the fair queue, with a model that only takes time: as much as the 122B does on a Mac."""

from collections import Counter
from dataclasses import dataclass, field

from qmlxd.scheduler.queues.fair_queue import FairQueue, time_slice

CHUNK_TOKENS = 2048
PREFILL_RATE = 360
DECODE_RATE = 40
RESTORE_SECONDS = 0.2
PAUSE_SECONDS = 0.1
ENDLESS = 10**9

CHUNK_SECONDS = CHUNK_TOKENS / PREFILL_RATE
SWITCH_SECONDS = RESTORE_SECONDS + PAUSE_SECONDS
SLICE_SECONDS = time_slice(SWITCH_SECONDS, CHUNK_SECONDS)


@dataclass(eq=False)
class Work:
    session: str
    arrives: float = 0
    prompt: int = 0  # tokens still to compute
    reply: int = 0
    then: "Work | None" = None  # the agent's next turn, whose `arrives` counts from the end of this one
    priority: str = "normal"
    can_be_saved: bool = True
    ended: float | None = None
    served: float = 0

    @property
    def seconds_alone(self):
        return RESTORE_SECONDS + self.prompt / PREFILL_RATE + self.reply / DECODE_RATE

    def step(self, step_tokens):
        """Compute a chunk or a few tokens of the reply. Returns how long it took."""
        if self.prompt:
            tokens = min(self.prompt, CHUNK_TOKENS)
            self.prompt -= tokens
            return tokens / PREFILL_RATE
        tokens = min(self.reply, step_tokens)
        self.reply -= tokens
        return tokens / DECODE_RATE


@dataclass
class Simulation:
    """Runs work through the fair queue, and keeps an account of the ideal split that shares no code with it."""

    coming: list[Work]
    step_tokens: int = DECODE_RATE  # of a reply, between two chances to preempt it
    now: float = 0
    pauses: int = 0
    guesses: list[bool] | None = None  # if given, it gets for each switch whether `next_after` had named that job
    served: Counter = field(default_factory=Counter)  # by session
    largest_lead: float = 0  # of a session over its share, since it last had nothing to run
    longest_wait: float = 0  # of a session that had something to run

    def __post_init__(self):
        self.coming = list(self.coming)
        self._queue = FairQueue()
        self._guess = None
        self._leads = {}
        self._waits = {}

    def run(self, until=float("inf")):
        while (self.coming or len(self._queue)) and self.now < until:
            if not len(self._queue):
                self.now = max(self.now, min(work.arrives for work in self.coming))
            self._admit()
            self._serve(self._queue.next(), until)
        return self

    def _serve(self, work, until):
        if self._guess:
            self.guesses.append(self._guess is work)
        self._queue.begin(work, SLICE_SECONDS)
        self._spend(work, RESTORE_SECONDS)
        slice_ends = self.now + SLICE_SECONDS
        while work.prompt or work.reply:
            if self.now >= until:
                return
            if self.now > slice_ends and self._queue.next() is not work and work.can_be_saved:
                self.pauses += 1
                self._spend(work, PAUSE_SECONDS)
                return
            self._spend(work, work.step(self.step_tokens))
        self._end(work)

    def _end(self, work):
        work.ended = self.now
        self._queue.remove(work)
        if all(other.session != work.session for other in self._queue):
            self._leave(work.session)
        if work.then:
            work.then.arrives += self.now
            self.coming.append(work.then)

    def _leave(self, session):
        """The share that it had no use for belongs to the others."""
        del self._waits[session]
        unused = max(-self._leads.pop(session), 0)
        for other in self._leads:
            self._leads[other] -= unused / len(self._leads)

    def _spend(self, work, seconds):
        self.now += seconds
        self._queue.charge({work: seconds})
        work.served += seconds
        self.served[work.session] += seconds
        for session in self._leads:
            is_running = session == work.session
            self._leads[session] += seconds * is_running - seconds / len(self._leads)
            self._waits[session] = 0 if is_running else self._waits[session] + seconds
        self.largest_lead = max(self.largest_lead, *self._leads.values())
        self.longest_wait = max(self.longest_wait, *self._waits.values())
        self._admit()
        if self.guesses is not None:
            self._guess = self._queue.next_after([work])

    def _admit(self):
        for work in [work for work in self.coming if work.arrives <= self.now]:
            self.coming.remove(work)
            self._queue.add(work, work.session, work.priority)
            self._leads.setdefault(work.session, 0)
            self._waits.setdefault(work.session, 0)

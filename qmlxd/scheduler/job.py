"""A job: a tokenised request with its reply so far.

All that a job needs to resume is here or in the store, so it can be preempted between any two steps.
The lock of its `RequestQueue` guards `status` and `stop_reason`. The rest belongs to the worker's thread once the
job is queued.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from qmlxd.core.errors import RequestError
from qmlxd.core.events import Done, Event, Failed, Predicted, Usage
from qmlxd.core.monitoring.progress import Progress
from qmlxd.core.request import Sampling
from qmlxd.core.tokens import NO_TOKENS, Tokens
from qmlxd.prompt.continuation.planner import PendingTurn
from qmlxd.prompt.documents import DocumentEnd
from qmlxd.prompt.images.processor import PlaceholderRange
from qmlxd.prompt.prompt import Prompt
from qmlxd.reply.answer_logprobs import AnswerLogprobs
from qmlxd.reply.processor import OutputProcessor
from qmlxd.scheduler.spec_decode.proposer import Proposer
from qmlxd.store.store import Store
from qmlxd.store.types import LeaseId, Reached

Emit = Callable[[list[Event]], None]  # sends events to the client, and never blocks


class JobStatus(Enum):
    QUEUED = auto()
    RUNNING = auto()
    PREEMPTED = auto()
    ENDED = auto()


_TRANSITIONS = {
    JobStatus.QUEUED: {JobStatus.RUNNING, JobStatus.ENDED},
    JobStatus.RUNNING: {JobStatus.PREEMPTED, JobStatus.ENDED},
    JobStatus.PREEMPTED: {JobStatus.RUNNING, JobStatus.ENDED},
    JobStatus.ENDED: set[JobStatus](),
}


@dataclass
class ResumeState:
    """What a job keeps from one run to the next, across preemptions."""

    first_position: int | None = None  # that its first restore reached
    # Where it leaves cached prompts, and for each whether that prompt is another conversation's.
    divergences: dict[int, bool] = field(default_factory=dict)
    preempted_at: int = 0
    preempt_seconds: float = 0  # that its last preemption's save took
    cache_failed: bool = False  # if so, it is not preempted again
    last_image_start: int | None = None  # of the last image that it gave the vision encoder


class CacheSalt(NamedTuple):
    """Hides a job's cache from other requests, from `start` on.

    Tokens that are decoded through an attention window have other KV and state than a prefill of the same tokens.
    A reply that ends before `start` is exact, and is reused as usual.
    """

    start: int
    token: int  # replaces each of the job's tokens from `start` on, in its cache key


@dataclass(eq=False)
class Job:
    """One request on its way through the scheduler."""

    progress: Progress
    prompt: Prompt
    reply: OutputProcessor
    sampling: Sampling
    logprobs: int | None
    emit: Emit
    store: Store = field(init=False)  # this, the lease and the proposer are set once its model has been loaded
    lease: LeaseId = field(init=False)
    proposer: Proposer | None = None
    may_draft: bool = True
    max_num_seqs: int = 1  # the most jobs that may run at once while it does, itself included
    scratch_store: Store | None = None  # a benchmark's, or `NO_STORE`, in place of its model's
    answer_logprobs: AnswerLogprobs | None = None  # if the client wants no other token's
    prediction: Tokens = field(default_factory=NO_TOKENS.copy)
    has_prediction: bool = False  # if so its usage counts predicted tokens, even with drafts off
    first_words: tuple[int, int] | None = None  # the start and end of the user's opening text, in the prompt
    cache_salt: CacheSalt | None = None
    pending_turn: PendingTurn | None = None
    documents: list[DocumentEnd] = field(default_factory=list)
    images: list[PlaceholderRange] = field(default_factory=list)
    resume: ResumeState = field(default_factory=ResumeState)
    stop_reason: RequestError | None = None  # why it must end before its reply does

    def __post_init__(self) -> None:
        self._status = JobStatus.QUEUED
        self._num_tokens = len(self.prompt.tokens)
        self._buffer = np.empty(self._num_tokens + self.reply.max_tokens, np.uint32)
        self._buffer[: self._num_tokens] = self.prompt.tokens

    @property
    def id(self) -> str:
        return self.progress.id

    @property
    def status(self) -> JobStatus:
        return self._status

    @property
    def tokens(self) -> Tokens:
        """The prompt and what has been generated."""
        return self._buffer[: self._num_tokens]

    @property
    def generated(self) -> Tokens:
        return self._buffer[len(self.prompt.tokens) : self._num_tokens]

    @property
    def cache_key(self) -> Tokens:
        """The tokens under which the store and the resident cache know this job's work."""
        salt = self.cache_salt
        if not salt or self._num_tokens <= salt.start:
            return self.tokens
        tokens = self.tokens.copy()
        tokens[salt.start :] = salt.token
        return tokens

    @property
    def reached(self) -> Reached:
        if len(self.generated):
            return Reached.REPLY
        return Reached.PREFILL if self.progress.computed else Reached.NOTHING

    def append(self, token: int) -> None:
        self._buffer[self._num_tokens] = token
        self._num_tokens += 1

    def set_status(self, status: JobStatus) -> None:
        """Change the job's status and record that in its progress. Nothing else changes it."""
        assert status in _TRANSITIONS[self._status], f"a job that is {self._status.name} cannot become {status.name}"
        self._status = status
        match status:
            case JobStatus.RUNNING:
                self.progress.record_start()
            case JobStatus.PREEMPTED:
                self.progress.record_preemption()
            case JobStatus.ENDED:
                last = self.last_event()
                finish = last.finish if isinstance(last, Done) else last.error.code
                self.progress.looped = self.reply.looped
                self.progress.record_end(finish or "error")

    def last_event(self) -> Done | Failed:
        """Build the event that ends the client's stream."""
        reply = self.reply
        if self.stop_reason:
            return Failed(self.stop_reason)
        assert reply.finish, "a job ends with its reply, or is stopped"
        usage = Usage(
            self.progress.prompt_tokens, self.progress.reused, reply.num_generated_tokens, reply.num_reasoning_tokens
        )
        if self.has_prediction:
            usage.predicted = self.proposer.count_predicted(self.tokens) if self.proposer else Predicted()
        return Done(reply.finish, usage, reply.parser.stop)

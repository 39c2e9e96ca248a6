"""Saves one run's checkpoints. No fault here can fail the request.

A run saves at the positions that `placement.py` plans, at a preemption or a hang-up (a `pause` state), and at the end
of its reply (a `reply` state). A save copies the cache on the worker's thread and queues the copy, which the store's
writer puts on disk. It goes in steps, a record each. Other jobs may run in between, and while the queue is full.

`turn`, `reply` and `pause` states wait in the queue while the worker is busy, so most are superseded before they wear
the SSD.
"""

import time

import structlog

from qmlxd.core.tokens import begins_with
from qmlxd.scheduler.cache import placement
from qmlxd.scheduler.cache.restore import PrefixHit
from qmlxd.scheduler.context import WorkerContext, best_effort
from qmlxd.scheduler.job import Job
from qmlxd.store.meta import StateKind
from qmlxd.store.types import Saved
from qmlxd.util.steps import Steps

log = structlog.get_logger()


class CheckpointSaver:
    """Plans a run's checkpoints when the run begins, and saves each when it is due."""

    def __init__(self, job: Job, ctx: WorkerContext, hit: PrefixHit) -> None:
        self._job = job
        self._ctx = ctx
        self._store = ctx.store
        self._cache = hit.cache
        self._enabled = ctx.saves_checkpoints(job)
        self._plan: placement.CheckpointPlan = {}
        self._max_cacheable = 0  # the longest prefix that the store could keep
        self._is_reply_recorded = False
        self._logged = {Saved.OK, Saved.EMPTY}  # outcomes that need no further log line
        if self._enabled:
            with best_effort("choose checkpoints", job):
                self._make_plan(hit)

    def next_position(self, limit: int) -> int:
        """Return the next planned position, or `limit` if that comes first."""
        ahead = [position for position in self._plan if self._cache.position < position < limit]
        return min(ahead, default=limit)

    @property
    def is_due(self) -> bool:
        """Whether the prefill has reached a planned position."""
        position = self._cache.position
        return position in self._plan and position < len(self._job.prompt.tokens)

    def save_if_due(self) -> Steps[None]:
        """Save a checkpoint if the prefill has reached a planned position."""
        if not self.is_due:
            return
        prompt = self._job.prompt
        position = self._cache.position
        kind = self._plan.pop(position)
        with best_effort("save a checkpoint", self._job):
            if position >= prompt.generation_start and kind != "reply":
                turn_tokens = prompt.tokens[: prompt.generation_start]
                self._store.record_turn(self._job.lease, turn_tokens, has_closing_note=bool(prompt.note_end))
            if kind == "turn" and prompt.rerenders:
                yield from self._save("prefix")  # the next user message will resume here
            yield from self._save(kind)

    def save_for_preemption(self) -> Steps[bool]:
        """Save a checkpoint that stays until the job resumes. Returns whether that worked."""
        job = self._job
        if not self._enabled or job.resume.cache_failed:
            return False
        started = time.monotonic()
        yield from self.save_if_due()
        saved = None
        with best_effort("save a checkpoint", job):
            saved = yield from self._store.pause(job.lease, job.cache_key, self._cache)
        job.resume.preempt_seconds = time.monotonic() - started
        if saved is not Saved.OK:
            return False
        job.resume.preempted_at = self._cache.position
        return True

    def save_stopped_prefill(self) -> Steps[None]:
        """Save what a retry of a stopped job can use."""
        job = self._job
        max_useful = min(job.prompt.generation_start, self._max_cacheable)
        if self._enabled and not len(job.generated) and self._cache.position <= max_useful:
            yield from self.save_if_due()
            with best_effort("save a checkpoint", job):
                yield from self._save("pause")

    def add_turn_record(self) -> None:
        """Add a finished turn to its turn index. Do so before the client hears of its end, and sends the next."""
        job = self._job
        turn = job.pending_turn
        if not (self._enabled and turn):
            return
        with best_effort("remember a turn", job):
            turn_record = turn.turn_record
            if not job.reply.hides_a_call:
                turn_record = turn.with_reply(job.reply.message(), job.generated)
            self._store.add_turn_record(job.lease, turn.key, job.prompt.tokens, turn_record, turn.preamble)
            self._is_reply_recorded = bool(turn_record.replies)

    def save_reply(self) -> Steps[None]:
        """Save the end of the reply, if the next prompt will hold these very tokens and may use their KV."""
        job = self._job
        position = self._cache.position
        is_salted = job.cache_salt is not None and position > job.cache_salt.start
        if is_salted or job.prompt.note_end or not len(job.generated):
            return
        if not job.prompt.generation_start < position <= self._max_cacheable:
            return
        with best_effort("save a checkpoint", job):
            # KV alone can be used as far as it matches. A state is of use only if every token does.
            if not self._ctx.model_info.sizes.state or self._is_reply_recorded or self._reply_round_trips():
                yield from self._save("reply")

    def _make_plan(self, hit: PrefixHit) -> None:
        job = self._job
        prompt = job.prompt
        resume = job.resume
        sizes = self._ctx.model_info.sizes
        start = hit.position if resume.first_position is None else resume.first_position
        self._max_cacheable = self._store.max_cacheable(job.lease)
        if sizes.state and hit.num_matched < len(prompt.tokens):
            divergence = self._store.divergence(job.lease, 1)
            if divergence:
                resume.divergences[hit.num_matched] = not divergence.same_conversation
        interval = sizes.interval if sizes.state else None
        self._plan = placement.plan_checkpoints(
            start, prompt.generation_start, prompt.prefixes, interval, self._max_cacheable
        )
        documents = [end for end in job.documents if end.position <= self._max_cacheable]
        placement.add_documents(self._plan, start, documents, sizes.interval)
        for position, is_shared in resume.divergences.items():
            if position <= self._max_cacheable:
                placement.add_branch(self._plan, start, position, is_shared, sizes.interval)
        if max(start, prompt.generation_start) < prompt.note_end <= self._max_cacheable:
            self._plan[prompt.note_end] = "reply"  # it serves a retry, and goes at the next turn as a reply's does

    def _save(self, kind: StateKind | None) -> Steps[None]:
        job = self._job
        saved = yield from self._store.save_in_steps(job.lease, job.tokens, self._cache, kind)
        if saved not in self._logged:
            self._logged.add(saved)
            log.info("a checkpoint was not saved", id=job.id, position=self._cache.position, why=saved.value)

    def _reply_round_trips(self) -> bool:
        """Whether the reply, sent back in the next request, will be rendered and tokenised as it was generated."""
        job = self._job
        prompt = job.prompt
        tokenizer = self._ctx.tokenizer
        text = (
            prompt.render_reply(job.reply.message())
            if prompt.render_reply
            else tokenizer.decode(job.tokens[prompt.generation_start :])
        )
        return begins_with(tokenizer.encode(text), job.tokens[prompt.generation_start : self._cache.position])

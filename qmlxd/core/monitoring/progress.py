"""How far a request has got, and what that has cost.

A job owns its `Progress`, and the scheduler alone writes it. Telemetry is handed it to show, and reads it
from other threads without a lock, so two of its figures may be a moment apart.
"""

import time
from dataclasses import dataclass, field
from typing import Literal, get_args

from msgspec import Struct

from qmlxd.core.events import Finish
from qmlxd.core.images import ImageChange
from qmlxd.core.monitoring.status import Phase
from qmlxd.core.tokens import TokenSpanRef

CacheSource = Literal["memory", "disk"]  # the resident cache, or a checkpoint
DraftSource = Literal["lookup", "mtp"]  # jump-forward tokens and predicted outputs count as lookup
Cause = Literal["new", "diverged", "evicted", "corrupt", "no state there", "other model"]
Changed = Literal["system text", "tools", "effort", "order", "reply"]
NotKept = Literal[
    "computing it again is cheap",
    "the change is large",
    "a note could not say which line has changed",
    "notes have piled up",
    "system text was only removed",
    "system text was rewritten",
    "system text was rearranged",
    "a tool was withdrawn",
    "a tool was changed",
    "the effort was changed",
    "more than the date has changed",
    "the client did not name the session",
    "its earlier prompt differs from what the client sent",
    "the reply would have too little room",
]


class Miss(Struct):
    """Why a prompt was computed instead of restored."""

    cause: Cause
    position: int  # the first token that could not be reused, or where the prompts differ
    restored: int
    tokens: int  # the cost: what had to be computed
    message: int | None = None  # its index in the request
    role: str | None = None
    sent_at: TokenSpanRef | None = None  # the prompt around `position`, once the request has ended
    cached_at: TokenSpanRef | None = None  # what the cache held in its place
    image: ImageChange | None = None  # how an image at `position` differs from the cached one


class Kept(Struct):
    """How a prompt differs from the one that was sent, so that it could continue its conversation's last."""

    changed: list[Changed]  # what the client changed at this turn; it may be nothing
    notes: int  # how many update messages stand in the prompt
    note: str  # this turn's update message; it may be empty
    otherwise_reused: int | None  # how far the cache would have got with this turn's changes as they were sent


@dataclass
class DraftCount:
    accepted: int = 0
    rejected: int = 0


def _no_drafts() -> dict[DraftSource, DraftCount]:
    return {source: DraftCount() for source in get_args(DraftSource)}


@dataclass(eq=False)
class Progress:
    """One request's position, token counts and timings."""

    id: str
    session: str
    prompt_tokens: int
    tail_tokens: int  # of the generation prompt
    max_tokens: int
    arrived: float = field(default_factory=time.monotonic)
    model: str = ""
    client: str = ""
    lineage: str = ""
    is_benchmark: bool = False  # the status shows such a request, but no total counts it
    is_ephemeral: bool = False  # such a request leaves no checkpoint, history or log line
    first_words_at: TokenSpanRef | None = None
    phase: Phase = "queued"
    position: int = 0  # prompt tokens that have been restored or computed
    cached_on_arrival: int = 0  # what a restore would have reached then
    reused: int = 0
    origin: CacheSource = "disk"  # of the reused tokens
    generated: int = 0
    passes: int = 0  # forward passes that sampled a token, the prefill's last among them
    drafts: dict[DraftSource, DraftCount] = field(default_factory=_no_drafts)
    images_encoded: int = 0  # runs of the vision encoder
    loads: int = 0  # checkpoints that were restored
    rejects: int = 0  # checkpoints that could not be used
    pauses: int = 0
    looped: bool = False
    queued_seconds: float = 0
    restore_seconds: float = 0
    prefill_seconds: float = 0
    decode_seconds: float = 0  # from token to token, as its client saw it, but for its pauses
    decode_device_seconds: float = 0  # its share of the passes, which is less when other jobs run beside it
    ttft: float | None = None
    miss: Miss | None = None
    kept: Kept | None = None
    not_kept: NotKept | None = None  # why a changed preamble was computed again
    finish: str | None = None
    _waiting_since: float = field(default_factory=time.monotonic)
    _decoding_since: float = field(default_factory=time.monotonic)  # its last step or restore

    @property
    def computed(self) -> int:
        return self.position - self.reused

    @property
    def saved_by_keeping(self) -> int:
        """The reused tokens that this turn's changes would have cost, had the prompt been rendered as sent."""
        if not self.kept or self.kept.otherwise_reused is None:
            return 0
        return max(self.reused - self.kept.otherwise_reused, 0)

    @property
    def device_seconds(self) -> float:
        return self.restore_seconds + self.prefill_seconds + self.decode_device_seconds

    @property
    def is_whole(self) -> bool:
        """Whether it has ended with its reply."""
        return self.finish in get_args(Finish)

    @property
    def is_waiting(self) -> bool:
        return self.phase in ("queued", "paused")

    def record_start(self) -> None:
        self._stop_waiting()
        self.phase = "restore"

    def record_preemption(self) -> None:
        self.phase = "paused"
        self.pauses += 1
        self._waiting_since = time.monotonic()

    def record_end(self, finish: str) -> None:
        self._stop_waiting()
        self.finish = finish
        self.phase = "done"

    def record_restore(self, position: int, origin: CacheSource) -> int:
        """Record a restore, and return the tokens gained. What the job computed before a preemption is not reused."""
        position = min(position, self.prompt_tokens)
        gained = max(position - self.position, 0)
        if gained:
            self.reused += gained
            self.position = position
            self.origin = origin
        self.reused = min(self.reused, position)
        self.phase = "decode" if self.generated else "prefill"
        self._decoding_since = time.monotonic()
        return gained

    def record_restart(self) -> None:
        self.reused = 0
        self.position = 0

    def record_prefill(self, start: int, end: int, seconds: float) -> int:
        """Record a prefill chunk, and return how many of its tokens were the prompt's."""
        end = min(end, self.prompt_tokens)
        self.position = max(self.position, end)
        if start >= self.prompt_tokens:
            self.decode_device_seconds += seconds
            return 0
        self.prefill_seconds += seconds
        return end - start

    def record_overhead(self, seconds: float) -> None:
        """Record time spent on saving a checkpoint or encoding an image."""
        self.prefill_seconds += seconds

    def record_step(self, tokens: int, seconds: float) -> None:
        """Record the tokens that one pass gave. `seconds` is this job's share of the pass."""
        now = time.monotonic()
        if self.generated:
            self.decode_seconds += now - self._decoding_since
            self.decode_device_seconds += seconds
        else:  # the first token waits for the last chunk of the prefill
            self.prefill_seconds += seconds
            self.ttft = now - self.arrived
            self.phase = "decode"
        self._decoding_since = now
        self.generated += tokens
        self.passes += 1

    def record_draft(self, source: DraftSource, num_drafted: int, num_accepted: int) -> None:
        self.drafts[source].accepted += num_accepted
        self.drafts[source].rejected += num_drafted - num_accepted

    def _stop_waiting(self) -> None:
        if self.is_waiting:
            self.queued_seconds += time.monotonic() - self._waiting_since

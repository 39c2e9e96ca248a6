"""The caches on the device: those of running jobs, and the resident ones that earlier jobs left.

A job takes a resident cache to continue from it, or else for its buffers. New memory would have to be zeroed, which
costs more than reading into it, and on Metal wired too. So a cache stays until the model is unloaded or its memory is
wanted: by a running job, by a task such as the self-test, by `qmlxctl cache clear`, or by a system that is short of it.

A resident cache never makes a running job's chunks or attention slices shorter. Those decide how its KV is rounded, and
a reply would depend on who ran before it.
"""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from qmlxd.core.tokens import NO_TOKENS, Tokens, begins_with, common_length
from qmlxd.engine.memory.plan import GROWTH_TOKENS
from qmlxd.engine.protocol import CacheId, Engine
from qmlxd.scheduler.cache.handle import CacheHandle
from qmlxd.scheduler.job import Job
from qmlxd.store.meta import ConversationKey

_LENGTH_STEP = 128  # tokens. Memory is divided anew when a reply has grown by so many
_MIN_COMMON_TOKENS = 16  # for which a keystroke takes a cache, though there is room for a new one


class ResidentEntry(NamedTuple):
    cache: CacheHandle
    tokens: Tokens  # all that it has seen, or none if only its buffers are of use

    def is_prefix_of(self, tokens: Tokens) -> bool:
        """Whether `tokens` begin with all that the cache has seen, and leave something to compute."""
        return 0 < len(self.tokens) < len(tokens) and begins_with(tokens, self.tokens)


@dataclass(eq=False)
class _PoolSlot:
    """A cache, and what is known of the job that has it or has left it."""

    entry: ResidentEntry
    conversation: ConversationKey
    history: Tokens  # its prompt up to the generation prompt, with which a retry or an altered reply's turn begins
    max_num_seqs: int  # the job's limit
    is_benchmark: bool
    job: Job | None  # while it runs
    num_left_tokens: int = 0  # that the buffers were sized for when it left

    @property
    def length(self) -> int:
        """How many tokens its memory is planned for."""
        return _rounded_up(len(self.job.tokens) if self.job else self.num_left_tokens)


class CachePool:
    """Keeps as many caches as the highest `max_num_seqs` of the jobs that have them, or have left them.

    Only the worker's thread may use it, but any thread may read `sessions`.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._plan = engine.describe().plan
        self._running: dict[CacheHandle, _PoolSlot] = {}
        self._resident: list[_PoolSlot] = []  # the least recently used first
        self._lent_bytes = 0
        self._shared: dict[CacheId, int] = {}  # what the engine was last told
        self.sessions = frozenset[str]()  # of all caches

    def __bool__(self) -> bool:
        """Whether any cache is resident."""
        return bool(self._resident)

    @property
    def position(self) -> int:
        """The position of the longest resident cache."""
        return max((slot.entry.cache.position for slot in self._resident), default=0)

    @property
    def held_segments(self) -> Mapping[str, int]:
        """The segments that some cache holds. Any thread may look the mapping up."""
        return ChainMap(*(slot.entry.cache.held_segments for slot in self._slots))  # type: ignore[arg-type]

    def take(self, job: Job) -> ResidentEntry:
        """Hand a job the cache that it continues, else a new one if there is room, else the least recently used."""
        self._end_raised_limits(job)
        conversation = ConversationKey(job.progress.session, job.prompt.lineage)
        slot = self._continued_by(job.cache_key) or self._to_rewind(job) or self._to_reuse(job, conversation)
        if slot:
            self._resident.remove(slot)
        entry = slot.entry if slot else ResidentEntry(CacheHandle(self._engine), NO_TOKENS)
        history = job.prompt.tokens[: job.prompt.generation_start]
        self._running[entry.cache] = _PoolSlot(
            entry, conversation, history, job.max_num_seqs, job.progress.is_benchmark, job
        )
        self.make_room()
        return entry

    def put(self, cache: CacheHandle, tokens: Tokens) -> None:
        """Take back a cache that has seen the start of `tokens`, or has run past their end."""
        slot = self._running.pop(cache)
        slot.entry = ResidentEntry(cache, tokens[: cache.position] if cache.position <= len(tokens) else NO_TOKENS)
        slot.job = None
        slot.num_left_tokens = max(min(len(tokens), cache.position + GROWTH_TOKENS), cache.position)
        self._resident.insert(len(self._resident) if cache.position else 0, slot)
        self.make_room()

    def free(self, cache: CacheHandle) -> None:
        """Take back a cache that may be unsound, and free it."""
        del self._running[cache]
        cache.free()
        self._announce()

    def drop(self) -> None:
        """Free every resident cache."""
        while self._resident:
            self._evict_oldest()
        self._announce()

    def make_room(self) -> None:
        """Free the resident caches that no longer fit beside the running ones. Call it before each step."""
        while self._resident and not self._fit(self._lengths, self._max_num_seqs):
            self._evict_oldest()
        self._announce()

    def lend(self, num_bytes: int) -> None:
        """Plan without the memory that the sidecar has, and free the resident caches that are in its way."""
        if num_bytes == self._lent_bytes:
            return
        self._lent_bytes = num_bytes
        self._plan = self._plan.beside_sidecar(num_bytes)
        self._engine.lend_memory(num_bytes)
        limit = self._plan.working_set - self._plan.queue_bytes - num_bytes
        while num_bytes and self._resident and self._engine.memory().active_bytes > limit:
            self._evict_oldest()
            self._engine.release()
        self._announce()

    def chunk_end(self, cache: CacheHandle, goal: int, max_chunk: int) -> int:
        """Choose where a running cache's next chunk ends, and free the resident caches whose memory that needs."""
        position = cache.position

        def cuts_beside(slots: list[_PoolSlot]) -> tuple[int, int]:
            plan = self._plan.beside([slot.length for slot in slots if slot.entry.cache is not cache])
            end = plan.chunk_end(position, goal, max_chunk)
            return end, plan.slice_bytes(position, end - position)

        wanted = cuts_beside(list(self._running.values()))
        while self._resident and cuts_beside(self._slots) != wanted:
            self._evict_oldest()
        self._announce()
        return wanted[0]

    @property
    def _slots(self) -> list[_PoolSlot]:
        return [*self._running.values(), *self._resident]

    @property
    def _lengths(self) -> list[int]:
        return [slot.length for slot in self._slots]

    @property
    def _max_num_seqs(self) -> int:
        return max((slot.max_num_seqs for slot in self._slots), default=1)

    def _fit(self, lengths: list[int], max_num_seqs: int) -> bool:
        return len(lengths) <= max_num_seqs and self._plan.fits_together(lengths)

    def _end_raised_limits(self, job: Job) -> None:
        """Hold the caches that a benchmark left to this job's limit: it raised the limit for its own requests alone."""
        for slot in self._resident:
            if slot.is_benchmark:
                slot.max_num_seqs = min(slot.max_num_seqs, job.max_num_seqs)

    def _continued_by(self, tokens: Tokens) -> _PoolSlot | None:
        """Find the longest cache that can go on live, or else the one whose last prompt these tokens go on from."""
        live = [slot for slot in self._resident if slot.entry.is_prefix_of(tokens)]
        if live:
            return max(live, key=lambda slot: len(slot.entry.tokens))
        earlier = [slot for slot in self._resident if len(slot.history) and begins_with(tokens, slot.history)]
        return max(earlier, key=lambda slot: len(slot.history), default=None)

    def _to_rewind(self, job: Job) -> _PoolSlot | None:
        """For a job that has no checkpoints, find the cache that shares the longest prefix with it."""
        if not job.progress.is_ephemeral:
            return None
        lengths = {slot: common_length(slot.entry.tokens, job.cache_key) for slot in self._resident}
        worthwhile = [slot for slot, length in lengths.items() if length >= _MIN_COMMON_TOKENS]
        return max(worthwhile, key=lengths.__getitem__, default=None)

    def _to_reuse(self, job: Job, conversation: ConversationKey) -> _PoolSlot | None:
        """Unless a further cache fits, choose this conversation's outdated one, or else the least recently used."""
        if self._fit([_rounded_up(len(job.tokens)), *self._lengths], max(job.max_num_seqs, self._max_num_seqs)):
            return None
        own = [slot for slot in self._resident if slot.conversation == conversation]
        return next(iter(own or self._resident), None)

    def _evict_oldest(self) -> None:
        self._resident.pop(0).entry.cache.free()

    def _announce(self) -> None:
        """Publish the sessions, and tell the engine of any change. At a limit of one, nothing is shared."""
        slots = self._slots
        self.sessions = frozenset(slot.conversation.session for slot in slots)
        lengths = {slot.entry.cache.id: slot.length for slot in slots} if self._max_num_seqs > 1 else {}
        if lengths != self._shared:
            self._shared = lengths
            self._engine.share_memory(lengths)


def _rounded_up(num_tokens: int) -> int:
    return -(-num_tokens // _LENGTH_STEP) * _LENGTH_STEP

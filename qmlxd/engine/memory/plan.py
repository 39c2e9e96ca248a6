"""Plans memory from sizes alone: the longest safe context, and each position's prefill chunk and pool. Pure.

The device's working set must hold the weights, the KV buffers, the state, the store's write queue, activations,
attention scores, and the pool, which is MLX's buffer cache. Scores here stand for all that attention allocates in a
pass: see `sizes.py`.

The context is sized with the least that a prefill needs. Memory that a conversation has not reached yet goes to longer
chunks, and to a pool that holds their attention scores between layers. The MTP module lives in that memory too, and so
do KV buffers that a longer conversation has left. Both are freed when the conversation needs it. The vision tower gets
only what all of these leave. The MTP module's KV beyond its first 4,096 tokens may shrink slices, but no chunk.

Qwen's attention takes a chunk's queries in slices, so its chunks stay whole and the slices shrink, down to 64 queries.
In other families, chunks shrink to 256 tokens, then the pool shrinks, and then chunks shrink further.

Latent and sparse attention can need more at a long context than is set aside for scores. The pool then goes altogether,
and as a last resort chunks shrink below 64 tokens, down to single ones, for which a latent cache is not expanded.

Other sequences take nothing from the context either. They run together only while each has the least that it would need
alone, and the MTP module stays: see `fits_together`. Each then plans with what the others leave: see `beside`.
The sidecar's small models are such a neighbour too, and the first to go: see `scheduler/spare_memory.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from qmlxd.core.tensors import SEGMENT_TOKENS
from qmlxd.core.units import GiB, MiB
from qmlxd.engine.memory.sizes import ModelDims

RESERVE_TOKENS = 1024  # room in the KV buffers beyond what a prompt needs
GROWTH_TOKENS = 4096  # how far the KV buffers run ahead of a prefill
MIN_MTP_TOKENS = 4096  # of its own KV, that the MTP module has wherever it fits
# Attention with wide heads may build the whole score matrix, and a long command buffer gets killed.
_MAX_SCORE_BYTES = 4 * GiB
_MAX_SLICE_BYTES = 2 * GiB  # of a slice's scores: 0.5 TFLOP for each of its two products, with 256-wide heads
_MIN_CHUNK = 64
_EFFICIENT_CHUNK = 256  # a chunk reads all of the weights, so below this the pool shrinks first
_MIN_ACTIVATION_BYTES = 128 * MiB
_MIN_POOL_BYTES = 64 * MiB
_MIN_CONTEXT = 4096
_HEADROOM = 1 / 32  # of a prompt, so that its next few turns fit the same buffers
_SHARED_HEADROOM = 1 / 16  # the most by which KV buffers exceed their sequence, where several may share the memory
_MAX_PASS_ROWS = 32  # of a packed pass, unless it has more sequences
_SAMPLING_BYTES = 32  # for each logit. Sampling 32 rows of 248,320 was measured at 150 to 230 MiB


def max_shared_capacity(length: int) -> int:
    """The most tokens that a sequence's KV buffers have room for, where several sequences may share the memory."""
    return length + max(RESERVE_TOKENS, int(length * _SHARED_HEADROOM))


class StepBudget(NamedTuple):
    """How the memory is divided for a prefill chunk at one position."""

    chunk: int  # tokens
    score_bytes: int
    pool_bytes: int
    peak_bytes: int


@dataclass(frozen=True)
class MemoryPlan:
    """Says what fits in memory at each position of a conversation."""

    dims: ModelDims
    working_set: int
    context: int  # tokens
    max_chunk: int
    queue_bytes: int  # of the store's write queue
    activation_bytes: int  # of the largest chunk
    score_bytes: int  # set aside at every position
    pool_bytes: int  # set aside for MLX's buffer cache at every position
    mtp_bytes: int = 0  # the MTP module with MIN_MTP_TOKENS of its KV
    mtp_token_bytes: int = 0
    tower_bytes: int = 0  # the vision tower with its encoder cache
    neighbour_bytes: int = 0  # what other sequences and the sidecar take

    @property
    def peak_bytes(self) -> int:
        """The most memory in use: at the full context, or at the longest that leaves room for MTP and vision."""
        needed = self._needed_bytes(self.context)
        mtp = self.mtp_bytes + self._wanted_mtp_kv_bytes(self.context) if self.fits_mtp(0) else 0
        tower = self.tower_bytes if self.fits_vision(capacity=0, position=0) else 0
        return max(needed, min(needed + mtp + tower, self.working_set))

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.working_set

    @property
    def model_bytes(self) -> int:
        """The weights of the whole model, which in a cluster are those of all ranks."""
        return self.dims.weight_bytes

    @property
    def scratch_bytes(self) -> int:
        """The memory that the full context leaves to compute in."""
        return self.working_set - self._held_bytes(self.context)

    @property
    def wired_bytes(self) -> int:
        """The memory to wire: the weights, and a little for their rounding up to pages."""
        weights = self.dims.weight_bytes
        return min(weights + weights // 1024, self.working_set)

    def peak_array_bytes(self, num_tokens: int) -> int:
        """The most that MLX's arrays take in a text conversation of `num_tokens`: all but the pool and write queue."""

        def array_bytes(position: int) -> int:
            budget = self.budget(position)
            mtp_kv = self._mtp_kv_bytes(position)
            return min(budget.peak_bytes + mtp_kv, max(budget.peak_bytes, self.working_set)) - budget.pool_bytes

        return max(map(array_bytes, [*range(0, num_tokens, self.max_chunk), num_tokens])) - self.queue_bytes

    def fits_together(self, lengths: Sequence[int]) -> bool:
        """Whether sequences of these lengths can be on the device at once. One always can."""
        return len(lengths) < 2 or self.least_bytes(lengths) + self.neighbour_bytes <= self.working_set

    def least_bytes(self, lengths: Sequence[int]) -> int:
        """The least memory in which the model runs sequences of these lengths at once."""
        dims = self.dims
        longest = max(lengths, default=0)
        sequences = sum(map(self._sequence_bytes, lengths))
        growth = int((self.max_chunk + GROWTH_TOKENS) * dims.growing_token_bytes)  # of the one that prefills
        scores = max(self.score_bytes, self._chunk_score_bytes(longest, _MIN_CHUNK))
        scratch = self.activation_bytes + scores + self.pool_bytes + self._packed_pass_bytes(len(lengths), longest)
        # Drafts gain about as much as neighbours do, so a neighbour never displaces the MTP module. A conversation
        # that displaces it runs alone, or a shorter one would load it again for its next draft.
        mtp = self.mtp_bytes if self.fits_mtp(0) else 0
        return dims.weight_bytes + self.queue_bytes + mtp + sequences + growth + scratch

    def beside_sidecar(self, num_bytes: int) -> "MemoryPlan":
        return replace(self, neighbour_bytes=num_bytes)

    def beside(self, lengths: Sequence[int]) -> "MemoryPlan":
        """Plan one more sequence, in the memory that sequences of these lengths leave."""
        if not lengths:
            return self
        packed_pass = self._packed_pass_bytes(len(lengths) + 1, max(lengths))
        sequences = sum(map(self._sequence_bytes, lengths))
        return replace(self, neighbour_bytes=self.neighbour_bytes + sequences + packed_pass)

    def fits_mtp(self, position: int) -> bool:
        """Whether there is an MTP module, and it fits beside a conversation at `position`."""
        tokens = self._kv_tokens_after(position, self.max_chunk)
        return 0 < self.mtp_bytes <= self.working_set - self._needed_bytes(tokens)

    def fits_vision(self, capacity: int, position: int) -> bool:
        """Whether there is a vision tower, and it fits at `position` beside KV buffers of `capacity` tokens."""
        mtp_kv = self._mtp_kv_bytes(position)
        return 0 < self.tower_bytes <= self._unused_bytes(capacity, position) - mtp_kv

    def max_mtp_tokens(self, capacity: int, position: int) -> int:
        """How many tokens the MTP module's KV may hold at `position`, beside KV buffers of `capacity` tokens."""
        if not self.fits_mtp(position):
            return 0
        further_bytes = min(max(self._unused_bytes(capacity, position), 0), self._wanted_mtp_kv_bytes(position))
        return MIN_MTP_TOKENS + further_bytes // self._mtp_step_bytes * GROWTH_TOKENS

    def chunk_end(self, position: int, goal: int, max_chunk: int | None = None) -> int:
        """Return where the chunk that starts at `position` ends, on the way to `goal`.

        It ends at a multiple of its size, so a prefill that starts anywhere falls in with the checkpoints' positions.
        """
        size = min(self.budget(position).chunk, max_chunk or self.max_chunk)
        if goal - position <= size:
            return goal
        return (position // size + 1) * size

    def budget(self, position: int) -> StepBudget:
        """Choose the largest chunk that fits at `position`, and the pool that goes with it."""
        chunk = self.max_chunk
        while chunk > _MIN_CHUNK and not self._chunk_fits(position, chunk):
            chunk //= 2
        needed_alone = self._needed_bytes(self.context) - self.neighbour_bytes
        can_fit = needed_alone <= self.working_set  # or tiny chunks would not help
        while can_fit and chunk > 1 and not self._chunk_is_possible(position, chunk):
            chunk //= 2
        scores = self._chunk_score_bytes(position, chunk)
        room = self._spare_bytes(position, chunk)
        wanted_pool = self.pool_bytes + scores
        pool = max(min(wanted_pool, room - scores), 0 if can_fit else self.pool_bytes)
        return StepBudget(chunk, scores, pool, self.working_set - room + scores + pool)

    def max_score_bytes(self, position: int, num_tokens: int) -> int:
        """How much memory sliced attention may take at a time, in a chunk of `num_tokens`.

        A short chunk may use what it saves in activations. Where long ones are fused, it has little else.
        """
        budget = self.budget(position)
        saved = self._activation_bytes(budget.chunk) - self._activation_bytes(num_tokens)
        return max(budget.score_bytes, min(saved, budget.pool_bytes))

    def slice_bytes(self, position: int, num_tokens: int) -> int:
        """The scores of one slice of this chunk's attention, or 0 if the model's is not sliced."""
        if not self.dims.attention.is_sliced:
            return 0
        unsliced = num_tokens * (position + num_tokens) * self.dims.token_pair_bytes
        return min(self.max_score_bytes(position, num_tokens), unsliced)

    def kv_capacity(self, position: int, prompt_length: int) -> int:
        """Choose the KV buffers' size in tokens, for a prefill at `position`.

        They run only a little ahead: room for all of a long prompt would take the memory that its early chunks use.
        """
        next_turns = min(int(prompt_length * (1 + _HEADROOM)), self.context)
        return min(position + GROWTH_TOKENS, max(prompt_length, next_turns)) + RESERVE_TOKENS

    def pool_bytes_beside(self, capacity: int, position: int, chunk: int) -> int | None:
        """Size the pool for `chunk` tokens in KV buffers of `capacity`. Returns None if those must shrink.

        A warm turn computes few tokens, so it leaves room for buffers that a full chunk would not.
        """
        budget = self.budget(position)
        surplus = self._surplus_bytes(capacity, position, budget.chunk)
        if surplus <= 0:
            return budget.pool_bytes
        scores = self._chunk_score_bytes(position, max(chunk, min(_MIN_CHUNK, budget.chunk)))
        left = self._spare_bytes(position, budget.chunk) - scores - surplus
        needed = min(self.pool_bytes + scores, budget.pool_bytes)
        return min(left, budget.pool_bytes) if left >= needed else None

    def _sequence_bytes(self, length: int) -> int:
        """The most that one of several sequences holds: its KV buffers, its states and its KV in the MTP module."""
        kv = int(max_shared_capacity(length) * self.dims.growing_token_bytes)
        mtp_kv = MIN_MTP_TOKENS * self.mtp_token_bytes + self._wanted_mtp_kv_bytes(length)
        last_chunk = min(length, self.max_chunk) * self.dims.window_token_bytes
        return kv + self.dims.held_state_bytes + last_chunk + mtp_kv

    def _packed_pass_bytes(self, num_sequences: int, context: int) -> int:
        """What a decoding pass allocates to attend and to sample. It may be under way when a chunk begins."""
        row_bytes = context * self.dims.token_pair_bytes + self.dims.vocab_size * _SAMPLING_BYTES
        return max(num_sequences, _MAX_PASS_ROWS) * row_bytes

    @property
    def _mtp_step_bytes(self) -> int:
        """What one step of growth adds to the MTP module's KV, whose buffers exist twice meanwhile."""
        return 2 * GROWTH_TOKENS * self.mtp_token_bytes

    def _wanted_mtp_kv_bytes(self, position: int) -> int:
        """What the MTP module's KV needs beyond its minimum, to cover a conversation and its next chunk."""
        return (position // GROWTH_TOKENS + 1) * self._mtp_step_bytes

    def _mtp_kv_bytes(self, position: int) -> int:
        """What the MTP module's KV takes beyond its minimum at `position`: nothing where the module does not fit."""
        return self._wanted_mtp_kv_bytes(position) if self.fits_mtp(position) else 0

    def _unused_bytes(self, capacity: int, position: int) -> int:
        """What the chunk at `position` leaves, with its pool and KV buffers of `capacity`."""
        budget = self.budget(position)
        surplus = max(self._surplus_bytes(capacity, position, budget.chunk), 0)
        return self.working_set - budget.peak_bytes - surplus

    def _surplus_bytes(self, capacity: int, position: int, chunk: int) -> int:
        """How much larger KV buffers of `capacity` are than planned."""
        tokens = capacity - self._kv_tokens_after(position, chunk) - RESERVE_TOKENS
        return int(tokens * self.dims.growing_token_bytes)

    def _kv_tokens_after(self, position: int, chunk: int) -> int:
        """How far the KV buffers may have grown by the end of a chunk."""
        return min(position + chunk + GROWTH_TOKENS, self.context)

    def _chunk_is_possible(self, position: int, chunk: int) -> bool:
        """Whether the chunk fits with no pool at all."""
        scores = self._chunk_score_bytes(position, chunk)
        return self._commands_are_short(position, chunk) and scores <= self._spare_bytes(position, chunk)

    def _chunk_fits(self, position: int, chunk: int) -> bool:
        """Whether the chunk fits beside the pool that it should have."""
        if not self._commands_are_short(position, chunk):
            return False
        scores = self._chunk_score_bytes(position, chunk)
        if self.dims.attention.is_sliced:
            saves_nothing = self._activation_bytes(chunk // 2) == self._activation_bytes(chunk)
            return saves_nothing or scores <= self._spare_bytes(position, chunk)  # the pool shrinks before the chunk
        if scores <= self.score_bytes:
            return True
        # Each chunk's scores are larger than the last one's, which wait in the pool meanwhile.
        pool = self.pool_bytes if chunk <= _EFFICIENT_CHUNK else max(scores, self.pool_bytes)
        return scores + pool <= self._spare_bytes(position, chunk)

    def _commands_are_short(self, position: int, chunk: int) -> bool:
        num_queries = min(chunk, self._slice_size(position))
        return self.dims.largest_matrix_bytes(num_queries, min(position + chunk, self.context)) <= _MAX_SCORE_BYTES

    def _chunk_score_bytes(self, position: int, chunk: int) -> int:
        num_queries = min(chunk, self._slice_size(position))
        return self.dims.attention_bytes(num_queries, min(position + chunk, self.context))

    def _slice_size(self, position: int) -> int:
        """Choose how many queries unfused attention takes at a time. Their scores should fit twice: see the pool."""
        size = self.max_chunk
        if not self.dims.attention.is_sliced:
            return size
        query_bytes = min(position + size, self.context) * self.dims.token_pair_bytes
        mtp_kv = self._mtp_kv_bytes(position)
        room = min((self._spare_bytes(position, size) - self.pool_bytes - mtp_kv) // 2, _MAX_SLICE_BYTES)
        while size > _MIN_CHUNK and size * query_bytes > room:
            size //= 2
        return size

    def _activation_bytes(self, chunk: int) -> int:
        whole = max(self.activation_bytes, self.max_chunk * self.dims.activation_token_bytes)
        fraction = max(chunk / self.max_chunk, 1 / 4)  # some activations do not shrink with the chunk
        return max(int(fraction * whole), _MIN_ACTIVATION_BYTES)

    def _spare_bytes(self, position: int, chunk: int) -> int:
        """What is left for the attention scores and the pool."""
        tokens = self._kv_tokens_after(position, chunk)
        mtp = self.mtp_bytes if self.fits_mtp(position) else 0
        return self.working_set - self._held_bytes(tokens) - self._activation_bytes(chunk) - mtp

    def _needed_bytes(self, tokens: int) -> int:
        return self._held_bytes(tokens) + self.activation_bytes + self.score_bytes + self.pool_bytes

    def _held_bytes(self, tokens: int) -> int:
        """The weights, the write queue, the states, the KV buffers and the other sequences."""
        dims = self.dims
        kv = int((tokens + RESERVE_TOKENS) * dims.growing_token_bytes)
        return dims.weight_bytes + self.queue_bytes + dims.held_state_bytes + kv + self.neighbour_bytes


def cpu_working_set(memory_bytes: int) -> int:
    """Return the bytes that a plan may use where there is no Metal to ask: 75% of the RAM."""
    return memory_bytes * 3 // 4


def make_plan(
    dims: ModelDims, working_set: int, max_chunk: int, max_context: int | None = None, num_slices: int = 1
) -> MemoryPlan:
    """Plan the longest context that is safe in `working_set`, unless `max_context` sets it.

    The write queue holds `num_slices` parts of each checkpoint, one for each rank of a cluster.
    """
    free = working_set - dims.weight_bytes
    scores = min(max(free // 6, 128 * MiB), _MAX_SCORE_BYTES)
    activations = min(max(free // 12, _MIN_ACTIVATION_BYTES), 2 * GiB)
    if not dims.attention.num_score_matrices:
        longest = min(dims.trained_context, max(free // max(dims.token_bytes, 1), _MIN_CONTEXT))
        freed = max(scores - dims.attention_bytes(_EFFICIENT_CHUNK, max_context or longest), 0)
        scores -= freed
        # What the scores leave goes to a whole chunk's activations first, and then to the context.
        activations = min(max(activations, max_chunk * dims.activation_token_bytes), activations + freed)
    pool = min(max(free // 16, _MIN_POOL_BYTES), GiB)
    wanted_queue = num_slices * (8 * dims.state_bytes + 4 * SEGMENT_TOKENS * dims.token_bytes)
    min_queue = num_slices * (2 * dims.state_bytes - dims.window_bytes)
    queue = max(min(wanted_queue, free // 6), min_queue, 64 * MiB)

    for_kv = free - scores - activations - pool - queue - dims.held_state_bytes
    context = max_context or _safe_context(dims, for_kv, scores)
    plan = MemoryPlan(dims, working_set, context, max_chunk, queue, activations, scores, pool)
    unused = working_set - plan.peak_bytes
    shortfall = dims.attention_bytes(_MIN_CHUNK, context) - scores
    return replace(plan, score_bytes=scores + max(min(shortfall, unused), 0))


def make_resident_plan(dims: ModelDims, max_chunk: int, context: int) -> MemoryPlan:
    """Plan a model of the sidecar. Its working set is the least that holds a whole context, and half of another."""
    activations = max(max_chunk * dims.activation_token_bytes, _MIN_ACTIVATION_BYTES)
    scores = dims.attention_bytes(_EFFICIENT_CHUNK, context)
    plan = MemoryPlan(dims, 0, context, max_chunk, 0, activations, scores, _MIN_POOL_BYTES)
    return replace(plan, working_set=plan.least_bytes([context, context // 2]))


def _safe_context(dims: ModelDims, for_kv: int, scores: int) -> int:
    """Choose the longest context whose KV fits in `for_kv` bytes, and whose shortest chunk's scores in `scores`."""
    if not dims.token_bytes:
        return dims.trained_context
    limits = [int(for_kv / dims.growing_token_bytes) - RESERVE_TOKENS]
    if dims.attention.num_score_matrices:
        limits.append(scores // dims.token_pair_bytes // _MIN_CHUNK)
    if dims.always_chunks:
        fixed = dims.attention_bytes(_MIN_CHUNK, 0)
        token_bytes = dims.growing_token_bytes + dims.attention_bytes(_MIN_CHUNK, 1) - fixed
        limits.append(int((for_kv + scores - fixed) / token_bytes) - RESERVE_TOKENS)
    return min(max(min(limits) // 1024 * 1024, _MIN_CONTEXT), dims.trained_context)


def checkpoint_interval(dims: ModelDims) -> int:
    """Choose the tokens between optional state snapshots, so that they weigh less than the KV between them."""
    ratio = dims.state_bytes / max(dims.token_bytes, 1)
    return next((tokens for tokens in (256, 512, 1024, 2048, 4096) if tokens >= 1.25 * ratio), 8192)

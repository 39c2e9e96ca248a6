"""The largest safe context and the prefill chunk, from sizes alone. Pure."""

from dataclasses import dataclass

from qmlxd.store.tree import SEGMENT_TOKENS
from qmlxd.units import GiB, MiB

RESERVE_TOKENS = 1024  # room in the KV buffers beyond what a prompt needs
_SMALLEST_CHUNK = 64
_SMALLEST_CONTEXT = 4096


@dataclass(frozen=True)
class Geometry:
    weight_bytes: int
    token_bytes: int  # KV of one token, in memory
    state_bytes: int
    kv_layers: int
    query_heads: int
    score_bytes: int  # of one attention score
    trained_context: int


@dataclass(frozen=True)
class Plan:
    context: int
    fits: bool  # False: `context` is more than the working set can hold
    largest_chunk: int
    score_cells: int  # the bound on chunk length x context length
    queue_bytes: int
    pool_bytes: int
    peak_bytes: int  # at the full context

    def chunk_end(self, position: int, goal: int) -> int:
        """Cuts depend on positions alone, so a prefill that is paused makes the same ones."""
        size = self.largest_chunk
        while size > _SMALLEST_CHUNK and size * (position + size) > self.score_cells:
            size //= 2
        return goal if goal - position <= size else (position // size + 1) * size


def make_plan(geometry: Geometry, working_set: int, largest_chunk: int, max_context: int | None = None) -> Plan:
    free = working_set - geometry.weight_bytes
    # Attention with wide heads may build the whole score matrix, and a long command buffer gets killed.
    scores = min(max(free // 6, 128 * MiB), 4 * GiB)
    activations = min(max(free // 12, 128 * MiB), 2 * GiB)
    pool = min(max(free // 16, 64 * MiB), GiB)
    wanted_queue = 8 * geometry.state_bytes + 4 * SEGMENT_TOKENS * geometry.token_bytes
    queue = max(min(wanted_queue, free // 6), 2 * geometry.state_bytes, 64 * MiB)
    fixed = geometry.weight_bytes + scores + activations + pool + queue + 3 * geometry.state_bytes

    # While the buffers grow, one layer exists twice.
    per_token = geometry.token_bytes * (1 + 1 / max(geometry.kv_layers, 1))
    cells = scores // (geometry.query_heads * geometry.score_bytes)
    safe = geometry.trained_context
    if per_token:
        room = int((working_set - fixed) / per_token) - RESERVE_TOKENS
        safe = min(safe, min(room, cells // _SMALLEST_CHUNK) // 1024 * 1024)
    context = max_context or max(safe, min(_SMALLEST_CONTEXT, geometry.trained_context))
    peak = fixed + int((context + RESERVE_TOKENS) * per_token)
    return Plan(context, peak <= working_set, largest_chunk, cells, queue, pool, peak)


def state_spacing(geometry: Geometry) -> int:
    """Tokens between optional states, so that they weigh less than the KV between them."""
    ratio = geometry.state_bytes / max(geometry.token_bytes, 1)
    return next((tokens for tokens in (256, 512, 1024, 2048, 4096) if tokens >= 1.25 * ratio), 8192)

"""Sizes KV buffers, and takes memory from the MTP module, the vision encoder and MLX's buffer cache as they grow.

`plan.py` decides what fits; this applies it. Runs on the engine's thread.
"""

from collections.abc import Iterator

import structlog

from qmlxd.core.units import format_bytes
from qmlxd.engine import device
from qmlxd.engine.architecture import VisionEncoder
from qmlxd.engine.kv.cache import MemoryShare, SequenceCache
from qmlxd.engine.memory.plan import GROWTH_TOKENS, MemoryPlan, max_shared_capacity
from qmlxd.engine.mtp.loader import MTPLoader

log = structlog.get_logger()
_REBALANCE_EVERY = 128  # tokens of a reply


class MemoryArbiter:
    """Gives the optional users of memory whatever the sequences leave.

    Each method takes the plan for a sequence that is alone, and allows for the cache's neighbours.
    """

    def __init__(self, mtp: MTPLoader | None, vision_encoder: VisionEncoder | None) -> None:
        self._mtp = mtp
        self._vision_encoder = vision_encoder
        self._has_logged_small_pool = False

    def shrink_to_share(self, cache: SequenceCache) -> None:
        """Shrink KV buffers that exceed the cache's share, unless it still holds a longer sequence than that."""
        if cache.share and cache.position <= cache.share.length and _exceeds(cache.capacity, cache.share):
            cache.resize(max_shared_capacity(cache.share.length), num_kept=cache.position)

    def make_room_to_prefill(self, plan: MemoryPlan, cache: SequenceCache, num_tokens: int, prompt_length: int) -> int:
        """Make room for a chunk, and in the KV buffers. Returns how much memory its attention may take at a time."""
        plan = _beside_neighbours(plan, cache)
        end = cache.position + num_tokens
        capacity = _kv_capacity(plan, cache, end, max(end, prompt_length))
        self._make_room(plan, cache, num_tokens, capacity)
        if cache.mtp and plan.max_mtp_tokens(capacity, prompt_length) <= max(prompt_length - end, 0):
            cache.mtp.limit(0)  # this chunk's entries would be dropped before the reply
        cache.reserve(end, capacity)
        return plan.max_score_bytes(cache.position, num_tokens)

    def make_room_to_decode(self, plan: MemoryPlan, cache: SequenceCache) -> None:
        """Make room for a reply's next tokens, if it has come far enough since the last time."""
        position = cache.position
        if abs(position - cache.rebalanced_at) >= _REBALANCE_EVERY:
            plan = _beside_neighbours(plan, cache)
            self._make_room(plan, cache, 1, _kv_capacity(plan, cache, position, position))

    def make_room_to_encode(self, plan: MemoryPlan, cache: SequenceCache, num_image_tokens: int) -> None:
        """Make room for the vision encoder, which works in the memory that is set aside for a chunk."""
        plan = _beside_neighbours(plan, cache)
        position = cache.position
        capacity = _kv_capacity(plan, cache, position, position + num_image_tokens)
        self._make_room(plan, cache, plan.budget(position).chunk, capacity)

    def make_room_to_restore(
        self, plan: MemoryPlan, cache: SequenceCache, position: int, prompt_length: int, num_kept: int
    ) -> Iterator[None]:
        """Size an emptied cache's KV buffers for a restore that keeps `num_kept` tokens. Yields as it allocates."""
        plan = _beside_neighbours(plan, cache)
        first_chunk = plan.chunk_end(position, prompt_length) - position
        buffers_fit = self._rebalance(plan, cache, position, first_chunk) and not _exceeds(cache.capacity, cache.share)
        # Buffers that would soon have to be resized are resized now, while there is least to copy.
        if buffers_fit and cache.capacity > min(position + GROWTH_TOKENS, prompt_length):
            return
        device.limit_buffer_cache(0)  # the old buffers would only lie in it
        for _ in cache.resize_in_steps(_kv_capacity(plan, cache, position, prompt_length), num_kept):
            yield
            device.limit_buffer_cache(0)  # a neighbour may have raised it
        self._rebalance(plan, cache, position, first_chunk)

    def _make_room(self, plan: MemoryPlan, cache: SequenceCache, num_tokens: int, capacity: int) -> None:
        """Make room to compute `num_tokens` tokens. KV buffers that leave too little shrink to `capacity`."""
        if not self._rebalance(plan, cache, cache.position, num_tokens):
            cache.resize(capacity, num_kept=cache.position)

    def _rebalance(self, plan: MemoryPlan, cache: SequenceCache, position: int, num_tokens: int) -> bool:
        """Offload what does not fit at `position`, and size the buffer cache. Returns whether the KV buffers fit."""
        cache.rebalanced_at = position
        capacity = cache.capacity
        pool_bytes = plan.pool_bytes_beside(capacity, position, num_tokens)
        if cache.mtp:
            capacity_to_stay = 0 if pool_bytes is None else capacity
            cache.mtp.limit(plan.max_mtp_tokens(capacity_to_stay, position))
        if self._mtp and not plan.fits_mtp(position):
            self._mtp.offload(position)
        if self._vision_encoder and not plan.fits_vision(capacity, position):
            self._vision_encoder.offload(position)
        budget = plan.budget(position)
        device.limit_buffer_cache(budget.pool_bytes if pool_bytes is None else pool_bytes)
        if budget.pool_bytes < budget.score_bytes and not self._has_logged_small_pool:
            self._has_logged_small_pool = True
            log.info(
                "a long conversation needs the buffer pool's memory; prefill may be slower from here on",
                tokens=position,
                pool=format_bytes(budget.pool_bytes),
            )
        return pool_bytes is not None


def _beside_neighbours(plan: MemoryPlan, cache: SequenceCache) -> MemoryPlan:
    return plan.beside(cache.share.neighbours) if cache.share else plan


def _kv_capacity(plan: MemoryPlan, cache: SequenceCache, position: int, prompt_length: int) -> int:
    capacity = plan.kv_capacity(position, prompt_length)
    return min(capacity, max_shared_capacity(max(cache.share.length, prompt_length))) if cache.share else capacity


def _exceeds(capacity: int, share: MemoryShare | None) -> bool:
    return share is not None and capacity > max_shared_capacity(share.length)

"""What DeepSeek V4 needs beyond mlx-vlm's own code, so that its result does not depend on where a prompt is cut."""

from typing import Any

import mlx.core as mx
from mlx_vlm.models.cache import CacheList, PoolingCache
from mlx_vlm.models.deepseek_v4.language import Indexer

from qmlxd.core.request import Json
from qmlxd.engine.families.vlm import VlmArchitecture
from qmlxd.engine.kv.adapters.base import Arrays, present
from qmlxd.engine.kv.adapters.sparse import PoolingCacheAdapter

_OVERLAPPING_RATIO = 4


class DeepseekV4Architecture(VlmArchitecture):
    """Sliding windows beside KV that is pooled by 4 or by 128 tokens."""

    def __init__(self, model: Any, config: Json) -> None:
        super().__init__(model, config)
        # Past 4,096 tokens mlx-vlm would only approximate the vendor's top k, from blocks that end where a chunk does.
        for module in model.modules():
            if isinstance(module, Indexer):
                module.index_block = 0

    def make_cache(self) -> Any:
        return [
            CacheList(*map(_with_overlap, layer.caches)) if isinstance(layer, CacheList) else layer
            for layer in super().make_cache()
        ]


def _with_overlap(cache: Any) -> Any:
    overlaps = isinstance(cache, PoolingCache) and cache.ratio == _OVERLAPPING_RATIO
    return OverlappingPoolingCache(cache.ratio) if overlaps else cache


class OverlappingPoolingCache(PoolingCache):  # type: ignore[misc]
    """Also keeps the inputs of the last pooled window, since each row pools its own window and the one before.

    mlx-vlm's compressor sees only the windows of one forward pass, so the first row of each chunk, and every row of a
    reply, would lack that half (as oMLX found, in its pull request 2271). This hands it the last window again.
    """

    def __init__(self, ratio: int) -> None:
        super().__init__(ratio)
        self.last_kv: mx.array | None = None
        self.last_gate: mx.array | None = None

    @property
    def state(self) -> tuple[mx.array | None, ...]:
        """All of its arrays. Until the last window is evaluated, it keeps a whole chunk's inputs alive."""
        return *super().state, self.last_kv, self.last_gate

    @state.setter
    def state(self, arrays: tuple[mx.array | None, ...]) -> None:
        PoolingCache.state.fset(self, arrays[:3])
        self.last_kv, self.last_gate = arrays[3:]

    def accumulate_windows(self, kv: mx.array, gate: mx.array, offset: int) -> tuple[mx.array, mx.array, int]:
        """Return the windows to pool, and the position of their first token."""
        kv, gate, start = super().accumulate_windows(kv, gate, offset)
        if not kv.shape[1]:
            return kv, gate, start
        if self.last_kv is not None and self.last_gate is not None:
            kv = mx.concatenate([self.last_kv, kv], axis=1)
            gate = mx.concatenate([self.last_gate, gate], axis=1)
            start -= self.ratio
        self.last_kv = mx.contiguous(kv[:, -self.ratio :])
        self.last_gate = mx.contiguous(gate[:, -self.ratio :])
        return kv, gate, start

    def update_and_fetch(self, rows: mx.array) -> Any:
        """Append the new rows, less the one that was pooled a second time."""
        return super().update_and_fetch(rows if self.pooled is None else rows[:, 1:])


class OverlappingPoolingAdapter(PoolingCacheAdapter, adapts=[f"{__name__}.OverlappingPoolingCache"]):
    """Saves the last window with the state."""

    def state(self) -> Arrays:
        kv, gate, _, last_kv, last_gate = self.cache.state
        return present(kv=kv, gate=gate, last_kv=last_kv, last_gate=last_gate)

    def max_state_bytes(self) -> int:
        return 2 * super().max_state_bytes()

    def restore(self, position: int, arrays: Arrays, cursor: int | None) -> None:
        self.cache.state = tuple(arrays.get(name) for name in ("kv", "gate", "pooled", "last_kv", "last_gate"))

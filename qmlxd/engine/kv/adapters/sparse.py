"""Adapts the caches of sparse and compressed attention, which single families define."""

import mlx.core as mx

from qmlxd.engine.kv.adapters.base import Arrays, CacheAdapter, present
from qmlxd.engine.kv.adapters.common import KVAdapter

_LARGEST_POOL = 256  # tokens; DeepSeek V4 pools 128 into a row
_NUM_ROPE_AXES = 3


class DeepseekV41Adapter(CacheAdapter, adapts=["mlx_lm.models.deepseek_v41.LayerCache"]):
    """A sliding window, pooled KV with its index keys, and the tokens of the pool that is still open."""

    can_trim = False
    tokens_to_describe = _LARGEST_POOL

    def can_save(self) -> bool:
        """Refuse pools of two sizes, which a pipeline stage's first layer can get from the stage before."""
        has_one_pool_size = len({array.shape[1] for array in self.appended().values()}) <= 1
        return has_one_pool_size and (self.cache.compress_kv is not None or self.cache.pending_kv is None)

    def num_tokens(self) -> int | None:
        return int(self.cache.offset)

    def appended(self) -> Arrays:
        return present(compress_kv=self.cache.compress_kv, index_k=self.cache.index_k)

    def tokens_per_row(self) -> int:
        cache = self.cache
        num_pending = 0 if cache.pending_kv is None else cache.pending_kv.shape[1]
        num_rows = max(array.shape[1] for array in self.appended().values())
        return int((cache.offset - num_pending) // num_rows)

    def state(self) -> Arrays:
        cache = self.cache
        return present(window=cache.window, pending_kv=cache.pending_kv, pending_gate=cache.pending_gate)

    def max_state_bytes(self) -> int:
        cache = self.cache
        pending = 0 if cache.pending_kv is None else 2 * self.tokens_per_row() * _row_bytes(cache.pending_kv)
        return int(cache.window_size) * self.window_token_bytes() + pending

    def window_token_bytes(self) -> int:
        return _row_bytes(self.cache.window)  # the window is a slice, which keeps the whole chunk alive

    def restore(self, position: int, arrays: Arrays, cursor: int | None) -> None:
        for name, array in arrays.items():
            setattr(self.cache, name, array)
        self.cache.offset = position


class PoolingCacheAdapter(CacheAdapter, adapts=["mlx_vlm.models.cache.PoolingCache"]):
    """Pooled KV or index keys, and the tokens of the pool that is still open: DeepSeek V4 and GLM-5.3-Flash."""

    can_trim = False
    tokens_to_describe = _LARGEST_POOL

    def can_save(self) -> bool:
        return self.cache.pooled is not None

    def num_tokens(self) -> int | None:
        return int(self.cache.offset * self.cache.ratio + self.cache.remainder)

    def appended(self) -> Arrays:
        return present(pooled=self.cache.pooled)

    def tokens_per_row(self) -> int:
        return int(self.cache.ratio)

    def state(self) -> Arrays:
        open_kv, open_gate, _ = self.cache.state
        return present(kv=open_kv, gate=open_gate)

    def max_state_bytes(self) -> int:
        return int(self.cache.buf_kv.nbytes + self.cache.buf_gate.nbytes)

    def restore(self, position: int, arrays: Arrays, cursor: int | None) -> None:
        self.cache.state = arrays.get("kv"), arrays.get("gate"), arrays.get("pooled")


class QSAAdapter(KVAdapter, adapts=["mlx_vlm.models.qwen4_exp.language.QSAKVCache"]):
    """Qwen's sparse attention: KV, with each token's index key and M-RoPE position.

    The indexer also keeps a mean of each block of index keys, which it computes again when they are missing.
    """

    def appended(self) -> Arrays:
        cache = self.cache
        if cache.index_keys is None:
            return {}
        # Until the first image it may keep one axis for all three.
        positions = mx.broadcast_to(cache.index_position_ids, (_NUM_ROPE_AXES, 1, cache.index_keys.shape[1]))
        return {"index_keys": cache.index_keys, "index_positions": positions.astype(mx.int32).transpose(1, 2, 0)}

    def unsaved_token_bytes(self) -> int:
        return _row_bytes(self.cache.index_keys) // int(self.cache.index_block_ratio or 1)

    def restore(self, position: int, arrays: Arrays, cursor: int | None) -> None:
        super().restore(position, arrays, cursor)
        self.cache.index_keys = arrays["index_keys"]
        self.cache.index_position_ids = arrays["index_positions"].transpose(2, 0, 1)

    def trim(self, num_tokens: int) -> None:
        cache = self.cache
        block_keys, block_size = cache.index_block_keys, cache.index_block_ratio
        cache.trim(num_tokens)  # this forgets every block, and the next step would pool the whole context again
        if block_keys is not None:
            cache.index_block_keys = block_keys[:, :, : cache.offset // block_size]
            cache.index_block_ratio = block_size


def _row_bytes(array: mx.array) -> int:
    return array.shape[-1] * array.itemsize

"""Adapts the cache classes that many models share."""

import mlx.core as mx

from qmlxd.engine.kv.adapters.base import Arrays, CacheAdapter, in_both_libraries


class EmptyAdapter(CacheAdapter, adapts=["builtins.NoneType"]):
    """A place in the model's list that has no cache."""


class UnknownAdapter(CacheAdapter):
    """A class that has no adapter. Its model is served without checkpoints."""

    def can_save(self) -> bool:
        return False


class _AttentionAdapter(CacheAdapter):
    """A cache with `keys`, `values` and an `offset`. It stays empty in a layer that reads another layer's KV."""

    def num_tokens(self) -> int | None:
        return None if self.cache.keys is None else int(self.cache.offset)

    def trim(self, num_tokens: int) -> None:
        self.cache.trim(num_tokens)


class KVAdapter(_AttentionAdapter, adapts=in_both_libraries("KVCache")):
    """Full attention, and latent attention, whose keys and values are the latent and its rotary part."""

    def buffers(self) -> list[str]:
        return [] if self.cache.keys is None else ["keys", "values"]

    def restore(self, position: int, arrays: Arrays, cursor: int | None) -> None:
        self.cache.offset = position


class ConcatenateAdapter(_AttentionAdapter, adapts=in_both_libraries("ConcatenateKVCache")):
    """Full attention with no room to spare."""

    can_trim = False

    def appended(self) -> Arrays:
        return {} if self.cache.keys is None else {"keys": self.cache.keys[0], "values": self.cache.values[0]}

    def restore(self, position: int, arrays: Arrays, cursor: int | None) -> None:
        self.cache.state = arrays["keys"][None], arrays["values"][None]


class QuantizedAdapter(_AttentionAdapter, adapts=in_both_libraries("QuantizedKVCache")):
    """Full attention whose KV is quantised in memory. It is stored as it is."""

    _PARTS = ("q", "scales", "biases")

    def appended(self) -> Arrays:
        arrays = {}
        for name in ("keys", "values"):
            for part, array in zip(self._PARTS, getattr(self.cache, name) or (), strict=False):
                arrays[f"{name}.{part}"] = array[0, :, : self.cache.offset]
        return arrays

    def restore(self, position: int, arrays: Arrays, cursor: int | None) -> None:
        for name in ("keys", "values"):
            setattr(self.cache, name, tuple(arrays[f"{name}.{part}"][None] for part in self._PARTS))
        self.cache.offset = position


class _WindowAdapter(_AttentionAdapter):
    """Attention over a bounded number of tokens, whose KV is therefore state."""

    def window_token_bytes(self) -> int:
        return 0 if self.cache.keys is None else int(self.cache.nbytes // self.cache.keys.shape[2])

    def restore(self, position: int, arrays: Arrays, cursor: int | None) -> None:
        self.cache.keys = arrays["keys"]
        self.cache.values = arrays["values"]
        self.cache.offset = position


class RotatingAdapter(_WindowAdapter, adapts=in_both_libraries("RotatingKVCache")):
    """A sliding window. Its cursor is where the ring buffer is written next."""

    def state(self) -> Arrays:
        cache = self.cache
        if cache.keys is None:
            return {}
        extra = self._num_extra_tokens()
        return {"keys": cache._trim(extra, cache.keys), "values": cache._trim(extra, cache.values)}

    def cursor(self) -> int | None:
        if self.cache.keys is None:
            return None
        return int(self.cache.max_size if self._num_extra_tokens() > 0 else self.cache._idx)

    def max_state_bytes(self) -> int:
        return self.window_token_bytes() * int(self.cache.max_size)

    def restore(self, position: int, arrays: Arrays, cursor: int | None) -> None:
        super().restore(position, arrays, cursor)
        self.cache._idx = cursor

    def trim(self, num_tokens: int) -> None:
        cache = self.cache
        if cache.keys is not None:  # a pass of several tokens leaves it in order, and with no room to spare
            cache.keys = cache.keys[:, :, :-num_tokens]
            cache.values = cache.values[:, :, :-num_tokens]
            cache.trim(num_tokens)

    def _num_extra_tokens(self) -> int:
        """Count the tokens beyond the window, which a prefill chunk leaves and the next step would drop."""
        return int(self.cache.keys.shape[2] - self.cache.max_size)


class ChunkedAdapter(_WindowAdapter, adapts=in_both_libraries("ChunkedKVCache")):
    """Attention within fixed blocks of the context. The cache keeps the last `chunk_size` tokens, in order."""

    def state(self) -> Arrays:
        cache = self.cache
        if cache.keys is None:
            return {}
        end = cache.offset - cache.start_position
        start = max(end - cache.chunk_size, 0)
        return {"keys": cache.keys[:, :, start:end], "values": cache.values[:, :, start:end]}

    def max_state_bytes(self) -> int:
        return self.window_token_bytes() * int(self.cache.chunk_size)

    def restore(self, position: int, arrays: Arrays, cursor: int | None) -> None:
        super().restore(position, arrays, cursor)
        self.cache.start_position = position - arrays["keys"].shape[2]


class ArraysAdapter(CacheAdapter, adapts=in_both_libraries("ArraysCache")):
    """A recurrent layer's state, a convolution's last inputs, or the last tokens of an n-gram embedding."""

    is_recurrent = True

    def can_save(self) -> bool:
        return all(isinstance(each, mx.array | None) for each in self.cache.cache)

    def state(self) -> Arrays:
        return {str(index): array for index, array in enumerate(self.cache.cache) if array is not None}

    def restore(self, position: int, arrays: Arrays, cursor: int | None) -> None:
        for name, array in arrays.items():
            self.cache[int(name)] = array

"""The interface between a library's cache object and a checkpoint."""

from typing import Any, ClassVar

import mlx.core as mx

Arrays = dict[str, mx.array]
ADAPTERS: dict[str, type["CacheAdapter"]] = {}  # by a cache class's import path, so that no library is imported for it


def in_both_libraries(name: str) -> list[str]:
    """Give the import paths of a class that mlx-vlm has copied from mlx-lm."""
    return [f"{library}.models.cache.{name}" for library in ("mlx_lm", "mlx_vlm")]


def present(**arrays: mx.array | None) -> Arrays:
    """Name the arrays that are not None."""
    return {name: array for name, array in arrays.items() if array is not None}


class CacheAdapter:
    """Sorts what one cache object holds into three kinds, and puts it back. This base class holds nothing.

    - `buffers` are KV in [1, heads, capacity, width]. The engine sizes them, and restores them in place.
    - `appended` arrays also grow with the context, but the cache itself sizes them.
    - The `state` is all the rest. It is saved whole, and is valid at one position only.

    The first two are written once, in segments. Only `buffers` follow `kv_precision`. All names are stored.
    """

    can_trim: ClassVar[bool] = True  # `trim` undoes any part of the last forward pass
    is_recurrent: ClassVar[bool] = False  # only the layer that wrote it could roll it back
    tokens_to_describe: ClassVar[int] = 1  # after so many, it shows every array that it will hold

    def __init_subclass__(cls, adapts: list[str] | None = None) -> None:
        ADAPTERS.update(dict.fromkeys(adapts or [], cls))

    def __init__(self, cache: Any) -> None:
        self.cache = cache

    def can_save(self) -> bool:
        return True

    def num_tokens(self) -> int | None:
        """How many tokens the cache has seen, if it counts them."""
        return None

    def buffers(self) -> list[str]:
        """Name the attributes that are KV buffers."""
        return []

    def appended(self) -> Arrays:
        """Return the appended arrays that have rows, each as [heads, rows, width]."""
        return {}

    def tokens_per_row(self) -> int:
        """How many tokens are pooled into each row of the appended arrays."""
        return 1

    def state(self) -> Arrays:
        return {}

    def cursor(self) -> int | None:
        """Return a number that `restore` needs, and that does not follow from the position."""
        return None

    def max_state_bytes(self) -> int:
        """What the state weighs at most, at any position."""
        return sum(array.nbytes for array in self.state().values())

    def window_token_bytes(self) -> int:
        """What each token of a prefill chunk adds to the state in memory, until the next forward pass drops it."""
        return 0

    def unsaved_token_bytes(self) -> int:
        """What each token adds in memory to arrays that no checkpoint holds."""
        return 0

    def restore(self, position: int, arrays: Arrays, cursor: int | None) -> None:
        """Fill a new cache from its appended arrays and its state. Its buffers are filled already."""

    def trim(self, num_tokens: int) -> None:
        """Drop the last tokens, straight after a forward pass of more than these."""

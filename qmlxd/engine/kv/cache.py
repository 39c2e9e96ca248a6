"""One sequence's KV cache and recurrent state on the device, and copies of them as plain bytes.

Only the engine's thread may touch a cache. KV buffers pass from one job to the next without being cleared, since new
memory would have to be zeroed. The last job's values cannot show through: no forward pass and no copy reads beyond the
cache's position, and a state is always replaced whole.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import msgspec
from mlx.utils import tree_flatten

from qmlxd.core.images import ImageSpan
from qmlxd.core.tensors import CacheCopy, Tensor
from qmlxd.core.units import MiB
from qmlxd.engine import device
from qmlxd.engine.kv.adapters import adapt, leaves
from qmlxd.engine.kv.adapters.base import Arrays
from qmlxd.engine.kv.appended import AppendedSpec
from qmlxd.engine.kv.spec import KVCacheSpec, KVTensorSpec, dtype_name
from qmlxd.engine.mtp.cache import MTPCache

_STATE_BATCH_BYTES = 64 * MiB
_RESIZE_STEP_BYTES = 64 * MiB


class Scalars(msgspec.Struct):
    """What a state snapshot holds besides arrays. It is stored as JSON."""

    position: int
    cursors: dict[int, int]  # by leaf index: where a sliding window writes next


class MemoryShare(NamedTuple):
    """How many tokens the memory is planned for: this sequence's, and those of each other one on the device."""

    length: int
    neighbours: list[int]


class SequenceCache:
    """A model's per-layer caches for one sequence, with KV buffers whose size we choose."""

    def __init__(self, layers: Any, kv_spec: KVCacheSpec, mtp: MTPCache | None = None) -> None:
        self.layers = layers  # the library's cache objects, as the model takes them
        self.kv_spec = kv_spec
        self.leaves = list(leaves(layers))  # the same, with each CacheList flattened
        self.adapters = [adapt(leaf) for leaf in self.leaves]
        self.position = 0
        self.is_mid_pass = False  # it stays so if a forward pass fails, which may leave some layers ahead of others
        self.inherited: dict[AppendedSpec, mx.array] = {}  # from `take_buffers` until a restore or a forward pass
        self.images: list[ImageSpan] = []  # of the prompt
        self.mtp = mtp  # no checkpoint holds it
        self.share: MemoryShare | None = None  # without one, it has the memory to itself
        self.rebalanced_at = 0  # the position for which the arbiter last divided the memory

    def arrays(self) -> list[mx.array]:
        arrays = arrays_in([leaf.state for leaf in self.leaves if leaf is not None])
        return arrays + self.mtp.arrays() if self.mtp else arrays

    def kv(self, tensor: KVTensorSpec) -> Any:
        """Return a KV buffer, as [1, heads, capacity, head_dim], or None before the first token."""
        return getattr(self.leaves[tensor.leaf], tensor.attribute)

    def set_kv(self, tensor: KVTensorSpec, array: mx.array | None) -> None:
        setattr(self.leaves[tensor.leaf], tensor.attribute, array)

    @property
    def capacity(self) -> int:
        """How many tokens the KV buffers have room for."""
        first = self.kv(self.kv_spec.kv_tensors[0]) if self.kv_spec.kv_tensors else None
        return 0 if first is None else int(first.shape[2])

    def take_buffers(self, other: "SequenceCache") -> None:
        """Take over another cache's KV buffers, with whatever they hold, and its appended arrays' pieces."""
        for tensor in self.kv_spec.kv_tensors:
            self.set_kv(tensor, other.kv(tensor))
        self.share = other.share
        self.inherited = other._pieces(0, other.position) if other.position else {}

    def reserve(self, num_tokens: int, capacity: int) -> None:
        """Grow the KV buffers to `capacity`, unless they have room for more than `num_tokens`.

        Left to itself, KVCache copies its buffers every 256 tokens. And an update that fills a whole buffer
        would replace it by an array that others may share.
        """
        self._check_whole()
        self.inherited = {}
        if self.capacity <= num_tokens:
            self.resize(capacity, num_kept=self.position)

    def resize(self, capacity: int, num_kept: int) -> None:
        """Replace the KV buffers, copying their first `num_kept` tokens. At most one buffer exists twice at a time."""
        for _ in self.resize_in_steps(capacity, num_kept):
            pass

    def resize_in_steps(self, capacity: int, num_kept: int) -> Iterator[None]:
        """Do as `resize`, and yield after every few buffers. The cache is of no use until the end."""
        tensors = self.kv_spec.kv_tensors
        step_bytes = 0
        for index, tensor in enumerate(tensors):
            if step_bytes >= _RESIZE_STEP_BYTES:
                mx.eval([self.kv(done) for done in tensors[: index - 1]])  # the last is filled meanwhile
                step_bytes = 0
                yield
            shape = (1, tensor.num_heads, capacity, tensor.head_dim)
            if num_kept:
                resized = mx.zeros(shape, tensor.dtype)
                resized[:, :, :num_kept] = self.kv(tensor)[:, :, :num_kept]
                self.set_kv(tensor, resized)
                mx.eval(resized)
            else:
                self.set_kv(tensor, None)
                self.set_kv(tensor, device.zeros(shape, tensor.dtype))
            step_bytes += self.kv(tensor).nbytes
        mx.eval([self.kv(tensor) for tensor in tensors])

    def trim_kv(self, num_tokens: int) -> None:
        """Drop the last tokens from every attention layer, straight after a forward pass of several tokens."""
        for adapter in self.adapters:
            adapter.trim(num_tokens)

    def copy_kv(self, start: int, end: int) -> CacheCopy | None:
        """Copy all that grows with these positions, as it is stored. Returns None if a value is not finite."""
        self._check_position()
        parts = [self.kv(tensor)[0, :, start:end] for tensor in self.kv_spec.kv_tensors]
        named: Arrays = {}
        for tensor, part in zip(self.kv_spec.kv_tensors, parts, strict=True):
            named |= _as_stored(tensor, part)
        pieces = {spec.name: array for spec, array in self._pieces(start, end).items()}
        tensors = _copy_to_host(named | pieces, must_be_finite=[*parts, *pieces.values()])
        return None if tensors is None else CacheCopy(tensors)

    def copy_state(self) -> CacheCopy | None:
        """Copy the recurrent states and sliding windows. Returns None if a value is not finite."""
        self._check_position()
        tensors: list[Tensor] = []
        scalars = Scalars(self.position, cursors={})
        for named in self._state_batches():
            copied = _copy_to_host(named, must_be_finite=list(named.values()))
            if copied is None:
                return None
            tensors += copied
        for index in self.kv_spec.state_leaves:
            cursor = self.adapters[index].cursor()
            if cursor is not None:
                scalars.cursors[index] = cursor
        return CacheCopy(tensors, msgspec.json.encode(scalars).decode())

    def _state_batches(self) -> Iterator[Arrays]:
        """Yield the state a few leaves at a time, since cutting a window to size copies it on the device."""
        batch: Arrays = {}
        for index in self.kv_spec.state_leaves:
            batch |= {f"{index}.{name}": array for name, array in self.adapters[index].state().items()}
            if sum(array.nbytes for array in batch.values()) >= _STATE_BATCH_BYTES:
                yield batch
                batch = {}
        pooled = [spec for spec in self.kv_spec.appended if spec.lag]
        yield batch | {spec.tail_name: spec.tail(self._rows(spec), self.position) for spec in pooled}

    def _pieces(self, start: int, end: int) -> dict[AppendedSpec, mx.array]:
        return {spec: spec.pieces(self._rows(spec), start, end) for spec in self.kv_spec.appended}

    def _rows(self, spec: AppendedSpec) -> mx.array | None:
        return self.adapters[spec.leaf].appended().get(spec.attribute)

    def _check_whole(self) -> None:
        if self.is_mid_pass:
            raise AssertionError("a forward pass has failed on this cache")

    def _check_position(self) -> None:
        self._check_whole()
        offsets = {adapter.num_tokens() for adapter in self.adapters} - {None}
        if offsets - {self.position}:
            raise AssertionError(f"the cache has seen {self.position} tokens, but its layers say {offsets}")


def arrays_in(nest: Any) -> list[mx.array]:
    """List the arrays in nested lists and dicts."""
    return [array for array in dict(tree_flatten(nest)).values() if isinstance(array, mx.array)]


def _as_stored(tensor: KVTensorSpec, part: mx.array) -> Arrays:
    """Name a slice of KV as a segment holds it, and quantise it if the spec says so."""
    arrays = mx.quantize(mx.contiguous(part), tensor.group_size, tensor.bits) if tensor.bits else [part]
    return {stored.name: array for stored, array in zip(tensor.stored(), arrays, strict=True)}


def _copy_to_host(named: Arrays, must_be_finite: list[mx.array]) -> list[Tensor] | None:
    finite = device.all_finite(must_be_finite)
    mx.eval(finite, list(named.values()))
    if not finite:
        return None
    return [_to_tensor(name, array) for name, array in named.items()]


def _to_tensor(name: str, array: mx.array) -> Tensor:
    return Tensor(name, dtype_name(array.dtype), tuple(array.shape), device.to_bytes(array))

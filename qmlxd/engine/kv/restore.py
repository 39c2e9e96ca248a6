"""Restores a checkpoint: gives the store memory to fill, which then becomes a cache.

Unquantised KV is read straight into the cache's own buffers. Quantised KV is read into small ones, a range of positions
at a time, and is dequantised from there while the next range is read. Appended arrays are read whole, and then
given to their caches. The engine's thread calls this, and the store's reader threads write to the memory.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import mlx.core as mx
import msgspec

from qmlxd.core.tensors import Bytes, TensorSpec
from qmlxd.engine import device
from qmlxd.engine.device import HostView
from qmlxd.engine.kv.adapters.base import Arrays
from qmlxd.engine.kv.appended import AppendedSpec
from qmlxd.engine.kv.cache import Scalars, SequenceCache
from qmlxd.engine.kv.spec import DTYPES, KVTensorSpec


class CacheLoader:
    """One restore in progress. The restore commands of `Engine` say what each method does."""

    def __init__(self, cache: SequenceCache, position: int, num_kept: int, allocation: Iterator[None]) -> None:
        """Start to fill `cache`, which holds the KV of the first `num_kept` tokens.

        Its buffers have room for `position` tokens once `allocation` has run to its end.
        """
        self._cache = cache
        self._position = position
        self._allocation = allocation
        self.allocate_step()
        self._pieces = {spec: self._allocate_pieces(spec, num_kept) for spec in cache.kv_spec.appended}
        self._packed: dict[int, dict[KVTensorSpec, list[HostView]]] = {}  # by the start of each open range
        self._state: dict[str, HostView] = {}
        self._scalars = Scalars(position, cursors={})

    def allocate_step(self) -> bool:
        return next(self._allocation, True) is True

    @cached_property
    def _kv(self) -> dict[KVTensorSpec, HostView]:
        """The buffers that are read into directly."""
        return {spec: HostView(self._cache.kv(spec)) for spec in self._cache.kv_spec.kv_tensors if not spec.bits}

    def _finish_allocating(self) -> None:
        while not self.allocate_step():
            pass

    def open_kv(self, start: int, end: int) -> list[Bytes]:
        self._finish_allocating()
        packed = {spec: _allocate_packed(spec, end - start) for spec in self._cache.kv_spec.kv_tensors if spec.bits}
        self._packed[start] = packed
        views = []
        for spec in self._cache.kv_spec.kv_tensors:
            if spec.bits:
                views += [view.data[0] for view in packed[spec]]
            else:
                views.append(self._kv[spec].data[0, :, start:end])
        return views + [view.data[:, start:end] for view in self._pieces.values()]

    def close_kv(self, start: int) -> None:
        packed = self._packed.pop(start)
        for spec, packed_views in packed.items():
            with mx.stream(device.next_stream()):
                words, scales, biases = (view.take() for view in packed_views)
                values = mx.dequantize(words, scales, biases, spec.group_size, spec.bits)
                self._cache.kv(spec)[:, :, start : start + values.shape[2]] = values
        mx.eval([self._cache.kv(spec) for spec in packed])

    def allocate_state(self, tensors: list[TensorSpec], scalars: str) -> list[Bytes] | None:
        """Return a flat buffer for each tensor, or None if this is no state of this model at this position."""
        try:
            self._scalars = msgspec.json.decode(scalars, type=Scalars)
            leaves = {int(tensor.name.partition(".")[0]) for tensor in tensors}
            self._state = {
                tensor.name: HostView(device.zeros(tensor.shape, DTYPES[tensor.dtype])) for tensor in tensors
            }
        except (ValueError, KeyError):
            return None
        kv_spec = self._cache.kv_spec
        has_tails = all(spec.tail_name in self._state for spec in kv_spec.appended if spec.lag)
        if not (has_tails and leaves.issubset(kv_spec.state_leaves) and self._scalars.position == self._position):
            return None
        return [view.data.reshape(-1) for view in self._state.values()]

    def finish(self) -> None:
        self._finish_allocating()
        for spec, view in self._kv.items():
            self._cache.set_kv(spec, view.take())
        for index, arrays in self._take_arrays().items():
            self._cache.adapters[index].restore(self._position, arrays, self._scalars.cursors.get(index))
        self._cache.position = self._position
        mx.eval(self._cache.arrays())

    def _allocate_pieces(self, spec: AppendedSpec, num_kept: int) -> HostView:
        """Allocate what the tokens carry of an appended array, and copy the first `num_kept` from the last job's."""
        pieces = mx.zeros((spec.num_heads, self._position, spec.piece_width), spec.dtype)
        inherited = self._cache.inherited.pop(spec, None)
        if num_kept and inherited is not None:
            pieces[:, :num_kept] = inherited[:, :num_kept]
        mx.eval(pieces)
        return HostView(pieces)

    def _take_arrays(self) -> dict[int, Arrays]:
        """Return the appended arrays and the state of each leaf that holds anything."""
        by_leaf: dict[int, Arrays] = defaultdict(dict, {spec.leaf: {} for spec in self._cache.kv_spec.kv_tensors})
        for spec in self._cache.kv_spec.appended:
            tail = self._state.pop(spec.tail_name).take() if spec.lag else None
            rows = spec.rows(self._pieces.pop(spec).take(), tail)
            if rows is not None:
                mx.eval(rows)  # one at a time, since joining the tail copies it
                by_leaf[spec.leaf][spec.attribute] = rows
        for name, view in self._state.items():
            index, _, attribute = name.partition(".")
            by_leaf[int(index)][attribute] = view.take()
        return by_leaf


def _allocate_packed(spec: KVTensorSpec, num_tokens: int) -> list[HostView]:
    """Allocate the packed words, scales and biases of a range of quantised KV."""
    return [
        HostView(device.zeros((1, spec.num_heads, num_tokens, stored.width), stored.dtype)) for stored in spec.stored()
    ]

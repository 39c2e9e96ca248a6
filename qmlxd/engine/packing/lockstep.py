"""Packs several sequences into one forward pass of a model that we have no layers for. Runs on the engine's thread.

Each sequence runs the model's own code on its own cache, in a greenlet, so masks, positions, shared KV and whatever
else a family does are as in a pass of its own. At a layer that works on each token alone, the sequence waits for the
others. That layer then runs once, on `[1, all tokens]`, and each sequence goes on with its rows.

Those layers hold nearly all of the weights: the linear layers, the MLPs and experts, and the output layer.

mlx-vlm's experts take up to 8 tokens one by one where it has no kernel for them, so they gain less.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, cycle
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx
from greenlet import getcurrent, greenlet

from qmlxd.engine import device
from qmlxd.engine.device import attempt
from qmlxd.engine.overrides import overridden, replacement
from qmlxd.engine.packing.layers import find_shared_layers, packed_class

T = TypeVar("T")
# On a CPU `async_eval` returns only near a pass's end, so the next is started while it is still being traced.
_CPU_START_EVERY = 8  # shared layers


class _Call(NamedTuple):
    """A call of a shared layer, at which a sequence waits."""

    layer: Any
    method: Callable[..., Any]
    arrays: tuple[mx.array, ...]  # each is [1, tokens, ...]

    def joins(self, other: "_Call") -> bool:
        return self.layer is other.layer and self._row_types() == other._row_types()

    def _row_types(self) -> list[tuple[tuple[int, ...], mx.Dtype]]:
        return [(array.shape[2:], array.dtype) for array in self.arrays]


class _Sequence(greenlet):  # type: ignore[misc]
    """Traces one sequence's pass."""

    def __init__(self, trace: Callable[[], Any], num_tokens: int) -> None:
        super().__init__(lambda _: attempt(trace))
        self.num_tokens = num_tokens
        self.last: Any = None  # the `_Call` at which it waits, and in the end its result

    def resume(self, output: mx.array | None) -> None:
        """Run to the next shared layer. Without the last one's `output`, it calls that layer by itself."""
        self.last = self.switch(output)


class Lockstep:
    """Runs one model's passes. Its layers have other classes while a pass is traced."""

    def __init__(self, model: Any) -> None:
        self._depths: dict[int, int] = {}
        self._overrides = [
            replacement(layer, "__class__", packed_class(layer))
            for layer in model.modules()
            if packed_class(layer) is not type(layer)
        ]
        for layer, method_name, depth in find_shared_layers(model):
            self._depths[id(layer)] = depth
            self._overrides.append(replacement(layer, "__class__", _waiting(packed_class(layer), method_name)))

    def run(self, traces: Sequence[tuple[Callable[[], T], int]]) -> list[T | Exception]:
        """Run each sequence's trace of so many tokens, and return its result or its error."""
        sequences = [_Sequence(trace, num_tokens) for trace, num_tokens in traces]
        with overridden(self._overrides):
            for sequence in sequences:
                sequence.resume(None)
            starts_device = cycle([False] * (_CPU_START_EVERY - 1) + [not device.on_gpu()])
            while waiting := [sequence for sequence in sequences if not sequence.dead]:
                self._run_next_layer(waiting, next(starts_device))
        return [sequence.last for sequence in sequences]

    def _run_next_layer(self, waiting: list[_Sequence], starts_device: bool) -> None:
        # Sequences part inside a block, as where only a long one runs an indexer. Deepest first, they meet at its end.
        call = max((sequence.last for sequence in waiting), key=lambda call: self._depths[id(call.layer)])
        group = [sequence for sequence in waiting if sequence.last.joins(call)]
        outputs = attempt(_call_packed, [sequence.last for sequence in group]) if len(group) > 1 else None
        if starts_device and isinstance(outputs, list):
            mx.async_eval(outputs)
        for index, sequence in enumerate(group):
            sequence.resume(outputs[index] if isinstance(outputs, list) else None)


def _call_packed(calls: list[_Call]) -> list[mx.array] | None:
    """Run a layer once for all of these calls. Returns None if its output is not a row for each token."""
    layer, method, _ = calls[0]
    packed = [mx.concatenate(list(parts), axis=1) for parts in zip(*(call.arrays for call in calls), strict=True)]
    output = method(layer, *packed)
    if not isinstance(output, mx.array) or output.shape[:2] != packed[0].shape[:2]:
        return None
    return list(mx.split(output, list(accumulate(call.arrays[0].shape[1] for call in calls[:-1])), axis=1))


@cache
def _waiting(layer_class: type, method_name: str) -> type:
    """Subclass a layer so that its call waits for the other sequences. A subclass keeps all else that a model reads."""
    method = getattr(layer_class, method_name)

    def call(layer: Any, *arguments: Any, **options: Any) -> Any:
        sequence = getcurrent()
        output = None
        if isinstance(sequence, _Sequence) and not options and _are_token_rows(arguments, sequence.num_tokens):
            assert sequence.parent is not None
            output = sequence.parent.switch(_Call(layer, method, arguments))
        return method(layer, *arguments, **options) if output is None else output

    return type(layer_class.__name__, (layer_class,), {method_name: call})


def _are_token_rows(arguments: tuple[Any, ...], num_tokens: int) -> bool:
    """Whether these are hidden states of the pass's own tokens, and perhaps their ids, experts or positions."""
    if not arguments or not all(isinstance(argument, mx.array) for argument in arguments):
        return False
    hidden, *indices = arguments
    if hidden.ndim < 3 or hidden.shape[0] != 1 or hidden.shape[1] > num_tokens:  # MLA projects its whole cache
        return False
    return all(each.shape[:2] == hidden.shape[:2] and mx.issubdtype(each.dtype, mx.integer) for each in indices)

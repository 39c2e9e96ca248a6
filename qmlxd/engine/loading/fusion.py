"""Fuses linear layers that share an input into one matmul, which saves kernel launches. Runs on the engine's thread.

Each output row has its own weights and scales, so the layers' rows are only put end to end. Layers that are stored
differently, as in mixed quantisations, stay apart. Fusing reads the weights and frees the unfused ones, a group at a
time. So it comes before the rest is read, and while no traced graph holds them.

On Metal, fusing the experts' gate and up is reported to gain 5 to 7% (mlx-lm#1676, Rapid-MLX#2151), and fusing Gated
DeltaNet's inputs 1 to 2% (Rapid-MLX#2159).
"""

from collections.abc import Sequence
from copy import copy
from itertools import accumulate, groupby
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.distributed import AllToShardedLinear, QuantizedAllToShardedLinear
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import QuantizedLinear
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchGLU, SwitchLinear

_FUSABLE_TYPES = (
    Linear,
    QuantizedLinear,
    AllToShardedLinear,
    QuantizedAllToShardedLinear,
    SwitchLinear,
    QuantizedSwitchLinear,
)
_ROW_PARAMETERS = {"weight", "scales", "biases", "bias"}  # NVFP4's `global_scale` is for a whole matrix


class Projections:
    """Applies several of a module's linear layers to one input, and returns each one's output."""

    def __init__(self, module: Any, names: Sequence[str]) -> None:
        self._layers = [module[name] for name in names]

    def fuse(self) -> None:
        """From now on, use one matmul for neighbouring layers that are stored alike."""
        runs = [list(run) for _, run in groupby(self._layers, _storage_format)]
        self._layers = [_FusedLinear(run) if len(run) > 1 else run[0] for run in runs]

    def __call__(self, inputs: mx.array) -> list[mx.array]:
        outputs: list[mx.array] = []
        for layer in self._layers:
            outputs += layer(inputs) if isinstance(layer, _FusedLinear) else [layer(inputs)]
        return outputs


class _FusedLinear:
    """Runs several linear layers as one. Their own weights become views of its rows, so each still runs alone."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layer = _concatenate(layers, axis=0)
        self._splits = list(accumulate(len(layer.weight) for layer in layers[:-1]))
        for name, fused in self._layer.parameters().items():
            views = mx.split(fused, self._splits)
            mx.eval(views)
            for layer, view in zip(layers, views, strict=True):
                layer[name] = view

    def __call__(self, inputs: mx.array) -> list[mx.array]:
        return list(mx.split(self._layer(inputs), self._splits, axis=-1))


def fuse_experts(model: Any) -> None:
    """Fuse the gate and up projections of all of a model's routed experts, for every forward pass.

    No views are kept: those of a stack of experts are not contiguous, and a kernel would copy them.
    """
    all_experts: list[Any] = [module for module in model.modules() if type(module) is SwitchGLU]
    for experts in all_experts:
        if _storage_format(experts.up_proj) == _storage_format(experts.gate_proj):
            # mlx-lm's own call remains. Its up projection gives both halves, and its activation takes them apart.
            experts.up_proj = _concatenate([experts.up_proj, experts.gate_proj], axis=1)
            experts.gate_proj = lambda *_, **__: None
            experts.activation = _SplitActivation(experts.activation)


class _SplitActivation(Module):
    """Applies a gated activation to the two halves of a fused projection."""

    def __init__(self, activation: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.activation = activation

    def __call__(self, up_and_gate: mx.array, _: None) -> mx.array:
        activated: mx.array = self.activation(*mx.split(up_and_gate, 2, axis=-1))
        return activated


def _storage_format(layer: Any) -> object:
    """Return a value that is equal only for layers that can be fused."""
    if type(layer) not in _FUSABLE_TYPES or not layer.parameters().keys() <= _ROW_PARAMETERS:
        return object()
    dtypes = frozenset((name, array.dtype) for name, array in layer.parameters().items())
    quantization = tuple(getattr(layer, name, None) for name in ("mode", "bits", "group_size"))
    return type(layer), dtypes, quantization


def _concatenate(layers: Sequence[Any], axis: int) -> Any:
    """Make one layer that has these layers' output rows, which lie along `axis`."""
    fused = copy(layers[0])
    for name in fused.parameters():
        parts = [layer[name] for layer in layers]
        mx.eval(parts)  # first, since Metal kills a command that waits long for a slow disk
        fused[name] = mx.concatenate(parts, axis=axis)
        mx.eval(fused[name])
    return fused

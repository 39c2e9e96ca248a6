"""Makes one vector of each input's hidden states, as sentence-transformers' Pooling, Dense and Normalize do."""

from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
from mlx.nn.layers import activations
from mlx.nn.layers.base import Module
from mlx.nn.layers.linear import Identity, Linear

from qmlxd.core.errors import RequestError
from qmlxd.engine.loading.weights import load_weights
from qmlxd.engine.pooling.weights import open_weights
from qmlxd.models.pooling_config import Dense, Normalize, PoolingConfig


class Pooler:
    """Pools hidden states in float32, and applies the model's Dense and Normalize layers."""

    def __init__(self, folder: Path, config: PoolingConfig) -> None:
        self._config = config
        self._layers: list[Callable[[mx.array], mx.array]] = []
        width = config.model["hidden_size"] * len(config.pooling_modes)
        for layer in config.layers:
            if isinstance(layer, Dense):
                self._layers += _load_dense(folder, layer, width)
                width = layer.out_features
            else:
                self._layers.append(_normalize)
        self._num_dimensions = min(config.truncate_dim or width, width)
        self._normalizes = any(isinstance(layer, Normalize) for layer in config.layers[-1:])

    def num_dimensions(self, asked: int | None) -> int:
        """Return the width of a request's vectors. Raises RequestError if the model's are narrower."""
        if asked is not None and not 1 <= asked <= self._num_dimensions:
            raise RequestError(f"`dimensions` must be from 1 to {self._num_dimensions} here", param="dimensions")
        return asked or self._num_dimensions

    def pool(self, hidden: mx.array, mask: mx.array, num_dimensions: int) -> mx.array:
        """Return each input's vector. One that is cut short is normalised again, if the model normalises."""
        vectors = mx.concatenate([_pool(mode, hidden, mask) for mode in self._config.pooling_modes], axis=1)
        for layer in self._layers:
            vectors = layer(vectors)
        vectors = vectors[:, :num_dimensions]
        return _normalize(vectors) if self._normalizes and num_dimensions < self._num_dimensions else vectors


def last_token(hidden: mx.array, mask: mx.array) -> mx.array:
    return hidden[mx.arange(len(hidden)), mask.sum(axis=1) - 1].astype(mx.float32)


def _pool(mode: str, hidden: mx.array, mask: mx.array) -> mx.array:
    if mode == "cls":
        return hidden[:, 0].astype(mx.float32)
    if mode == "lasttoken":
        return last_token(hidden, mask)
    if mode == "max":
        return mx.where(mask[..., None], hidden, -mx.inf).max(axis=1).astype(mx.float32)
    weights = (mask.cumsum(axis=1) * mask if mode == "weightedmean" else mask).astype(mx.float32)
    total = weights.sum(axis=1, keepdims=True)
    summed = (weights[:, None] @ hidden)[:, 0]
    return summed / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _normalize(vectors: mx.array) -> mx.array:
    return vectors / mx.maximum(mx.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def _load_dense(folder: Path, dense: Dense, in_features: int) -> list[Callable[[mx.array], mx.array]]:
    holder = Module()
    holder.linear = Linear(in_features, dense.out_features, dense.bias)
    load_weights(holder, open_weights(folder, dense.path), mx.float32)
    mx.eval(holder.parameters())
    return [holder.linear, getattr(activations, dense.activation, Identity)()]

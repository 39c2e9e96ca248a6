"""Qwen3.5's vision tower: a ViT whose patches are merged, four to a token. mlx-lm has no code for it.

It is a list of steps that each take the last one's output, so that a job can be preempted between two.
Patches are in the order of their tokens throughout, so a token's own patches are adjacent.
"""

import math
from typing import Annotated, Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.nn.layers.activations import gelu, gelu_approx
from mlx.nn.layers.base import Module
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import LayerNorm
from msgspec import Meta, Struct

from qmlxd.core.units import MiB
from qmlxd.engine import device
from qmlxd.engine.loading.weights import Weights

_Count = Annotated[int, Meta(ge=1, le=2**16)]
_NUM_CHANNELS = 3
_EPSILON = 1e-6
_ROPE_BASE = 10_000
MAX_SCORE_BYTES = 128 * MiB
_FUSED_HEAD_DIMS = (64, 80, 128)  # what Metal's fused attention takes; the large towers' heads are 72 wide


class VisionConfig(Struct, frozen=True):
    """`vision_config`, with transformers' defaults."""

    depth: Annotated[int, Meta(ge=1, le=256)] = 27
    hidden_size: _Count = 1152
    intermediate_size: _Count = 4304
    num_heads: _Count = 16
    patch_size: _Count = 16
    spatial_merge_size: _Count = 2
    out_hidden_size: _Count = 3584
    num_position_embeddings: _Count = 2304
    deepstack_visual_indexes: list[int] | None = None

    def scratch_bytes(self, num_tokens: int, dtype: mx.Dtype) -> int:
        """Estimate the memory that one step needs for an image of `num_tokens`, beside the weights."""
        values_per_patch = 8 * self.hidden_size + 2 * self.intermediate_size
        return num_tokens * self.spatial_merge_size**2 * values_per_patch * dtype.size + 2 * MAX_SCORE_BYTES


class PatchGrid(NamedTuple):
    """The grid of an image's patches."""

    rows: int
    columns: int
    merge: int  # a token is a square of this many patches a side

    def in_token_order(self, grid: mx.array) -> mx.array:
        """Reshape [rows, columns, width] to [patches, width], with each token's patches together."""
        squares = grid.reshape(self.rows // self.merge, self.merge, self.columns // self.merge, self.merge, -1)
        return squares.swapaxes(1, 2).reshape(self.rows * self.columns, -1)

    def rope_angles(self, head_dim: int) -> mx.array:
        """Return the rotary angles, as [patches, head_dim / 2]. Half follow the row, and half the column."""
        positions = mx.array(np.indices((self.rows, self.columns), np.float32).transpose(1, 2, 0))
        num_frequencies = head_dim // 4
        frequencies = _ROPE_BASE ** -(mx.arange(num_frequencies, dtype=mx.float32) / num_frequencies)
        return self.in_token_order(positions[..., None] * frequencies)


class _PatchEmbed(Module):
    """Embeds each patch's pixels, and adds its position's embedding."""

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._side = config.patch_size
        self._table_side = math.isqrt(config.num_position_embeddings)
        self.projection = Linear(self._side**2 * _NUM_CHANNELS, config.hidden_size)
        self.table = Embedding(config.num_position_embeddings, config.hidden_size)

    def __call__(self, pixels: mx.array, patches: PatchGrid) -> mx.array:
        cut = pixels.reshape(patches.rows, self._side, patches.columns, -1).swapaxes(1, 2)
        embedded: mx.array = self.projection(patches.in_token_order(cut).astype(self.projection.bias.dtype))
        positions = patches.in_token_order(self._position_embeddings(patches))
        return embedded + positions.astype(embedded.dtype)

    def _position_embeddings(self, patches: PatchGrid) -> mx.array:
        """Interpolate the learnt square table of embeddings over the grid."""
        side = self._table_side
        table = self.table(mx.arange(side * side)).astype(mx.float32).reshape(side, -1)
        by_row = (_interp_matrix(side, patches.rows) @ table).reshape(patches.rows, side, -1)
        return mx.matmul(_interp_matrix(side, patches.columns), by_row)


def _interp_matrix(old: int, new: int) -> mx.array:
    """Return the [new, old] matrix of a linear interpolation that keeps both ends."""
    distances = np.abs(np.linspace(0, old - 1, new)[:, None] - np.arange(old))
    return mx.array(np.maximum(1 - distances, 0), mx.float32)


class _Attention(Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._num_heads = config.num_heads
        self.qkv = Linear(config.hidden_size, 3 * config.hidden_size)
        self.proj = Linear(config.hidden_size, config.hidden_size)

    def __call__(self, inputs: mx.array, patches: PatchGrid) -> mx.array:
        num_patches = len(inputs)
        queries, keys, values = self.qkv(inputs).reshape(num_patches, 3, self._num_heads, -1).transpose(1, 2, 0, 3)
        angles = patches.rope_angles(queries.shape[-1])
        attended = attend(_apply_rope(queries, angles), _apply_rope(keys, angles), values, fused=device.on_gpu())
        output: mx.array = self.proj(attended.swapaxes(0, 1).reshape(num_patches, -1))
        return output


def _apply_rope(heads: mx.array, angles: mx.array) -> mx.array:
    first, second = mx.split(heads.astype(mx.float32), 2, axis=-1)
    cos = mx.cos(angles)
    sin = mx.sin(angles)
    return mx.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(heads.dtype)


def attend(queries: mx.array, keys: mx.array, values: mx.array, fused: bool) -> mx.array:
    """Attend from every patch to every other. Each argument is [heads, patches, head_dim].

    Unless the kernel is fused, it builds all scores: 4 GiB for a screenshot. So the queries go in slices.
    With `fused`, heads are padded with zeros to a width that Metal's kernel takes, which changes no score.
    """
    num_heads, num_patches, width = queries.shape
    padded = next((each for each in _FUSED_HEAD_DIMS if each >= width), width) if fused else width
    padding = [(0, 0), (0, 0), (0, padded - width)]
    queries, keys, values = (mx.pad(each, padding)[None] for each in (queries, keys, values))
    is_fused = fused and padded in _FUSED_HEAD_DIMS
    step = num_patches if is_fused else max(MAX_SCORE_BYTES // (num_heads * num_patches * queries.itemsize), 1)
    slices = []
    for start in range(0, num_patches, step):
        rows = queries[:, :, start : start + step]
        slices.append(mx.fast.scaled_dot_product_attention(rows, keys, values, scale=width**-0.5))
        if step < num_patches:
            mx.eval(slices[-1])  # so that one slice's scores exist at a time
    return mx.concatenate(slices, axis=2)[0, :, :, :width]


class _Block(Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        width = config.hidden_size
        self.norm1 = LayerNorm(width, eps=_EPSILON)
        self.attn = _Attention(config)
        self.norm2 = LayerNorm(width, eps=_EPSILON)
        self.mlp = {
            "linear_fc1": Linear(width, config.intermediate_size),
            "linear_fc2": Linear(config.intermediate_size, width),
        }

    def __call__(self, hidden: mx.array, patches: PatchGrid) -> mx.array:
        hidden = hidden + self.attn(self.norm1(hidden), patches)
        widened = gelu_approx(self.mlp["linear_fc1"](self.norm2(hidden)))
        output: mx.array = hidden + self.mlp["linear_fc2"](widened)
        return output


class _PatchMerger(Module):
    """Merges a token's patches into its embedding for the language model."""

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._width = config.hidden_size * config.spatial_merge_size**2
        self.norm = LayerNorm(config.hidden_size, eps=_EPSILON)
        self.linear_fc1 = Linear(self._width, self._width)
        self.linear_fc2 = Linear(self._width, config.out_hidden_size)

    def __call__(self, hidden: mx.array, patches: PatchGrid) -> mx.array:
        merged = self.norm(hidden).reshape(-1, self._width)
        output: mx.array = self.linear_fc2(gelu(self.linear_fc1(merged)))
        return output


class VisionModel(Module):
    """The ViT. `Qwen35VisionEncoder` runs its steps."""

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.patch_embed = _PatchEmbed(config)
        self.blocks = [_Block(config) for _ in range(config.depth)]
        self.merger = _PatchMerger(config)

    def steps(self) -> list[Any]:
        return [self.patch_embed, *self.blocks, self.merger]


def sanitize(weights: Weights) -> Weights:
    """Rename and reshape the files' weights, whose prefix is already stripped, for `VisionModel`."""
    renamed = {name.replace("pos_embed.", "patch_embed.table."): array for name, array in weights.items()}
    renamed["patch_embed.projection.weight"] = _as_linear(weights["patch_embed.proj.weight"])
    renamed["patch_embed.projection.bias"] = weights["patch_embed.proj.bias"]
    return renamed


def _as_linear(convolution: mx.array) -> mx.array:
    """Turn the patch convolution into a linear layer's weight.

    The vendor convolves two frames of a video. Both are the image, so their weights can be added.
    """
    if convolution.shape[-1] != _NUM_CHANNELS:  # a raw file has the channels first
        convolution = mx.moveaxis(convolution, 1, -1)
    return convolution.astype(mx.float32).sum(axis=1).flatten(1)

"""Runs Qwen's MLP, dense or MoE, in fewer operations. It has no state, so it takes any sequences' tokens together.

A compiled MoE block is reported to gain 3 to 6% on Metal (vllm-metal#621).
"""

from collections.abc import Callable
from copy import copy
from typing import Any

import mlx.core as mx
from mlx_lm.models.activations import swiglu
from mlx_lm.models.qwen3_next import Qwen3NextMLP, Qwen3NextSparseMoeBlock

from qmlxd.engine.loading.fusion import Projections

MLP = Callable[[mx.array], mx.array]
_MAX_COMPILED_TOKENS = 4  # each number of tokens is traced apart, and a longer pass is bound by its matmuls


def fuse_mlp(mlp: Any) -> MLP:
    """Fuse an MLP's projections, and return what computes the same from the same weights."""
    if type(mlp) is Qwen3NextSparseMoeBlock:
        return _FusedMoE(mlp)
    return _FusedMLP(mlp) if type(mlp) is Qwen3NextMLP else mlp


class _FusedMLP:
    """A dense MLP, or a shared expert, with one matmul for its gate and up projections."""

    def __init__(self, mlp: Any) -> None:
        self._gate_and_up = Projections(mlp, ("gate_proj", "up_proj"))
        self._gate_and_up.fuse()
        self._down = mlp.down_proj

    def __call__(self, inputs: mx.array) -> mx.array:
        output: mx.array = self._down(swiglu(*self._gate_and_up(inputs)))
        return output


class _FusedMoE:
    """mlx-lm's MoE block with a fused shared expert, compiled so that its many small operations merge.

    All of its weights must be in memory at the first call, or the compiled graph would read them at every call.
    """

    def __init__(self, block: Any) -> None:
        self._block = copy(block)
        self._block.shared_expert = fuse_mlp(block.shared_expert)
        is_sharded = block.sharding_group is not None  # its collective stays out of compiled graphs
        self._compiled = self._block if is_sharded else mx.compile(self._block)

    def __call__(self, inputs: mx.array) -> mx.array:
        block: MLP = self._compiled if inputs.shape[1] <= _MAX_COMPILED_TOKENS else self._block
        return block(inputs)

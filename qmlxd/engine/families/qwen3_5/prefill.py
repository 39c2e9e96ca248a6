"""Bounds the memory and the GPU commands of a prefill chunk, so that it can be whole at any position.

The projections and the experts take all of the chunk's rows, and only attention takes slices. A cluster's ranks may
slice differently: a slice holds no collective, and each collective depends on the one before it.

vllm-mlx measured chunks of 2,048 tokens as 22% faster than 512 on the 122B. macOS kills a long GPU command, so each
slice is evaluated alone, and so is each layer of a chunk over 256 tokens. A slice is at most 1.1 TFLOP, or 9 if fused.
"""

from functools import partial
from typing import Any

import mlx.core as mx

from qmlxd.engine.architecture import ForwardInput
from qmlxd.engine.families.qwen3_5.attention import GatedAttention
from qmlxd.engine.families.qwen3_5.layers import QwenLayers
from qmlxd.engine.overrides import LayerOverride
from qmlxd.engine.sdpa import prefill_attention

_MAX_ONE_GRAPH_TOKENS = 256  # a chunk this short holds little memory, and a wait at each layer would slow it


def bounded_prefill(model: Any, qwen_layers: QwenLayers, inputs: ForwardInput) -> list[LayerOverride]:
    """Make a chunk's attention keep to `inputs.max_score_bytes`, and a long chunk run one layer at a time."""
    if inputs.max_score_bytes is None:
        return []
    # Slices are computed as they are traced. If only the cache is wanted, nothing reads the last layer's attention.
    unread = None if inputs.wants_logits or inputs.wants_hidden else model.layers[-1]
    attend = partial(prefill_attention, max_score_bytes=inputs.max_score_bytes)
    sliced = partial(GatedAttention, attend=attend)
    overrides = [
        LayerOverride(layer, "self_attn", sliced) for layer in qwen_layers.attention_layers if layer is not unread
    ]
    if inputs.tokens.size > _MAX_ONE_GRAPH_TOKENS:
        barrier = partial(_LayerBarrier, caches=inputs.layers)
        overrides += [LayerOverride(layer, "input_layernorm", barrier) for layer in model.layers]
    return overrides


def activation_width(args: Any) -> int:
    """Count the values that one layer allocates for each token, as if it freed and overwrote none of them."""
    key_width = args.linear_num_key_heads * args.linear_key_head_dim
    value_width = args.linear_num_value_heads * args.linear_value_head_dim
    recurrence = 5 * (2 * key_width + value_width) + 6 * value_width  # around the convolution, and around the gate
    attention = 10 * args.num_attention_heads * args.head_dim
    mlp = 3 * args.intermediate_size
    if args.num_experts:
        expert = 4 * args.hidden_size + 3 * args.moe_intermediate_size  # its rows are gathered and scattered too
        mlp = args.num_experts_per_tok * expert + 3 * args.shared_expert_intermediate_size
    width: int = max(recurrence, attention) + mlp + 6 * args.hidden_size
    return width


class _LayerBarrier:
    """Overrides a layer's first norm, and evaluates all that comes before the layer.

    That includes the caches, since a convolution's state holds on to the whole chunk until it is evaluated. In a
    pipeline, it also keeps a GPU command from waiting for the rank before, which would get it killed.
    """

    def __init__(self, norm: Any, caches: Any) -> None:
        self._norm = norm
        self._caches = caches

    def __call__(self, hidden: mx.array) -> mx.array:
        mx.eval(hidden, [cache.state for cache in self._caches])
        normed: mx.array = self._norm(hidden)
        return normed

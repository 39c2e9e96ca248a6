"""Runs mlx-vlm's MTP module for Flash-Next and Qwen4-MoE. vLLM's `qwen4_exp` has the same tensors and formula.

It drafts from the residual streams before the model's last mixer, and hands its own streams to its next draft token.

No reference logits were to be had. A module in FP8 is skipped.
"""

from typing import Any

import mlx.core as mx
from mlx_vlm.models.base import create_attention_mask
from mlx_vlm.models.qwen4_exp.language import QSAKVCache
from mlx_vlm.speculative.drafters.qwen4_exp_mtp import ModelConfig, Qwen4ExpMTPDraftModel

from qmlxd.engine.architecture import MTPInput
from qmlxd.engine.families.qwen3_5 import mrope
from qmlxd.engine.families.qwen3_5.mtp import drop_oldest_kv, logits_of
from qmlxd.engine.families.qwen3_5.mtp_weights import sanitize
from qmlxd.engine.families.qwen4.indexer import bound_indexers
from qmlxd.engine.loading.weights import Weights, load_weights


class Qwen4MTPArchitecture:
    """Implements `MTPArchitecture` for a language model with experts."""

    def __init__(self, language_model: Any) -> None:
        args = language_model.args
        self._language_model = language_model
        self.vocab_size: int = args.vocab_size
        self.hidden_width: int = args.hc_count * args.hidden_size
        self.kv_width: int = 2 * (args.num_key_value_heads * args.head_dim + args.indexer_head_dim)

    def build(self, weights: Weights, dtype: mx.Dtype) -> Any:
        module = Qwen4ExpMTPDraftModel(ModelConfig(text_config=self._language_model.args))
        weights = sanitize(module.sanitize(weights))  # each norm is now its gain, whichever way it was stored
        centered = {name: gain.astype(mx.float32) - 1 for name, gain in weights.items() if "norm" in name}
        load_weights(module, weights | centered, dtype)
        bound_indexers(module)
        return module

    def make_cache(self) -> Any:
        return QSAKVCache()

    def drop_oldest(self, cache: Any, num_tokens: int) -> None:
        drop_oldest_kv(cache, num_tokens)
        cache.index_keys = cache.index_keys[:, num_tokens:]
        cache.index_position_ids = cache.index_position_ids[..., num_tokens:]
        cache.clear_index_blocks()

    def embed(self, tokens: mx.array) -> mx.array:
        embeddings: mx.array = self._language_model.model.embed_tokens(tokens[None])
        return embeddings

    def forward(self, module: Any, inputs: MTPInput, cache: Any) -> tuple[mx.array, mx.array]:
        hidden = inputs.hidden
        fused = module.fuse_inputs(inputs.embeddings, hidden)
        mask = create_attention_mask(fused, cache)
        positions = mrope.position_ids(inputs.images, inputs.position, inputs.position + hidden.shape[1])
        layer = module.layers[0]  # it has no n-gram embedding, so it needs no tokens
        streams = layer(fused, None, mask=mask, cache=cache, position_ids=mx.array(positions[:, None]))[:, -1:]
        mixed = module.hyper_connection_mixer(streams).astype(hidden.dtype)
        return logits_of(self._language_model, mixed)[0, 0], streams.astype(hidden.dtype)

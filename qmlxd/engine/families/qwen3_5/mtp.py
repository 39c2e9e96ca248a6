"""Qwen3.5's multi-token prediction (MTP) module: one more layer, dense or MoE, that predicts the token after next.

mlx-lm has no code for it.
"""

from functools import partial
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx_lm.models import qwen3_5
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import KVCache

from qmlxd.engine.architecture import MTPInput
from qmlxd.engine.families.qwen3_5 import mrope
from qmlxd.engine.families.qwen3_5.mtp_weights import sanitize
from qmlxd.engine.loading.weights import Weights, load_weights
from qmlxd.engine.overrides import LayerOverride, overridden


class MTPModule(Module):
    """The MTP layer. It shares the model's embeddings and output layer."""

    def __init__(self, args: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        hidden_size = args.hidden_size
        self.pre_fc_norm_embedding = RMSNorm(hidden_size, eps=args.rms_norm_eps)
        self.pre_fc_norm_hidden = RMSNorm(hidden_size, eps=args.rms_norm_eps)
        self.fc = Linear(2 * hidden_size, hidden_size, bias=False)
        self.layers = [qwen3_5.DecoderLayer(args, layer_idx=args.full_attention_interval - 1)]
        self.norm = RMSNorm(hidden_size, eps=args.rms_norm_eps)

    def __call__(self, embeddings: mx.array, hidden: mx.array, cache: Any) -> mx.array:
        """Return the hidden state to sample each token's successor from, given the one it was sampled from."""
        both = mx.concatenate([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)], axis=-1)
        mask = create_attention_mask(both, cache)
        output: mx.array = self.norm(self.layers[0](self.fc(both), mask, cache))
        return output.astype(hidden.dtype)


class Qwen35MTPArchitecture:
    """Implements `MTPArchitecture` for a Qwen3.5 language model."""

    def __init__(self, language_model: Any) -> None:
        args = language_model.args
        self._language_model = language_model
        self.vocab_size: int = args.vocab_size
        self.hidden_width: int = args.hidden_size
        self.kv_width: int = 2 * args.num_key_value_heads * args.head_dim

    def build(self, weights: Weights, dtype: mx.Dtype) -> MTPModule:
        module = MTPModule(self._language_model.args)
        load_weights(module, sanitize(weights, self._language_model.model), dtype)
        return module

    def make_cache(self) -> KVCache:
        return KVCache()

    def drop_oldest(self, cache: Any, num_tokens: int) -> None:
        drop_oldest_kv(cache, num_tokens)

    def embed(self, tokens: mx.array) -> mx.array:
        embeddings: mx.array = self._language_model.model.embed_tokens(tokens[None])
        return embeddings

    def forward(self, module: Any, inputs: MTPInput, cache: Any) -> tuple[mx.array, mx.array]:
        with overridden([LayerOverride(module.layers[0].self_attn, "rope", partial(self._rope, inputs=inputs))]):
            hidden = module(inputs.embeddings, inputs.hidden, cache)[:, -1:]
        return logits_of(self._language_model, hidden)[0, 0], hidden

    def _rope(self, rope: mrope.Rope, inputs: MTPInput) -> mrope.Rope:
        """Rotate by the hidden states' positions in the model, as vLLM does. The cache's offset is only a count."""
        images = inputs.images
        start = inputs.position
        end = start + inputs.hidden.shape[1]
        if any(span.overlaps(start, end) for span in images):
            positions = mx.array(mrope.position_ids(images, start, end))
            return mrope.multimodal_rope(rope, positions, mrope.channel_axes(self._language_model.args))
        time = start - mrope.rope_delta(images, start)
        return lambda heads, offset: rope(heads, offset=time)


def drop_oldest_kv(cache: Any, num_tokens: int) -> None:
    """Drop the first entries of a `KVCache`."""
    cache.keys = cache.keys[:, :, num_tokens:]
    cache.values = cache.values[:, :, num_tokens:]
    cache.offset -= num_tokens


def logits_of(language_model: Any, hidden: mx.array) -> mx.array:
    """Apply a language model's output layer, which may be tied to its embeddings."""
    is_tied = language_model.args.tie_word_embeddings
    lm_head = language_model.model.embed_tokens.as_linear if is_tied else language_model.lm_head
    logits: mx.array = lm_head(hidden)
    return logits

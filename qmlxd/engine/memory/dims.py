"""Collects the sizes that a model's memory plan depends on."""

from dataclasses import is_dataclass
from typing import Any

from qmlxd.core.request import Json
from qmlxd.engine.architecture import Architecture
from qmlxd.engine.families.registry import attention_style
from qmlxd.engine.kv.cache import arrays_in
from qmlxd.engine.kv.spec import KVCacheSpec
from qmlxd.engine.memory.attention import attention_memory, sliced_attention_memory
from qmlxd.engine.memory.sizes import ModelDims
from qmlxd.models.config import text_config_of
from qmlxd.models.libraries import find_library

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "n_positions")
_DEFAULT_CONTEXT = 131_072  # for a config that does not say
_DEFAULT_NUM_HEADS = 32
_DEFAULT_VOCAB_SIZE = 262_144


def model_dims(architecture: Architecture, kv_spec: KVCacheSpec, itemsize: int, num_shards: int = 1) -> ModelDims:
    """Size a model that computes in numbers of `itemsize` bytes, or one of the shards that divide its heads."""
    config = architecture.config
    text = text_config_of(config)
    num_heads = text.get("num_attention_heads") or text.get("n_head")
    num_heads = (num_heads if isinstance(num_heads, int) else _DEFAULT_NUM_HEADS) // num_shards
    parsed = text | _parsed_config(architecture.model)
    if architecture.slices_prefill:
        attention = sliced_attention_memory(kv_spec, num_heads)
    else:
        attention = attention_memory(parsed, attention_style(parsed), kv_spec, num_heads, itemsize)
    return ModelDims(
        weight_bytes=sum(array.nbytes for array in arrays_in(architecture.model.parameters())),
        token_bytes=kv_spec.token_bytes,
        state_bytes=kv_spec.state_bytes,
        num_kv_layers=kv_spec.num_growing_leaves,
        num_query_heads=num_heads,
        score_itemsize=itemsize,
        trained_context=_trained_context(text),
        window_bytes=kv_spec.window_bytes,
        attention=attention,
        always_chunks=find_library(config) != "mlx_lm",
        activation_token_bytes=architecture.activation_width * itemsize,
        vocab_size=parsed.get("vocab_size") or _DEFAULT_VOCAB_SIZE,
        window_token_bytes=kv_spec.window_token_bytes,
    )


def _parsed_config(model: Any) -> Json:
    """Return the text config as the model's library has read it, with the defaults that config.json may leave out."""
    for _, module in model.named_modules():
        for parsed in (getattr(module, "args", None), getattr(module, "config", None)):
            if is_dataclass(parsed) and hasattr(parsed, "num_attention_heads"):
                return {key: value for key, value in vars(parsed).items() if value is not None}
    return {}


def _trained_context(config: Json) -> int:
    for key in _CONTEXT_KEYS:
        limit = config.get(key)
        if isinstance(limit, int) and limit > 0:
            return limit
    return _DEFAULT_CONTEXT

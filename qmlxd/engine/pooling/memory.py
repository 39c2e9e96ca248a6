"""Works out what a pooling model needs in memory, without loading it. Any thread may ask."""

from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from qmlxd.core.pooling import ModelTask
from qmlxd.engine import device
from qmlxd.engine.pooling.weights import open_weights
from qmlxd.models.pooling_config import Dense, PoolingConfig, read_pooling_config

_FLOAT32 = 4
_FUSED_HEAD_DIMS = (64, 128)  # with these, Metal's attention builds no matrix of scores


class PoolingMemory(NamedTuple):
    weight_bytes: int
    step_bytes: int  # the peak beyond the weights, for one request with a text of the model's full length


def max_step_tokens() -> int:
    """The most tokens of a batch: enough to keep the device busy, and few enough that others soon get their turn."""
    return 2048 if device.on_gpu() else 256


def pooling_memory(folder: Path, task: ModelTask) -> PoolingMemory:
    """Size a model from its files. Raises UserError if it cannot be served."""
    config = read_pooling_config(folder, task)
    tensors = list(open_weights(folder).values())
    dense = [open_weights(folder, layer.path) for layer in config.layers if isinstance(layer, Dense)]
    dense_bytes = sum(_float32_bytes(tensor) for weights in dense for tensor in weights.values())
    if config.is_encoder:
        return PoolingMemory(dense_bytes + sum(map(_float32_bytes, tensors)), _encoder_step_bytes(config))
    itemsize = max(tensor.itemsize for tensor in tensors if mx.issubdtype(tensor.dtype, mx.floating))
    return PoolingMemory(dense_bytes + sum(tensor.nbytes for tensor in tensors), _qwen_step_bytes(config, itemsize))


def _float32_bytes(tensor: mx.array) -> int:
    return tensor.size * _FLOAT32 if mx.issubdtype(tensor.dtype, mx.floating) else tensor.nbytes


def _encoder_step_bytes(config: PoolingConfig) -> int:
    num_tokens = max(max_step_tokens(), config.max_length)  # an encoder cannot take a text in chunks
    num_masks = 4 if config.architecture == "modernbert" else 0  # for its window, with what they are made of
    return (_layer_elements(config, num_tokens) + num_masks * num_tokens * config.max_length) * _FLOAT32


def _qwen_step_bytes(config: PoolingConfig, itemsize: int) -> int:
    kv: int = 2 * config.model.get("num_key_value_heads", 1) * _head_dim(config)
    token_elements: int = 4 * config.model["hidden_size"] + 2 * kv  # both are copied: when joined, and when they grow
    return (_layer_elements(config, max_step_tokens()) + config.max_length * token_elements) * itemsize


def _layer_elements(config: PoolingConfig, num_tokens: int) -> int:
    """Count the numbers in all the arrays of one layer, since Metal frees none before its command buffer ends."""
    num_heads = config.model["num_attention_heads"]
    is_fused = device.on_gpu() and _head_dim(config) in _FUSED_HEAD_DIMS
    scores = 0 if is_fused else 3 * num_heads * config.max_length
    width = max(config.model["hidden_size"], num_heads * _head_dim(config))
    elements: int = num_tokens * (16 * width + 4 * config.model["intermediate_size"] + scores)
    return elements


def _head_dim(config: PoolingConfig) -> int:
    head_dim: int = config.model.get("head_dim") or config.model["hidden_size"] // config.model["num_attention_heads"]
    return head_dim

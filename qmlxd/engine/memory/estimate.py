"""Sizes a model from its config alone, before its weights are downloaded.

The model is built and traced as the engine would, on weights that take no memory. So the sizes are the engine's own.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
from mlx.utils import tree_map

from qmlxd.core.errors import UserError
from qmlxd.core.request import Json
from qmlxd.engine import device
from qmlxd.engine.architecture import Architecture
from qmlxd.engine.families.registry import build_architecture
from qmlxd.engine.kv import fingerprint
from qmlxd.engine.kv.spec import KVCacheSpec, describe_cache
from qmlxd.engine.loading.model import check_window
from qmlxd.engine.memory.dims import model_dims
from qmlxd.engine.memory.sizes import ModelDims
from qmlxd.models.config import text_config_of
from qmlxd.models.libraries import find_library

_STORED_DTYPES = {"float32": mx.float32, "float16": mx.float16}  # any other is stored as bfloat16


class Estimate(NamedTuple):
    """What a model's config says of it."""

    dims: ModelDims  # its weights count as 0
    weight_growth: int
    settings_conflict: str | None  # why the daemon would refuse it with these settings


class _Trace(NamedTuple):
    kv_spec: KVCacheSpec
    itemsize: int  # of the logits
    settings_conflict: str | None


def estimate_model(folder: Path, with_window: bool = False) -> Estimate:
    """Size the model of a folder that has no weights.

    Raises UserError if it is sure not to load. Any other error may be due to the blank weights, and proves nothing.
    """
    architecture = build_architecture(folder)
    traces = []

    def trace(zero: mx.array) -> mx.array:
        architecture.model.update(tree_map(partial(_blank, zero), architecture.model.parameters()))
        traces.append(_trace(architecture, with_window))
        return zero

    # Some layers start to evaluate as they are traced, except inside a graph transformation.
    zero = mx.array(0, _compute_dtype(architecture.config))
    mx.vjp(trace, [zero], [zero])
    traced = traces[0]
    dims = model_dims(architecture, traced.kv_spec, traced.itemsize)  # outside, where MLX chooses kernels as it will
    return Estimate(replace(dims, weight_bytes=0), weight_growth(architecture.config), traced.settings_conflict)


def _blank(zero: mx.array, weight: mx.array) -> mx.array:
    if mx.issubdtype(weight.dtype, mx.signedinteger):  # a table that the model has computed
        return weight
    is_float = mx.issubdtype(weight.dtype, mx.floating)
    return mx.broadcast_to(zero if is_float else mx.array(0, weight.dtype), weight.shape)


def _trace(architecture: Architecture, with_window: bool) -> _Trace:
    layers, logits = architecture.trace(fingerprint.TOKENS)
    kv_spec = describe_cache(layers, len(fingerprint.TOKENS), "native", architecture.trace)
    conflict = None
    if with_window:
        try:
            check_window(architecture, kv_spec)
        except UserError as error:
            conflict = str(error)
    return _Trace(kv_spec, logits.itemsize, conflict)


def weight_growth(config: Json) -> int:
    """How many times its size on disk a weight takes in memory."""
    stored_size = 1 if _is_dequantized(config) else _stored_dtype(config).size
    return _compute_dtype(config).size // stored_size


def _is_dequantized(config: Json) -> bool:
    """Whether these are a vendor's FP8 weights, which mlx-lm keeps packed only if their blocks are MXFP8's."""
    vendors = config.get("quantization_config") or {}
    is_fp8 = vendors.get("quant_method") == "fp8" and not config.get("quantization")
    return is_fp8 and vendors.get("weight_block_size") != [32, 32] and find_library(config) == "mlx_lm"


def _compute_dtype(config: Json) -> mx.Dtype:
    is_quantized = (config.get("quantization") or config.get("quantization_config")) and not _is_dequantized(config)
    return _stored_dtype(config) if device.on_gpu() or is_quantized else mx.float32


def _stored_dtype(config: Json) -> mx.Dtype:
    text = text_config_of(config)
    return _STORED_DTYPES.get(text.get("dtype") or text.get("torch_dtype") or "", mx.bfloat16)

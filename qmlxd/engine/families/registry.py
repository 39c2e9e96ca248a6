"""Builds a model with the library that has it, and picks its `Architecture`. Nothing is evaluated.

mlx-vlm is optional and slow to import, so the modules that need it are imported only for its models.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlx.core as mx
from mlx_lm.models import qwen3_5
from mlx_lm.utils import _get_classes, load_model

from qmlxd.core.errors import UserError, one_line
from qmlxd.core.request import Json
from qmlxd.engine.architecture import Architecture, AttentionStyle
from qmlxd.engine.families.qwen3_5.architecture import Qwen3NextArchitecture, Qwen35Architecture
from qmlxd.engine.families.qwen3_5.layers import QwenLayers
from qmlxd.engine.families.qwen3_5.model import without_vision_weights
from qmlxd.models.config import read_json
from qmlxd.models.libraries import find_library, how_to_install_vlm

if TYPE_CHECKING:
    from qmlxd.engine.families.vlm import VlmArchitecture

_QWEN4 = "qwen4.architecture.Qwen4Architecture"
_VLM_ARCHITECTURES = {  # by `model_type`, as paths from this package
    "qwen4_exp": _QWEN4,
    "qwen4": _QWEN4,
    "qwen4_text": _QWEN4,
    "qwen4_moe": _QWEN4,
    "qwen4_moe_text": _QWEN4,
    "deepseek_v4": "deepseek_v4.DeepseekV4Architecture",
    "glm5_next": "glm5_next.Glm5NextArchitecture",
}
_ATTENTION_STYLES = {  # by the language model's `model_type`
    "mistral4": AttentionStyle(joins_rotary_keys=True),
    "gpt_oss": AttentionStyle(has_sinks=True),
}
_CONFIG_ERRORS = (ValueError, TypeError, LookupError, AttributeError, AssertionError, ArithmeticError)


def load_architecture(folder: Path) -> Architecture:
    """Open a model's folder, with its weights left on disk. Raises UserError if no library has it."""
    # Each new layer draws weights that are never evaluated, and the global key keeps the graph of every draw.
    mx.random.seed(0)
    config = read_json(folder / "config.json")
    if config and find_library(config) == "mlx_vlm":  # mlx-lm says what is wrong with one that cannot be read
        return _vlm_architecture(config).load(folder, config)
    return _lm_architecture(*load_model(folder, lazy=True, get_model_classes=_lm_classes)[:2])


def build_architecture(folder: Path) -> Architecture:
    """Build the model of a folder that has no weights, to be traced for its shapes.

    Raises UserError only if `load_architecture` is sure to fail too. So mlx-vlm's errors are left as they are: its
    loader needs weights, and is only imitated here.
    """
    mx.random.seed(0)
    config = read_json(folder / "config.json")
    if find_library(config) == "mlx_vlm":
        return _vlm_architecture(config).build(config)
    try:
        model, config = load_model(folder, lazy=True, strict=False, get_model_classes=_weightless_lm_classes)[:2]
    except _CONFIG_ERRORS as error:
        raise UserError(f"its layers cannot be built from its config.json: {one_line(error):.300}") from error
    return _lm_architecture(model, config)


def attention_style(text_config: Json) -> AttentionStyle:
    return _ATTENTION_STYLES.get(text_config.get("model_type", ""), AttentionStyle())


def _lm_classes(config: Json) -> tuple[Any, Any]:
    model_class, args_class = _get_classes(config)
    return without_vision_weights(model_class), args_class


def _weightless_lm_classes(config: Json) -> tuple[Any, Any]:
    """Return mlx-lm's classes for a model, without its `sanitize`, which may look up weights by name."""
    model_class, args_class = _get_classes(config)
    return type(model_class.__name__, (model_class,), {"sanitize": lambda _, weights: weights}), args_class


def _lm_architecture(model: Any, config: Json) -> Architecture:
    """Pick the `Architecture` by the classes of the model and its layers, which several `model_type`s share."""
    if isinstance(model, qwen3_5.Model):
        return Qwen35Architecture(model, config)
    layers = QwenLayers(model)
    if layers.recurrent_layers or layers.attention_layers:
        return Qwen3NextArchitecture(model, config)
    return Architecture(model, config)


def _vlm_architecture(config: Json) -> type["VlmArchitecture"]:
    path = _VLM_ARCHITECTURES.get(config["model_type"], "vlm.VlmArchitecture")
    module, _, name = path.rpartition(".")
    try:
        architecture: type[VlmArchitecture] = getattr(import_module(f"{__package__}.{module}"), name)
    except ImportError as error:
        raise UserError(f"{one_line(error):.160}; it needs {how_to_install_vlm()}") from error
    return architecture

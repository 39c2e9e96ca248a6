"""Describes the settings and the models for a report, with no name that the user chose."""

import re
from pathlib import Path

import msgspec

from qmlxd.core.errors import UserError
from qmlxd.core.request import Json
from qmlxd.ctl.report.known_text import word
from qmlxd.models.config import read_json
from qmlxd.models.libraries import find_library
from qmlxd.models.locate import is_hub_name, locate, weight_bytes
from qmlxd.settings.settings import MODEL_SETTINGS, Settings, choices

_SET = "(set)"
_COMMON_HOSTS = ("0.0.0.0", "::", "::1", "localhost")
# Anybody else's name at the hub may be the user's own.
_PUBLISHERS = "mlx-community lmstudio-community unsloth Qwen HuggingFaceTB google meta-llama mistralai openai microsoft"
_PUBLIC_MODEL = re.compile(rf"(?:{_PUBLISHERS.replace(' ', '|')})/[\w.-]+", re.IGNORECASE)
_CONFIG_NUMBERS = (
    *("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
    *("max_position_embeddings", "sliding_window", "full_attention_interval", "kv_lora_rank", "num_experts"),
    *("num_local_experts", "n_routed_experts", "num_experts_per_tok", "bits", "group_size"),
)
_CONFIG_WORDS = ("bfloat16", "float16", "float32", "affine", "mxfp4", "mxfp8", "nvfp4")


def changed_settings(values: Json) -> Json:
    """Return the settings that differ from the defaults. Free text, such as a key or a path, only shows as set."""
    defaults = msgspec.json.decode(msgspec.json.encode(Settings()))
    changed = {
        name: _shown(name, values[name]) for name in defaults if values.get(name, defaults[name]) != defaults[name]
    }
    if "models" in changed:
        tables = [table["values"] for table in values["models"]]
        changed["models"] = [{word(name): _shown(name, value) for name, value in table.items()} for table in tables]
    return changed


def _shown(name: str, value: object) -> object:
    if name in MODEL_SETTINGS:
        return _model_name(str(value))
    is_known = value in choices(name) or (name == "host" and value in _COMMON_HOSTS)
    return value if is_known or isinstance(value, int | float) else _SET


def _model_name(model: str) -> str:
    if not is_hub_name(model):
        return "(a folder)"
    return model if _PUBLIC_MODEL.fullmatch(model) else "(another publisher's)"


def describe_model(model: str, folder: str | None) -> Json:
    """Give a model's config in brief. `folder` is where it is, if that is known."""
    about: Json = {"model": _model_name(model)}
    try:
        found = Path(folder) if folder else locate(model, download=False)
        about["weight_bytes"] = weight_bytes(found)
    except (UserError, OSError):
        return about | {"on_disk": False}
    config = read_json(found / "config.json")
    try:
        about["library"] = find_library(config)
        about["model_type"] = config["model_type"]
    except UserError:
        about["model_type"] = word(config.get("model_type"))
    about["vision"] = "vision_config" in config
    for part in (config, config.get("text_config"), config.get("quantization")):
        if isinstance(part, dict):
            about |= {name: part[name] for name in _CONFIG_NUMBERS if isinstance(part.get(name), int)}
            about |= {name: part[name] for name in ("dtype", "torch_dtype", "mode") if part.get(name) in _CONFIG_WORDS}
    return about

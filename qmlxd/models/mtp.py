"""Knows the MTP modules, or prediction heads, that are published apart from their models. It uses no network.

A model is matched by its name, in any quantisation, because Qwen3.6-27B and Qwen3.8-27B have the same shapes.
"""

import re
from pathlib import Path

from qmlxd.core.errors import UserError
from qmlxd.models.config import read_json
from qmlxd.models.locate import has_vocabulary, locate_mtp, mtp_files
from qmlxd.models.safetensors_header import read_header

_MODELS = ("Qwen3.5-4B", "Qwen3.5-9B", "Qwen3.6-27B", "Qwen3.6-35B-A3B", "Qwen3.8-27B")
_PUBLISHED = {model.lower(): f"mlx-community/{model}-MTP-4bit" for model in _MODELS}
_MODEL_NAME = re.compile("|".join(map(re.escape, _PUBLISHED)))


def published_mtp(model: str) -> str | None:
    """Name the MTP module that is published for a hub model or a folder, if one is known."""
    found = _MODEL_NAME.findall(model.lower())
    return _PUBLISHED[found[-1]] if found else None


def locate_published_mtp(model: str) -> Path | None:
    """Return the folder of a model's published MTP module, if it is on this disk."""
    mtp_name = published_mtp(model)
    try:
        return locate_mtp(mtp_name, download=False) if mtp_name else None
    except UserError:
        return None


def missing_mtp(model: str, folder: Path | None) -> str | None:
    """Name the MTP module to download for a model that has none. `folder` is the model's, if it is on this disk."""
    mtp_name = published_mtp(model)
    if not mtp_name or locate_published_mtp(model) or (folder and _holds_mtp(folder)):
        return None
    return mtp_name


def is_mtp(folder: Path) -> bool:
    """Recognise an MTP module, which is pulled like a model. One that names no architecture has no tokenizer."""
    model_type = read_json(folder / "config.json").get("model_type")
    return str(model_type).endswith("_mtp") if model_type else not has_vocabulary(folder)


def _holds_mtp(folder: Path) -> bool:
    files = (file for group in mtp_files(folder) for file in group)
    return any(name.endswith("pre_fc_norm_hidden.weight") for file in files for name in _tensor_names(file))


def _tensor_names(path: Path) -> list[str]:
    """List a safetensors file's tensors. One that cannot be read has none."""
    try:
        return list(read_header(path).tensors)
    except OSError:
        return []

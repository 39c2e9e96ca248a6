"""Reads a model's JSON files. It imports neither MLX nor the hub's library."""

import json
from pathlib import Path

from qmlxd.core.request import Json


def read_json(path: Path) -> Json:
    """Read an optional JSON object. A file that is missing or damaged counts as empty."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def text_config_of(config: Json) -> Json:
    """Return the language model's config, which a multimodal model nests under `text_config`."""
    return config | (config.get("text_config") or {})

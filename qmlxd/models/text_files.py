"""Reads what a model's tokenizer files say, without loading the tokenizer."""

from pathlib import Path

from qmlxd.core.errors import UserError
from qmlxd.models.config import read_json

_TEMPLATE_HOLDERS = ["tokenizer_config.json", "chat_template.json", "processor_config.json"]
_STANDARD_VOCABULARIES = ["tokenizer.json", "tokenizer.model", "vocab.json"]


def require_builtin_tokenizer(folder: Path) -> None:
    """Raise UserError if only the repository's own Python could read the vocabulary, as with Kimi's."""
    own_classes = read_json(folder / "tokenizer_config.json").get("auto_map")
    if own_classes and not any((folder / name).is_file() for name in _STANDARD_VOCABULARIES):
        raise UserError(
            "its tokenizer needs the repository's own code, and qmlxd runs no downloaded code; "
            "choose a conversion that has a tokenizer.json"
        )


def has_template(folder: Path) -> bool:
    """Whether the model has a Jinja template, or names one of mlx-lm's Python templates."""
    if (folder / "chat_template.jinja").is_file():
        return True
    holders = [read_json(folder / name) for name in _TEMPLATE_HOLDERS]
    return any(holder.get("chat_template") or holder.get("chat_template_type") for holder in holders)

"""Says whether a model generates, embeds or reranks, from its small files. It imports neither MLX nor transformers."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from qmlxd.core.pooling import ModelTask
from qmlxd.models.config import read_json

# None of these can generate, whether or not qmlxd can run it.
_ENCODER_TYPES = {"bert", "camembert", "distilbert", "modernbert", "mpnet", "nomic_bert", "roberta", "xlm-roberta"}
_HEADLESS = {"Qwen3Model", "Gemma3TextModel"}
_QWEN_NAME = re.compile(r"qwen3[-_ ]?(?:vl[-_ ]?)?(embedding|reranker)", re.IGNORECASE)
_BASE_MODEL = re.compile(r"^base_model:\s*(?:- )?(\S+)", re.MULTILINE)


class Module(NamedTuple):
    """One entry of sentence-transformers' `modules.json`."""

    kind: str  # the class's name, such as "Pooling"; with its package, unless that is sentence-transformers
    path: str  # of its files, within the model's folder


def task_of(folder: Path, name: str = "") -> ModelTask:
    """Return what the model in `folder` does. `name` is its name at the hub, for a folder that does not show it.

    mlx-lm's conversions of Qwen3-Embedding and Qwen3-Reranker have exactly a chat model's files, so a name decides:
    their own, or that of the original, which the conversion records in its model card.
    """
    config = read_json(folder / "config.json")
    listed = config.get("architectures")
    architectures = {str(each) for each in listed} if isinstance(listed, list) else set()
    model_type = str(config.get("model_type"))
    kinds = {module.kind for module in read_modules(folder)}
    saved_as = read_json(folder / "config_sentence_transformers.json").get("model_type")
    if saved_as == "CrossEncoder" or "LogitScore" in kinds:
        return "rerank"
    if kinds:
        return "embed"
    if any(each.endswith(("ForSequenceClassification", "ForRanking")) for each in architectures):
        return "rerank"
    if model_type.startswith("qwen3"):
        named = _QWEN_NAME.search(f"{name} {_folder_name(folder)} {_base_model(folder)}")
        if named:
            return "embed" if named[1].lower() == "embedding" else "rerank"
    if model_type in _ENCODER_TYPES or architectures & _HEADLESS or (folder / "1_Pooling").is_dir():
        return "embed"
    return "generate"


def read_modules(folder: Path) -> list[Module]:
    """List the modules of a sentence-transformers model, in the order that they run. Any other model has none."""
    try:
        entries = json.loads((folder / "modules.json").read_bytes())
        return [Module(_kind(entry["type"]), str(entry["path"])) for entry in entries]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []


def _kind(class_path: str) -> str:
    return class_path.rpartition(".")[2] if class_path.startswith("sentence_transformers.") else class_path


def _base_model(folder: Path) -> str:
    """Return the first `base_model` in the model card's front matter, or an empty string."""
    try:
        card = (folder / "README.md").read_text("utf-8-sig", errors="replace")
    except OSError:
        return ""
    found = _BASE_MODEL.search(card.partition("\n---")[0]) if card.startswith("---") else None
    return found[1] if found else ""


def _folder_name(folder: Path) -> str:
    """Return the folder's name, or the repository's for a snapshot in the hub's cache."""
    return folder.parent.parent.name if folder.parent.name == "snapshots" else folder.name

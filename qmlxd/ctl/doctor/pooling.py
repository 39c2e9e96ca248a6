"""Judges a model that embeds or reranks, by its small files."""

from pathlib import Path

from qmlxd.core.errors import UserError
from qmlxd.core.pooling import ModelTask
from qmlxd.core.units import format_bytes
from qmlxd.ctl.doctor import Finding
from qmlxd.ctl.doctor.probe import cannot_load
from qmlxd.models.names import TASK_WORDS
from qmlxd.models.pooling_config import read_pooling_config


def max_length(folder: Path, task: ModelTask, model: str) -> int:
    """Return the most tokens that a text may have. Raises UserError if the model cannot be served."""
    try:
        return read_pooling_config(folder, task).max_length
    except UserError as error:
        raise cannot_load(model, error) from error


def verdict(folder: Path, task: ModelTask, model: str, weight_bytes: int) -> Finding:
    """Describe the model, or raise as `max_length` does. Whether it fits depends on what runs beside it."""
    sizes = f"{format_bytes(weight_bytes)} of weights, and texts of up to {max_length(folder, task, model):,} tokens"
    return Finding("model", "ok", f"{model} is {TASK_WORDS[task]}: {sizes}")

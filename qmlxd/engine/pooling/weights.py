"""Opens a pooling model's weight files."""

from pathlib import Path
from typing import cast

import mlx.core as mx

from qmlxd.core.errors import UserError, one_line
from qmlxd.engine.loading.weights import Weights
from qmlxd.models.locate import WEIGHT_FILES


def open_weights(folder: Path, subfolder: str = "") -> Weights:
    """Return the tensors of a model or of one of its modules, still on disk. Raises UserError."""
    files = sorted((folder / subfolder).glob(WEIGHT_FILES))
    if not files:
        raise UserError(f"it has no {Path(subfolder, 'model.safetensors')}")
    weights: Weights = {}
    for file in files:
        try:
            weights |= cast(Weights, mx.load(file))
        except (RuntimeError, ValueError) as error:
            raise UserError(f"its {file.relative_to(folder)} cannot be read: {one_line(error)}") from error
    return weights

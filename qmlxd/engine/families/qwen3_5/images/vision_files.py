"""Reads a model folder's vision weights, and the image preprocessing that they expect."""

import re
from pathlib import Path
from typing import Annotated, Any

import mlx.core as mx
import msgspec
from msgspec import Meta, Struct, field

from qmlxd.core.images import Colour, ImageConfig
from qmlxd.core.request import Json
from qmlxd.engine.families.qwen3_5.images.vision import VisionConfig
from qmlxd.engine.loading.weights import Weights
from qmlxd.models.config import read_json
from qmlxd.models.locate import WEIGHT_FILES

_MARKERS = ("<|vision_start|>", "<|vision_end|>")
_PREFIXED = re.compile(r"(?:.*\.)?(?:vision_tower|visual)\.(.+)")
_Pixels = Annotated[int, Meta(ge=1)]
_Deviation = Annotated[float, Meta(gt=0)]


class _Size(Struct):
    """The limits of an image's size. Despite their names, both are areas."""

    shortest_edge: _Pixels = 2**16
    longest_edge: _Pixels = 2**24


class _Preprocessor(Struct):
    """The image processor's config. The defaults are Qwen3.5's, for a conversion that has left the file out."""

    size: _Size = field(default_factory=_Size)
    min_pixels: _Pixels | None = None
    max_pixels: _Pixels | None = None
    image_mean: Colour = (0.5, 0.5, 0.5)
    image_std: tuple[_Deviation, _Deviation, _Deviation] = (0.5, 0.5, 0.5)


def is_vision_weight(name: str) -> bool:
    """Whether a tensor of this name belongs to the vision tower."""
    return bool(_PREFIXED.fullmatch(name))


def has_vision_weights(file: Path) -> bool:
    """Whether a shard has any of the vision tower's weights. One that cannot be read may have."""
    try:
        arrays: Any = mx.load(str(file))
    except (ValueError, RuntimeError):
        return True
    return any(map(is_vision_weight, arrays))


def read_vision_weights(folder: Path) -> Weights:
    """Read the vision tower's weights lazily, without their prefix. Returns {} if there are none."""
    weights: Weights = {}
    for file in sorted(folder.glob(WEIGHT_FILES)):
        arrays: Any = mx.load(str(file))
        for name, array in arrays.items():
            if prefixed := _PREFIXED.fullmatch(name):
                weights[prefixed[1]] = array
    return weights


def read_image_config(folder: Path, config: VisionConfig, max_tokens: int) -> ImageConfig:
    """Read how images are to be scaled and normalised, with at most `max_tokens` an image."""
    given: Json = read_json(folder / "processor_config.json").get("image_processor") or {}
    given = given or read_json(folder / "preprocessor_config.json")
    set_fields = {name: value for name, value in given.items() if value is not None}
    preprocessor = msgspec.convert(set_fields, _Preprocessor, strict=False)
    side = config.patch_size * config.spatial_merge_size
    max_pixels = min(preprocessor.max_pixels or preprocessor.size.longest_edge, max_tokens * side**2)
    min_pixels = min(preprocessor.min_pixels or preprocessor.size.shortest_edge, max_pixels)
    max_pixels = max(max_pixels, side**2)
    return ImageConfig(side, min_pixels, max_pixels, preprocessor.image_mean, preprocessor.image_std, _MARKERS)

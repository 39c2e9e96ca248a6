"""Runs the vision tower one step at a time, and caches its outputs by image hash. Runs on the engine's thread.

Each step's weights are read when it first runs, and stay only in memory that the conversation has not reached. With no
such memory they are read again for each image, and freed step by step. The files may have been overwritten by then, so
they are checked before and after an image that reads from them.
"""

from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import msgspec
import numpy as np
import structlog

from qmlxd.core.errors import RequestError, one_line
from qmlxd.core.images import ImageGrid
from qmlxd.core.request import Json
from qmlxd.core.units import MiB, format_bytes
from qmlxd.engine import device
from qmlxd.engine.families.qwen3_5.images.vision import PatchGrid, VisionConfig, VisionModel, sanitize
from qmlxd.engine.families.qwen3_5.images.vision_files import has_vision_weights, read_image_config, read_vision_weights
from qmlxd.engine.loading.weights import Weights, WeightsError, load_weights, model_changed, parameter_bytes
from qmlxd.engine.memory.plan import MemoryPlan
from qmlxd.models.fingerprint import FileWatch
from qmlxd.models.locate import WEIGHT_FILES
from qmlxd.settings.settings import Settings

log = structlog.get_logger()
MAX_ENCODER_CACHE_BYTES = 128 * MiB  # ten screenshots on the 122B
_FILE_ERRORS = (ValueError, KeyError, AttributeError, OSError, RuntimeError, ZeroDivisionError)


class _EncodeState(NamedTuple):
    """An image's progress through the vision tower."""

    patches: PatchGrid
    num_steps_done: int
    values: mx.array  # the pixels, then each step's output, and at last the embeddings


class Qwen35VisionEncoder:
    """The vision tower with its encoder cache: the last 128 MiB of images, of any job. Weights load on first use."""

    def __init__(self, folder: Path, weights: Weights, config: VisionConfig, dtype: mx.Dtype, max_tokens: int) -> None:
        self.image_config = read_image_config(folder, config, max_tokens)
        self.files_changed = False  # any thread may read it
        self._folder = folder
        self._watch = FileWatch(_shards_in(folder))
        self._vision_files = set(filter(has_vision_weights, _shards_in(folder)))
        self._is_unchecked = False  # weights have been read since the files were last checked
        self._config = config
        # BLAS has no half precision, and float16 has too little range for a ViT's activations.
        self._dtype = mx.bfloat16 if device.on_gpu() and dtype != mx.float32 else mx.float32
        tower = self._build(weights)
        self.nbytes = parameter_bytes(tower) + MAX_ENCODER_CACHE_BYTES
        self._steps: list[Any] = tower.steps()  # None where the weights have been offloaded
        self._cache: OrderedDict[str, _EncodeState] = OrderedDict()  # by digest, the newest last
        self._loaded_steps: set[int] = set()  # the steps whose weights are in memory
        self._has_logged_offload = False

    def warn_if_images_may_not_fit(self, plan: MemoryPlan) -> None:
        """Warn unless the largest image fits in the memory that the full context leaves to compute in."""
        max_tokens = self.image_config.max_pixels // self.image_config.token_side**2
        needed = self._config.scratch_bytes(max_tokens, self._dtype)
        if needed > plan.scratch_bytes:
            log.warning("the largest images may not fit in memory; lower max_image_tokens", needs=format_bytes(needed))

    def add(self, image: ImageGrid, pixels: bytes) -> None:
        """Put an image's RGB pixels in the cache, ready for its first step."""
        config = self.image_config
        merge = self._config.spatial_merge_size
        pixel_values = mx.array(np.frombuffer(pixels, np.uint8)).reshape(-1, len(config.mean)) / 255
        normalised = (pixel_values - mx.array(config.mean)) / mx.array(config.deviation)
        patches = PatchGrid(image.rows * merge, image.columns * merge, merge)
        self._put(image, _EncodeState(patches, 0, normalised))

    def encode_step(self, image: ImageGrid) -> int | None:
        """Run an image's next step, if it has one. Returns the steps left, or None if it must be added first."""
        state = self._cache.get(image.digest)
        if state is None:
            return None
        if state.num_steps_done < len(self._steps):
            values = self._load_step(state.num_steps_done)(state.values, state.patches)
            mx.eval(values)
            if self._is_unchecked and state.num_steps_done + 1 == len(self._steps):
                self._check_files()
                self._is_unchecked = False
            state = _EncodeState(state.patches, state.num_steps_done + 1, values)
        self._put(image, state)
        return len(self._steps) - state.num_steps_done

    def embeddings(self, image: ImageGrid) -> mx.array:
        """Return a fully encoded image, as [tokens, hidden size]."""
        state = self._cache[image.digest]
        assert state.num_steps_done == len(self._steps), "the image is not fully encoded"
        return state.values

    def offload(self, position: int) -> None:
        """Free the weights, and all but the last two images, for a conversation that has reached `position`."""
        if not self._loaded_steps:
            return
        while self._loaded_steps:
            self._steps[self._loaded_steps.pop()] = None
        while len(self._cache) > 2:
            self._cache.popitem(last=False)
        if not self._has_logged_offload:
            self._has_logged_offload = True
            log.info(
                "a long conversation needs the vision tower's memory; it is read again for each image",
                tokens=position,
                tower=format_bytes(self.nbytes),
            )

    def clear_cache(self) -> None:
        self._cache.clear()

    def _check_files(self) -> None:
        """Fail the request if the tower on disk is no longer this model's. A file that has gone changes nothing."""
        files = [file for file in _shards_in(self._folder) if file in self._vision_files or has_vision_weights(file)]
        self.files_changed = self.files_changed or any(map(self._watch.has_changed, files))
        if self.files_changed:
            raise model_changed()

    def _load_step(self, index: int) -> Any:
        """Return one of the tower's steps, and reopen its weights if they were offloaded."""
        if index not in self._loaded_steps and not self._is_unchecked:
            self._check_files()
            self._is_unchecked = True
        if self._steps[index] is None:
            try:
                lazy_steps = self._build(read_vision_weights(self._folder)).steps()
            except (WeightsError, *_FILE_ERRORS) as error:
                message = f"the vision tower is no longer in the model's folder: {one_line(error):.200}"
                raise RequestError(message, status=500) from error
            self._steps = [step or fresh for step, fresh in zip(self._steps, lazy_steps, strict=True)]
        self._loaded_steps.add(index)
        return self._steps[index]

    def _build(self, weights: Weights) -> VisionModel:
        tower = VisionModel(self._config)
        load_weights(tower, sanitize(weights), self._dtype)
        return tower

    def _put(self, image: ImageGrid, state: _EncodeState) -> None:
        """Cache an image's state, and evict the least recently used. The newest stays, whatever its size."""
        cache = self._cache
        cache[image.digest] = state
        cache.move_to_end(image.digest)
        while len(cache) > 1 and sum(each.values.nbytes for each in cache.values()) > MAX_ENCODER_CACHE_BYTES:
            cache.popitem(last=False)


def _shards_in(folder: Path) -> list[Path]:
    return [file for file in folder.glob(WEIGHT_FILES) if file.exists()]


def open_qwen3_5_encoder(
    folder: Path, settings: Settings, config: Json, hidden_size: int, dtype: mx.Dtype
) -> Qwen35VisionEncoder | str:
    """Implement `Architecture.open_vision_encoder`. The weights decide whether there is a tower, not the config."""
    try:
        weights = read_vision_weights(folder)
        if not weights:
            return "its weights hold no vision tower"
        vision_config = _vision_config(config, hidden_size)
        return Qwen35VisionEncoder(folder, weights, vision_config, dtype, settings.max_image_tokens)
    except _FILE_ERRORS as error:
        raise WeightsError(f"cannot be read: {one_line(error):.200}") from error


def _vision_config(config: Json, hidden_size: int) -> VisionConfig:
    """Read `vision_config`. Raises WeightsError if the tower is not Qwen3.5's, or does not fit the model."""
    tower = msgspec.convert(config.get("vision_config") or {}, VisionConfig)
    if tower.deepstack_visual_indexes:
        raise WeightsError("is of another architecture: it has `deepstack_visual_indexes`")
    if tower.out_hidden_size != hidden_size:
        raise WeightsError(f"does not match the model: it writes {tower.out_hidden_size} values, not {hidden_size}")
    if tower.hidden_size % (4 * tower.num_heads):
        raise WeightsError(f"cannot have {tower.num_heads} heads")
    return tower

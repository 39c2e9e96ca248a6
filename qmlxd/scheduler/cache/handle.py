"""The worker's handle on one of the engine's caches, through which the store saves and restores it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile

from qmlxd.core.images import ImageGrid, ImageSpan
from qmlxd.core.request import Sampling
from qmlxd.core.tensors import SEGMENT_TOKENS, Bytes, CacheCopy, Tensor, TensorSpec
from qmlxd.core.tokens import TokenConstraint, Tokens
from qmlxd.engine.protocol import CacheId, Engine, Exported, ForwardItem, Sample, SampleItem, only
from qmlxd.store.types import CacheWriter, Extent, Restored
from qmlxd.util.steps import Steps, finish

_STAGED_RANGE_TOKENS = 2 * SEGMENT_TOKENS  # at a time, for KV that is restored through buffers of its own
_Fill = Callable[[CacheWriter], Steps[Restored]]


class CacheHandle:
    """Runs the engine's commands on one cache, and tracks its position. It is the store's `CacheReader`.

    Only the worker's thread may use one. Whoever holds it last must call `free`.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._id = engine.new_cache()
        self._quantizes_kv = engine.describe().quantizes_kv
        self._reset()

    def _reset(self) -> None:
        self.position = 0  # how many tokens it has seen
        self.num_dequantized = 0  # KV up to here was dequantised
        # The segments whose very bytes it holds, and up to where: a restore need not read those. Equal tokens would not
        # do. Another job's KV for them may be rounded otherwise, and a reply would depend on who ran before it.
        self._held_segments: dict[str, int] = {}

    @property
    def id(self) -> CacheId:
        return self._id

    @property
    def held_segments(self) -> Mapping[str, int]:
        """The segments that a restore need not read. The mapping follows later saves, and any thread may look it up."""
        return self._held_segments

    def free(self) -> None:
        self._engine.free(self._id)

    def empty(self) -> None:
        """Empty the cache, and keep its buffers."""
        self._engine.empty(self._id)
        self._reset()

    def clear(self) -> None:
        """Empty the cache, and give it new buffers."""
        self.free()
        self._id = self._engine.new_cache()
        self._reset()

    def place_images(self, spans: list[ImageSpan]) -> None:
        self._engine.place_images(self._id, spans)

    def encode_step(self, grid: ImageGrid) -> int | None:
        """Run one block of the vision encoder. Returns how many are left, or None if it needs the image's pixels."""
        return self._engine.encode_step(grid, self._id)

    def prefill(self, tokens: Tokens, prompt_length: int, logits: bool) -> None:
        self._engine.prefill(self._id, tokens.tolist(), prompt_length, logits)
        self.position += len(tokens)

    def start_sampling(self, sampling: Sampling, logprobs: int | None, generated: Tokens) -> None:
        self._engine.start_sampling(self._id, sampling, logprobs, generated.tolist())

    def sample(self, constraint: TokenConstraint, feed: bool) -> Sample | None:
        """Run `sample_together` on this cache alone, and raise its error."""
        return only(self.sample_together([(self, constraint, feed)]))

    def forward(self, token: int, draft: list[int], mtp_depth: int) -> int:
        """Run `forward_together` on this cache alone, and raise its error."""
        return only(self.forward_together([(self, token, draft, mtp_depth)]))

    @staticmethod
    def sample_together(steps: list[tuple["CacheHandle", TokenConstraint, bool]]) -> list[Sample | Exception | None]:
        """Run `Engine.sample` on each cache, with its constraint and its `feed`."""
        items = [SampleItem(cache._id, constraint, feed) for cache, constraint, feed in steps]
        samples = steps[0][0]._engine.sample(items) if steps else []
        for (cache, _, feed), sample in zip(steps, samples, strict=True):
            if not isinstance(sample, Exception) and (feed or (sample and sample.drafted)):
                cache.position += 1
        return samples

    @staticmethod
    def forward_together(steps: list[tuple["CacheHandle", int, list[int], int]]) -> list[int | Exception]:
        """Run `Engine.forward` on each cache, with its token, its draft and its MTP depth.

        Draft tokens count towards a cache's position only as they are accepted.
        """
        items = [ForwardItem(cache._id, token, draft, mtp_depth) for cache, token, draft, mtp_depth in steps]
        results = steps[0][0]._engine.forward(items) if steps else []
        for (cache, *_), result in zip(steps, results, strict=True):
            if not isinstance(result, Exception):
                cache.position += 1
        return results

    def roll_back_draft(self) -> None:
        self._engine.roll_back_draft(self._id)

    def copy_kv(self, start: int, end: int) -> CacheCopy | None:
        return self._collect(self._engine.export_kv(self._id, start, end))

    def copy_state(self) -> CacheCopy | None:
        return self._collect(self._engine.export_state(self._id))

    def record_saved(self, extent: Extent) -> None:
        if not self._quantizes_kv:
            self._held_segments[extent.segment] = extent.end

    def restore(self, position: int, prompt_length: int, fill: _Fill) -> Restored:
        """Do all of `restore_in_steps` now."""
        return finish(self.restore_in_steps(position, prompt_length, fill))

    def restore_in_steps(self, position: int, prompt_length: int, fill: _Fill) -> Steps[Restored]:
        """Have `fill` restore the cache to `position`, over what it holds. A failure or a cancel leaves it empty."""
        writer = _RestoreTarget(self._engine, self._id, self._held_segments, position, prompt_length)
        self._reset()
        try:
            restored = yield from fill(writer)
            if restored is Restored.WHOLE:
                self._engine.finish_restore(self._id)
                self.position = position
                self.num_dequantized = position if self._quantizes_kv else 0
                self._held_segments = dict(writer.extents)
            return restored
        finally:
            if not self.position:
                self.clear()  # a read that has stalled may yet write to the old buffers

    def rewind(self, position: int, prompt_length: int) -> None:
        """Drop the tokens from `position` on, as a restore that reads nothing. The model must have no state."""

        def keep_own_kv(writer: CacheWriter) -> Steps[Restored]:
            self._engine.begin_restore(self._id, position, prompt_length, position)
            yield from ()
            return Restored.WHOLE

        self.restore(position, prompt_length, keep_own_kv)

    def _collect(self, exported: Exported | None) -> CacheCopy | None:
        if exported is None:
            return None
        read = self._engine.read
        tensors = [Tensor(spec.name, spec.dtype, spec.shape, read(buffer)) for spec, buffer in exported.tensors]
        return CacheCopy(tensors, exported.scalars)


@dataclass
class _RestoreTarget:
    """Lends a cache's buffers to the store during one restore, as its `CacheWriter`."""

    engine: Engine
    cache: CacheId
    held_segments: dict[str, int]
    position: int
    prompt_length: int
    extents: list[Extent] = field(default_factory=list)

    @property
    def max_range_tokens(self) -> int:
        model_info = self.engine.describe()
        return _STAGED_RANGE_TOKENS if model_info.quantizes_kv or model_info.stages_restores else self.position

    def begin(self, extents: list[Extent]) -> int:
        self.extents = extents
        shared = list(takewhile(lambda extent: self.held_segments.get(extent.segment, 0) >= extent.end, extents))
        num_kept = shared[-1].end if shared else 0
        self.engine.begin_restore(self.cache, self.position, self.prompt_length, num_kept)
        return len(shared)

    def allocate_step(self) -> bool:
        return self.engine.allocate_step(self.cache)

    def open_kv(self, start: int, end: int) -> list[Bytes]:
        return [self.engine.view(buffer) for buffer in self.engine.open_kv(self.cache, start, end)]

    def close_kv(self, start: int) -> None:
        self.engine.close_kv(self.cache, start)

    def state(self, tensors: list[TensorSpec], scalars: str) -> list[Bytes] | None:
        buffers = self.engine.allocate_state(self.cache, tensors, scalars)
        if buffers is None:
            return None
        return [self.engine.view(buffer) for buffer in buffers]

"""The engine that runs MLX in this process. `protocol.py` says what each command does, and which thread may call it."""

import itertools
from pathlib import Path

import mlx.core as mx
import numpy as np

from qmlxd.core.images import ImageGrid, ImageSpan
from qmlxd.core.request import Sampling
from qmlxd.core.tensors import Bytes, CacheCopy, TensorSpec
from qmlxd.engine import batch, device
from qmlxd.engine.architecture import Architecture
from qmlxd.engine.buffers import BufferTable
from qmlxd.engine.decoding import DecodeState, PendingLogits
from qmlxd.engine.device import on_device
from qmlxd.engine.kv import fingerprint
from qmlxd.engine.kv.cache import MemoryShare, SequenceCache, arrays_in
from qmlxd.engine.kv.restore import CacheLoader
from qmlxd.engine.kv.spec import KVCacheSpec
from qmlxd.engine.loading.model import open_model
from qmlxd.engine.loading.parallel import Shard
from qmlxd.engine.memory import profile
from qmlxd.engine.memory.arbiter import MemoryArbiter
from qmlxd.engine.memory.plan import MemoryPlan
from qmlxd.engine.mtp.cache import MTPCache
from qmlxd.engine.protocol import (
    BufferId,
    CacheId,
    Exported,
    ForwardItem,
    LatencyProfile,
    MemoryUse,
    ModelInfo,
    NumericsProbe,
    Sample,
    SampleItem,
)
from qmlxd.engine.sampler import Sampler
from qmlxd.settings.settings import Settings


class MlxEngine:
    """Implements `Engine` for a whole model, or for one rank's shard. It reads only shapes until `load`."""

    def __init__(self, folder: Path, settings: Settings, shard: Shard | None = None) -> None:
        opened = open_model(folder, settings, shard)
        self.model = opened.architecture.model
        self._architecture = opened.architecture
        self._runner = opened.runner
        self._mtp = opened.mtp
        self._encoder = opened.vision_encoder
        self._model_info = opened.info
        self._lent_bytes = 0
        self._kv_spec = opened.kv_spec
        self._arbiter = MemoryArbiter(opened.mtp, opened.vision_encoder)
        self._is_sharded = shard is not None
        self._wires_weights = settings.wired_limit
        self._buffers = BufferTable()
        self._cache_ids = itertools.count()
        self._caches: dict[CacheId, SequenceCache] = {}
        self._prefill_logits: dict[CacheId, PendingLogits] = {}  # from the last chunk until `start_sampling`
        self._decode_states: dict[CacheId, DecodeState] = {}
        self._loaders: dict[CacheId, CacheLoader] = {}  # while a restore is under way

    # The model

    def describe(self) -> ModelInfo:
        return self._model_info

    @on_device
    def load_weights(self) -> None:
        """Read the weights, which is the part of `load` that needs no other rank."""
        device.limit_buffer_cache(self._model_info.plan.pool_bytes)
        self._architecture.fuse_projections()
        mx.clear_cache()  # frees the unfused weights
        for weight in arrays_in(self.model.parameters()):
            mx.eval(weight)  # one at a time, since a shard is cut from the whole tensor
            if self._is_sharded:
                mx.clear_cache()  # frees the whole tensor
        device.check_in_place()

    @on_device
    def load(self) -> NumericsProbe:
        plan = self._model_info.plan
        self.load_weights()
        probe = _numerics_probe(self._architecture, self._kv_spec)
        if self._wires_weights and device.on_gpu():
            device.wire(plan.wired_bytes)
        if self._mtp and plan.fits_mtp(0):
            self._mtp.load()  # after the wiring, since it may be offloaded
        if self._encoder:
            self._encoder.warn_if_images_may_not_fit(plan)
        return probe

    @on_device
    def unload(self) -> None:
        for cache in list(self._caches):
            self.free(cache)
        if self._wires_weights and device.on_gpu():
            device.wire(0)
        self.model.clear()  # a module is a dict of its layers
        del self._runner, self._arbiter
        self._architecture = Architecture(self.model, {})  # a family's own holds layers too
        self._mtp = None
        self._encoder = None
        device.release()

    def memory(self) -> MemoryUse:
        return device.memory()

    def files_changed(self) -> bool:
        encoder = self._encoder  # `unload` may clear it meanwhile
        return self._architecture.files_changed or (encoder is not None and encoder.files_changed)

    @on_device
    def release(self) -> None:
        if self._encoder:
            self._encoder.clear_cache()
        device.release()

    # Computing

    def new_cache(self) -> CacheId:
        cache = CacheId(next(self._cache_ids))
        self._caches[cache] = self._new_sequence()
        return cache

    def _new_sequence(self) -> SequenceCache:
        mtp = MTPCache(self._mtp) if self._mtp else None
        return SequenceCache(self._architecture.make_cache(), self._kv_spec, mtp)

    def free(self, cache: CacheId) -> None:
        del self._caches[cache]
        self._prefill_logits.pop(cache, None)
        self._decode_states.pop(cache, None)
        self._loaders.pop(cache, None)

    @on_device
    def empty(self, cache: CacheId) -> None:
        self._keep_only_buffers(cache)
        self._arbiter.shrink_to_share(self._caches[cache])

    def _keep_only_buffers(self, cache: CacheId) -> None:
        mx.synchronize()  # its last forward pass may still be running
        emptied = self._new_sequence()
        emptied.take_buffers(self._caches[cache])
        self.free(cache)  # the state's memory goes to MLX's buffer cache, where the next state finds it
        self._caches[cache] = emptied

    @on_device
    def share_memory(self, lengths: dict[CacheId, int]) -> None:
        for cache, sequence in self._caches.items():
            neighbours = [length for other, length in lengths.items() if other != cache]
            sequence.share = MemoryShare(lengths[cache], neighbours) if cache in lengths else None
            if cache not in self._loaders:  # other threads are writing to those buffers
                self._arbiter.shrink_to_share(sequence)

    @on_device
    def lend_memory(self, num_bytes: int) -> None:
        self._lent_bytes = num_bytes
        device.release()

    @property
    def _plan(self) -> MemoryPlan:
        plan = self._model_info.plan
        return plan.beside_sidecar(self._lent_bytes) if self._lent_bytes else plan

    @on_device
    def prefill(self, cache: CacheId, tokens: list[int], prompt_length: int, logits: bool) -> None:
        sequence = self._caches[cache]
        self._decode_states.pop(cache, None)
        max_score_bytes = self._arbiter.make_room_to_prefill(self._plan, sequence, len(tokens), prompt_length)
        chunk = mx.array(tokens, mx.uint32)
        image_embeddings = self._encoder.embeddings if self._encoder else None
        output = self._runner.prefill(sequence, chunk, image_embeddings, max_score_bytes, logits)
        if logits:
            self._prefill_logits[cache] = PendingLogits(output, chunk, row=len(tokens) - 1)
            mx.async_eval(output.logits)
        else:
            mx.eval(sequence.arrays())

    def start_sampling(self, cache: CacheId, sampling: Sampling, logprobs: int | None, generated: list[int]) -> None:
        sampler = Sampler(sampling, logprobs, generated)
        logits = self._prefill_logits.pop(cache, None)
        self._decode_states[cache] = DecodeState(self._caches[cache], sampler, logits)

    @on_device
    def sample(self, items: list[SampleItem]) -> list[Sample | Exception | None]:
        return batch.sample(self._runner, self._ready_to_decode, items)

    @on_device
    def forward(self, items: list[ForwardItem]) -> list[int | Exception]:
        return batch.forward(self._runner, self._decode_states.__getitem__, items)

    @on_device
    def roll_back_draft(self, cache: CacheId) -> None:
        self._decode_states[cache].rollback()

    def _ready_to_decode(self, cache: CacheId) -> DecodeState:
        self._arbiter.make_room_to_decode(self._plan, self._caches[cache])
        return self._decode_states[cache]

    # A cluster's workers get these in place of `sample`. Only rank 0 samples, so rounding cannot make ranks disagree.

    @on_device
    def accept_token(self, cache: CacheId, token: int) -> None:
        """Follow a `sample` without `feed`, in which rank 0 sampled `token`."""
        self._ready_to_decode(cache).accept(token)

    @on_device
    def feed_broadcast_token(self, cache: CacheId) -> None:
        """Follow a `sample` with `feed`. The token comes through a collective, since nobody has read it yet."""
        batch.forward_broadcast_token(self._runner, self._ready_to_decode(cache))

    # Profiling

    def estimate_latency(self) -> LatencyProfile:
        return profile.estimate(self._model_info.plan)

    @on_device
    def time_attention(self, num_tokens: int) -> float:
        num_query_heads = self._model_info.plan.dims.num_query_heads
        return profile.time_attention(num_tokens, self._kv_spec, num_query_heads, self._architecture)

    @on_device
    def time_mtp(self) -> float:
        assert self._mtp, "this model has no MTP module"
        return profile.time_mtp(self._mtp)

    @on_device
    def synchronize(self) -> None:
        mx.synchronize()

    # Images

    def place_images(self, cache: CacheId, spans: list[ImageSpan]) -> None:
        self._caches[cache].images = spans

    @on_device
    def add_image(self, image: ImageGrid, pixels: bytes) -> None:
        assert self._encoder, "this model has no vision encoder"
        self._encoder.add(image, pixels)

    @on_device
    def encode_step(self, image: ImageGrid, cache: CacheId) -> int | None:
        assert self._encoder, "this model has no vision encoder"
        self._arbiter.make_room_to_encode(self._plan, self._caches[cache], image.tokens)
        return self._encoder.encode_step(image)

    # Saving

    @on_device
    def export_kv(self, cache: CacheId, start: int, end: int) -> Exported | None:
        return self._export(self._caches[cache].copy_kv(start, end))

    @on_device
    def export_state(self, cache: CacheId) -> Exported | None:
        return self._export(self._caches[cache].copy_state())

    def read(self, buffer: BufferId) -> Bytes:
        return self._buffers.pop(buffer)

    def _export(self, copy: CacheCopy | None) -> Exported | None:
        if copy is None:
            return None
        return Exported([(tensor.spec, self._buffers.add(tensor.data)) for tensor in copy.tensors], copy.scalars)

    # Restoring

    @on_device
    def begin_restore(self, cache: CacheId, position: int, prompt_length: int, num_kept: int) -> None:
        self._keep_only_buffers(cache)
        sequence = self._caches[cache]
        allocation = self._arbiter.make_room_to_restore(self._plan, sequence, position, prompt_length, num_kept)
        self._loaders[cache] = CacheLoader(sequence, position, num_kept, allocation)

    @on_device
    def allocate_step(self, cache: CacheId) -> bool:
        return self._loaders[cache].allocate_step()

    @on_device
    def open_kv(self, cache: CacheId, start: int, end: int) -> list[BufferId]:
        return [self._buffers.add(view) for view in self._loaders[cache].open_kv(start, end)]

    @on_device
    def close_kv(self, cache: CacheId, start: int) -> None:
        self._loaders[cache].close_kv(start)

    @on_device
    def allocate_state(self, cache: CacheId, tensors: list[TensorSpec], scalars: str) -> list[BufferId] | None:
        views = self._loaders[cache].allocate_state(tensors, scalars)
        return None if views is None else [self._buffers.add(view) for view in views]

    def view(self, buffer: BufferId) -> Bytes:
        return self._buffers.pop(buffer)

    @on_device
    def finish_restore(self, cache: CacheId) -> None:
        self._loaders.pop(cache).finish()


def _numerics_probe(architecture: Architecture, kv_spec: KVCacheSpec) -> NumericsProbe:
    """Sample each floating-point array of a cache that has seen the fingerprint's tokens."""
    layers, _ = architecture.trace(fingerprint.TOKENS)
    arrays = SequenceCache(layers, kv_spec).arrays()
    mx.eval(arrays)
    probe = []
    for array in arrays:
        if array.size and mx.issubdtype(array.dtype, mx.floating):
            unpadded = array[:, :, : len(fingerprint.TOKENS)] if array.ndim == 4 else array
            probe.append(fingerprint.sample(np.array(unpadded.astype(mx.float32))))
    return probe

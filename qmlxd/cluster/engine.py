"""The engine of a whole cluster, on rank 0. `engine/protocol.py` says what each command does, and who may call it.

Each command is sent to the workers, and then run on this rank's own shard. Calls that start a forward pass are not
answered, so decoding never waits for the socket. Rank 0 alone samples, and runs the vision encoder. A checkpoint holds
every rank's slice, with the rank before each tensor's name.
"""

import itertools
from pathlib import Path
from typing import ParamSpec, TypeVar

import msgspec
from msgspec.structs import replace

from qmlxd.cluster.identity import identity_of, require_same_identity
from qmlxd.cluster.link import Shape, allocate
from qmlxd.cluster.model_info import combine
from qmlxd.cluster.rpc import RpcMethod, WorkerClient, WorkerGroup, WorkerRPC
from qmlxd.core.images import ImageGrid, ImageSpan
from qmlxd.core.request import Sampling
from qmlxd.core.tensors import Bytes, TensorSpec
from qmlxd.engine import device
from qmlxd.engine.buffers import BufferTable
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.loading.parallel import Shard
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
    only,
)
from qmlxd.settings.settings import Settings

P = ParamSpec("P")
T = TypeVar("T")
_Staged = list[list[Bytes]]  # for each worker, the buffers that the store fills before they are sent to it


class ClusterEngine:
    """Implements `Engine` with one `MlxEngine` on each rank."""

    # A GPU stays busy if the next forward pass starts before its token is read, which takes one more collective.
    # On a CPU, the threads that spin in that collective take the cores from the pass.
    feeds_ahead = device.on_gpu()

    def __init__(self, shard: Shard, workers: WorkerGroup, hash_cache: Path, folder: Path, settings: Settings) -> None:
        """Open the model on every rank. Raises UserError if a rank differs, or if the model cannot be split."""
        self._shard = shard
        self._workers = workers
        identity = identity_of(folder, settings, hash_cache)
        with workers.fatal_on_error():
            identities = workers.call(WorkerRPC.identify)()
        require_same_identity(identity, identities)
        self._local = MlxEngine(folder, settings, shard)
        with workers.fatal_on_error():
            self.shard_infos = [self._local.describe(), *workers.call(WorkerRPC.open)()]
        self._model_info = combine(shard.mode, self.shard_infos)
        self._buffers = BufferTable()
        self._staged_kv: dict[CacheId, dict[int, _Staged]] = {}  # by the start of each open range
        self._staged_state: dict[CacheId, _Staged] = {}

    def _cast_and_run(self, method: RpcMethod[P, T], *arguments: P.args, **options: P.kwargs) -> T:
        """Run a command on every rank. Returns this rank's result, and waits for no other."""
        with self._workers.fatal_on_error():
            self._workers.cast(method, *arguments, **options)
            result: T = getattr(self._local, method.__name__)(*arguments)
            return result

    def _call_and_run(self, method: RpcMethod[P, T], *arguments: P.args, **options: P.kwargs) -> list[T]:
        """Run a command on every rank, and return each rank's result."""
        with self._workers.fatal_on_error():
            wait = self._workers.call(method, *arguments, **options)
            return [getattr(self._local, method.__name__)(*arguments), *wait()]

    # The model

    def describe(self) -> ModelInfo:
        return self._model_info

    def load(self) -> NumericsProbe:
        self._call_and_run(WorkerRPC.load_weights)  # first, since Metal kills a command that waits long for a rank
        return [samples for probe in self._call_and_run(WorkerRPC.load) for samples in probe]

    def unload(self) -> None:
        self._call_and_run(WorkerRPC.unload)

    def memory(self) -> MemoryUse:
        return self._local.memory()

    def files_changed(self) -> bool:
        return self._local.files_changed()

    def release(self) -> None:
        self._cast_and_run(WorkerRPC.release)

    # Computing

    def new_cache(self) -> CacheId:
        return self._cast_and_run(WorkerRPC.new_cache)  # every rank numbers its caches alike

    def free(self, cache: CacheId) -> None:
        self._staged_kv.pop(cache, None)
        self._staged_state.pop(cache, None)
        self._cast_and_run(WorkerRPC.free, cache)

    def empty(self, cache: CacheId) -> None:
        self._cast_and_run(WorkerRPC.empty, cache)

    def share_memory(self, lengths: dict[CacheId, int]) -> None:
        self._cast_and_run(WorkerRPC.share_memory, lengths)

    def lend_memory(self, num_bytes: int) -> None:
        self._local.lend_memory(num_bytes)  # the sidecar runs on this machine alone

    def prefill(self, cache: CacheId, tokens: list[int], prompt_length: int, logits: bool) -> None:
        self._cast_and_run(WorkerRPC.prefill, cache, tokens, prompt_length, logits)

    def start_sampling(self, cache: CacheId, sampling: Sampling, logprobs: int | None, generated: list[int]) -> None:
        self._local.start_sampling(cache, sampling, logprobs, generated)
        with self._workers.fatal_on_error():
            self._workers.cast(WorkerRPC.start_sampling, cache, Sampling(), None, [])  # they sample nothing

    def sample(self, items: list[SampleItem]) -> list[Sample | Exception | None]:
        return [device.attempt(self._sample, item) for item in items]

    def _sample(self, item: SampleItem) -> Sample | None:
        if item.feed and self.feeds_ahead:
            with self._workers.fatal_on_error():
                self._workers.cast(WorkerRPC.feed_broadcast_token, item.cache)
                return only(self._local.sample([item]))
        # An error in sampling fails only the request, but MLX's RuntimeError may come from a collective.
        with self._workers.fatal_on_error(errors=(RuntimeError, OSError)):
            sample = only(self._local.sample([replace(item, feed=False)]))
            if sample and not item.feed:
                self._workers.cast(WorkerRPC.accept_token, item.cache, sample.token)
        if item.feed:
            self._forward(ForwardItem(item.cache, sample.token if sample else 0))
        return sample

    def forward(self, items: list[ForwardItem]) -> list[int | Exception]:
        return [self._forward(item) for item in items]

    def _forward(self, item: ForwardItem) -> int:
        with self._workers.fatal_on_error():
            self._workers.cast(WorkerRPC.forward, [item])
            return only(self._local.forward([item]))

    def roll_back_draft(self, cache: CacheId) -> None:
        self._cast_and_run(WorkerRPC.roll_back_draft, cache)

    # Profiling

    def estimate_latency(self) -> LatencyProfile:
        return self._local.estimate_latency()

    def time_attention(self, num_tokens: int) -> float:
        """Time this rank's layers, and in a pipeline multiply by the number of stages."""
        num_stages = self._shard.size if self._shard.mode == "pipeline" else 1
        return num_stages * self._local.time_attention(num_tokens)

    def time_mtp(self) -> float:
        return self._local.time_mtp()

    def synchronize(self) -> None:
        with self._workers.fatal_on_error():
            self._local.synchronize()

    # Images

    def place_images(self, cache: CacheId, spans: list[ImageSpan]) -> None:
        self._cast_and_run(WorkerRPC.place_images, cache, spans)

    def add_image(self, image: ImageGrid, pixels: bytes) -> None:
        self._local.add_image(image, pixels)

    def encode_step(self, image: ImageGrid, cache: CacheId) -> int | None:
        return self._local.encode_step(image, cache)

    # Saving

    def export_kv(self, cache: CacheId, start: int, end: int) -> Exported | None:
        return self._gather(self._call_and_run(WorkerRPC.export_kv, cache, start, end))

    def export_state(self, cache: CacheId) -> Exported | None:
        return self._gather(self._call_and_run(WorkerRPC.export_state, cache))

    def read(self, buffer: BufferId) -> Bytes:
        return self._buffers.pop(buffer)

    def _gather(self, exports: list[Exported | None]) -> Exported | None:
        """Join the ranks' exports into one. Every buffer is read, even if another rank's values are not finite."""
        local, *remote = ([buffer for _, buffer in export.tensors] if export else [] for export in exports)
        arrays = [self._local.read(buffer) for buffer in local]
        with self._workers.fatal_on_error():
            for client, buffers in zip(self._workers.clients, remote, strict=True):
                arrays += _fetch(client, buffers)
        finite = [export for export in exports if export]
        if len(finite) < len(exports):
            return None
        specs = []
        for rank, export in enumerate(finite):
            specs += [replace(spec, name=f"{rank}/{spec.name}") for spec, _ in export.tensors]
        scalars = msgspec.json.encode([export.scalars for export in finite]).decode() if finite[0].scalars else ""
        return Exported(list(zip(specs, map(self._buffers.add, arrays), strict=True)), scalars)

    # Restoring

    def begin_restore(self, cache: CacheId, position: int, prompt_length: int, num_kept: int) -> None:
        self._cast_and_run(WorkerRPC.begin_restore, cache, position, prompt_length, num_kept)

    def allocate_step(self, cache: CacheId) -> bool:
        return True  # nothing runs in between, and ranks may need different numbers of steps

    def open_kv(self, cache: CacheId, start: int, end: int) -> list[BufferId]:
        with self._workers.fatal_on_error():
            wait = self._workers.call(WorkerRPC.expect_kv, cache, start, end)
            local = self._local.open_kv(cache, start, end)
            staged = [allocate(shapes) for shapes in wait()]
        self._staged_kv.setdefault(cache, {})[start] = staged
        return self._add_buffers(local, staged)

    def close_kv(self, cache: CacheId, start: int) -> None:
        with self._workers.fatal_on_error():
            for client, arrays in zip(self._workers.clients, self._staged_kv[cache].pop(start), strict=True):
                client.cast(WorkerRPC.receive_kv, cache, start)
                client.link.send_arrays(arrays)
            self._local.close_kv(cache, start)

    def allocate_state(self, cache: CacheId, tensors: list[TensorSpec], scalars: str) -> list[BufferId] | None:
        slices = _split_state(tensors, scalars, self._shard.size)
        if slices is None:
            return None
        local_slice, *remote_slices = slices
        with self._workers.fatal_on_error():
            pending = []
            for client, remote_slice in zip(self._workers.clients, remote_slices, strict=True):
                pending.append(client.call(WorkerRPC.expect_state, cache, *remote_slice))
            local = self._local.allocate_state(cache, *local_slice)
            staged = []
            for wait in pending:
                shapes = wait()
                if shapes is not None:
                    staged.append(allocate(shapes))
        buffers = self._add_buffers(local or [], staged)
        if local is None or len(staged) < len(remote_slices):
            for buffer in buffers:
                self._buffers.pop(buffer)
            return None
        self._staged_state[cache] = staged
        return buffers

    def view(self, buffer: BufferId) -> Bytes:
        return self._buffers.pop(buffer)

    def finish_restore(self, cache: CacheId) -> None:
        """Send the state, and wait for every rank: one that lacked its slice would give wrong logits and no error."""
        with self._workers.fatal_on_error():
            for client, arrays in zip(self._workers.clients, self._staged_state.pop(cache, []), strict=False):
                client.cast(WorkerRPC.receive_state, cache)
                client.link.send_arrays(arrays)
        self._call_and_run(WorkerRPC.finish_restore, cache)

    def _add_buffers(self, local: list[BufferId], staged: _Staged) -> list[BufferId]:
        """Give this engine's ids to every rank's buffers, in the order of a checkpoint's tensors."""
        local_views = [self._local.view(buffer) for buffer in local]
        return [self._buffers.add(view) for view in itertools.chain(local_views, *staged)]


def _fetch(client: WorkerClient, buffers: list[BufferId]) -> list[Bytes]:
    client.cast(WorkerRPC.send_buffers, buffers)
    arrays = allocate(client.link.receive(list[Shape]))
    client.link.receive_into(arrays)
    return arrays


def _split_state(tensors: list[TensorSpec], scalars: str, num_ranks: int) -> list[tuple[list[TensorSpec], str]] | None:
    """Split a stored state into each rank's tensors and scalars. Returns None if it is no state of so many ranks."""
    try:
        scalars_by_rank = msgspec.json.decode(scalars, type=list[str])
    except ValueError:
        return None
    slices = [(_tensors_of(rank, tensors), own) for rank, own in enumerate(scalars_by_rank)]
    is_whole = len(slices) == num_ranks and sum(len(specs) for specs, _ in slices) == len(tensors)
    return slices if is_whole else None


def _tensors_of(rank: int, tensors: list[TensorSpec]) -> list[TensorSpec]:
    prefix = f"{rank}/"
    return [replace(spec, name=spec.name.removeprefix(prefix)) for spec in tensors if spec.name.startswith(prefix)]

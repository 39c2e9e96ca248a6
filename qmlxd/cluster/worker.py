"""A rank other than 0. It has no HTTP port and no store, and sleeps on its socket until the driver calls."""

import queue
import signal
import threading
from contextlib import suppress
from pathlib import Path

import structlog
from msgspec.structs import replace

from qmlxd.cluster.heartbeat import HeartbeatMonitor
from qmlxd.cluster.identity import Identity, identity_of
from qmlxd.cluster.link import Link, Shape
from qmlxd.cluster.rpc import SIGNATURES, RpcCall
from qmlxd.core.errors import TransientError, UserError, one_line
from qmlxd.core.tensors import Bytes, TensorSpec
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.loading.parallel import Shard
from qmlxd.engine.protocol import BufferId, CacheId, ForwardItem, ModelInfo, only
from qmlxd.models.locate import locate
from qmlxd.settings import paths
from qmlxd.settings.settings import Settings
from qmlxd.util.system import heap

log = structlog.get_logger()
_STATE = -1  # the state's key, where a KV range has its start


def run(settings: Settings, shard: Shard, link: Link, monitor: HeartbeatMonitor) -> None:
    """Serve the driver until the cluster ends. Raises TransientError if it has failed."""
    heap.cap_free_heap()
    worker = ClusterWorker(settings, shard, link)
    # Not on this thread, which must be free to end the process while that one waits in a collective.
    threading.Thread(target=worker.serve, args=(monitor,), name="worker", daemon=True).start()
    if name := _wait_for_signal_or_end(monitor):
        monitor.end_after_signal(f"rank {shard.rank} was ended by {name}")
    if failure := monitor.ended.result():
        raise TransientError(failure)
    log.info("stopped")


def _wait_for_signal_or_end(monitor: HeartbeatMonitor) -> str | None:
    """Wait for a signal, and return its name, or for the cluster's end, and return None."""
    events = queue.SimpleQueue[str | None]()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: events.put(signal.Signals(number).name))
    monitor.ended.add_done_callback(lambda _: events.put(None))
    return events.get()


class ClusterWorker:
    """Serves `WorkerRPC` on one thread. A method that it does not define goes straight to its engine."""

    _folder: Path
    _engine: MlxEngine

    def __init__(self, settings: Settings, shard: Shard, link: Link) -> None:
        self._settings = settings
        self._shard = shard
        self._link = link
        self._expected: dict[CacheId, dict[int, list[Bytes]]] = {}  # the memory that rank 0's next bytes are for

    def serve(self, monitor: HeartbeatMonitor) -> None:
        """Run the driver's calls in order. Any error leaves this rank out of step, so it ends the cluster."""
        try:
            while True:
                self._dispatch(self._link.receive(RpcCall))
        except UserError as error:
            monitor.end(f"rank {self._shard.rank}: {error}")
        except BaseException as error:
            failure = f"rank {self._shard.rank} failed: {one_line(error)}"
            if monitor.end_after_local_error(failure) == failure:
                log.exception("a call from rank 0 failed")

    def _dispatch(self, call: RpcCall) -> None:
        arguments = SIGNATURES[call.method].arguments.decode(call.arguments)
        target = self if hasattr(self, call.method) else self._engine
        result = getattr(target, call.method)(*arguments)
        if call.wants_result:
            self._link.send(result)

    def identify(self) -> Identity:
        self._folder = locate(self._settings.model)
        with suppress(OSError):  # without it the next start only takes longer
            paths.hashes_file().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return identity_of(self._folder, self._settings, paths.hashes_file())

    def open(self) -> ModelInfo:
        settings = replace(self._settings, text_only=True)  # only rank 0 runs the vision encoder
        self._engine = MlxEngine(self._folder, settings, self._shard)
        return self._engine.describe()

    def load_weights(self) -> None:
        self._engine.load_weights()
        log.info("loaded", rank=self._shard.rank, weight_bytes=self._engine.describe().plan.dims.weight_bytes)

    def unload(self) -> None:
        self._engine.unload()
        self._expected.clear()
        heap.trim_heap()
        log.info("unloaded", rank=self._shard.rank)

    def free(self, cache: CacheId) -> None:
        self._expected.pop(cache, None)
        self._engine.free(cache)

    def forward(self, items: list[ForwardItem]) -> None:
        only(self._engine.forward(items))  # an item's error would leave this rank out of step

    def send_buffers(self, buffers: list[BufferId]) -> None:
        arrays = [self._engine.read(buffer) for buffer in buffers]
        self._link.send([array.shape for array in arrays])
        self._link.send_arrays(arrays)

    def expect_kv(self, cache: CacheId, start: int, end: int) -> list[Shape]:
        return self._expect(cache, start, self._engine.open_kv(cache, start, end))

    def receive_kv(self, cache: CacheId, start: int) -> None:
        self._link.receive_into(self._expected[cache].pop(start))
        self._engine.close_kv(cache, start)

    def expect_state(self, cache: CacheId, tensors: list[TensorSpec], scalars: str) -> list[Shape] | None:
        buffers = self._engine.allocate_state(cache, tensors, scalars)
        return None if buffers is None else self._expect(cache, _STATE, buffers)

    def receive_state(self, cache: CacheId) -> None:
        self._link.receive_into(self._expected[cache].pop(_STATE))

    def _expect(self, cache: CacheId, start: int, buffers: list[BufferId]) -> list[Shape]:
        """Keep an open restore's memory until its bytes come, and return its shapes."""
        views = [self._engine.view(buffer) for buffer in buffers]
        self._expected.setdefault(cache, {})[start] = views
        return [view.shape for view in views]

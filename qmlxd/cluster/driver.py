"""Opens the cluster's engines for rank 0's daemon, and reports the ranks' status to any thread."""

import time
from pathlib import Path

from msgspec.structs import asdict

from qmlxd.cluster.engine import ClusterEngine
from qmlxd.cluster.heartbeat import HeartbeatMonitor, LastHeartbeat
from qmlxd.cluster.link import Link
from qmlxd.cluster.rpc import WorkerGroup
from qmlxd.core.monitoring.status import ClusterStatus, MemoryPlanStatus, RankStatus
from qmlxd.engine import device
from qmlxd.engine.loading.parallel import Shard
from qmlxd.engine.protocol import Engine
from qmlxd.settings.settings import Settings


class Driver:
    """Implements the daemon's `Cluster` protocol."""

    def __init__(self, shard: Shard, links: list[Link], monitor: HeartbeatMonitor, host: str) -> None:
        self.ended = monitor.ended
        self._shard = shard
        self._monitor = monitor
        self._workers = WorkerGroup(links, monitor)
        self._hosts = [host, *(link.host for link in links)]
        self._plans: dict[int, MemoryPlanStatus] = {}  # by rank, once the model has been opened

    def engine(self, hashes: Path, folder: Path, settings: Settings) -> Engine:
        """Open the model on every rank. `hashes` is the file that caches the weights' hashes."""
        engine = ClusterEngine(self._shard, self._workers, hashes, folder, settings)
        self._plans = {rank: info.memory_plan() for rank, info in enumerate(engine.shard_infos)}
        return engine

    def record_stopping(self) -> None:
        """Tell the workers, with the next heartbeat, that the daemon has had a signal."""
        self._monitor.is_stopping = True

    def status(self) -> ClusterStatus:
        now = time.monotonic()
        heartbeats = self._monitor.last_heartbeats | {0: LastHeartbeat(now, device.memory())}
        ranks = []
        for rank, host in enumerate(self._hosts):
            last = heartbeats[rank]
            ranks.append(RankStatus(rank, host, round(now - last.at, 1), self._plans.get(rank), **asdict(last.memory)))
        return ClusterStatus(self._shard.mode, ranks)

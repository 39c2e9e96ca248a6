"""The daemon's view of the cluster whose rank 0 it is. It is a protocol, so that a lone daemon imports no cluster."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

import structlog

from qmlxd.core.errors import TransientError
from qmlxd.core.monitoring.status import ClusterStatus
from qmlxd.engine.protocol import Engine
from qmlxd.settings.settings import Settings

log = structlog.get_logger()


class Cluster(Protocol):
    @property
    def ended(self) -> Future[str | None]:
        """Completes when the cluster ends, with the reason if it has failed."""

    def engine(self, hashes: Path, folder: Path, settings: Settings) -> Engine:
        """Make an engine that spans the ranks. `hashes` is the file that caches the weights' hashes."""

    def record_stopping(self) -> None:
        """Record that the daemon has had a signal."""

    def status(self) -> ClusterStatus: ...


async def watch_cluster(cluster: Cluster, on_loss: Callable[[], None]) -> None:
    """Wait until a rank is lost, and raise. That may happen while the daemon is already stopping."""
    failure = await asyncio.shield(asyncio.wrap_future(cluster.ended))
    log.error("the cluster has failed", error=failure)
    on_loss()
    raise TransientError(failure)

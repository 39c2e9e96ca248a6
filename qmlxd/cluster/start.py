"""The entry point of every rank: joins the others before anything else starts. Runs on the main thread.

On the ring, ranks can be started without `mlx.launch`. Start rank 0 first, since the others give up after about 30 s:

    echo '[["192.168.0.1:5000"], ["192.168.0.2:5000"]]' > ring.json
    MLX_HOSTFILE=ring.json MLX_RANK=0 qmlxd serve MODEL --cluster pipeline

There is no HTTP port until all have joined. If rank 0 stays at `waiting for the other ranks`, read their stderr and
compare the hostfiles.

Each rank has its own `model` path and `wired_limit`. The settings in `identity.py` must agree, and for the rest
rank 0's count.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress

import structlog
from msgspec.structs import replace

from qmlxd.cluster import worker
from qmlxd.cluster.driver import Driver
from qmlxd.cluster.heartbeat import HeartbeatMonitor
from qmlxd.cluster.rendezvous import join
from qmlxd.cluster.topology import find_topology
from qmlxd.core.errors import UserError, one_line
from qmlxd.engine import device
from qmlxd.engine.loading.parallel import Shard
from qmlxd.models.locate import locate
from qmlxd.models.task import task_of
from qmlxd.settings.settings import Settings
from qmlxd.telemetry import log as logs

log = structlog.get_logger()


def run_rank(settings: Settings, run_daemon: Callable[[Settings, Driver], int], flush_log: Callable[[], None]) -> int:
    """Join the cluster, and run the daemon on rank 0 or a worker elsewhere. Returns the exit status.

    Raises UserError if the cluster cannot start, and on a worker also if it fails later.
    """
    assert settings.cluster
    topology = find_topology(os.environ)
    rank = int(os.environ["MLX_RANK"])
    if rank:
        logs.disable_log_file()  # folders are rank 0's alone, and two processes cannot rotate one file
    log.info("waiting for the other ranks", rank=rank, backend=topology.backend, hosts=topology.ring_hosts)
    flush_log()  # no other thread runs while MLX waits
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # nor would Python's handler
    shard = Shard(settings.cluster, topology.backend)
    links = join(shard, topology, settings.cluster_host)
    monitor = HeartbeatMonitor(shard.rank, links.heartbeats, device.memory)
    if shard.rank == 0:
        _end_cluster_on_signal(monitor, flush_log)
    log.info("joined", rank=shard.rank, ranks=shard.size, mode=shard.mode)
    served = _restrict_settings(settings, is_rank_0=shard.rank == 0)
    if shard.rank:
        worker.run(served, shard, links.rpc[0], monitor)
        return 0
    try:
        status = run_daemon(served, Driver(shard, links.rpc, monitor, settings.cluster_host or topology.driver_host))
    except BaseException as error:
        monitor.end(f"rank 0 cannot serve: {one_line(error)}")
        raise
    monitor.end("rank 0 has failed; its log says why" if status else None)
    return status


def _end_cluster_on_signal(monitor: HeartbeatMonitor, flush_log: Callable[[], None]) -> None:
    """End every rank at once on a signal. Until the daemon takes the signals over, there is nothing to save."""

    def end(*_: object) -> None:
        failure = monitor.end(None)
        flush_log()
        os._exit(1 if failure else 0)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, end)


def _restrict_settings(settings: Settings, is_rank_0: bool) -> Settings:
    """Cut the settings down to what a cluster serves: one model with its presets, small models, and no MTP module."""
    by_name = settings.by_name()
    default = by_name[settings.model_name]
    others = [table.name for table in settings.models if by_name[table.name].load_key != default.load_key]
    if is_rank_0:
        others = [name for name in others if not _runs_in_sidecar(by_name[name])]
    if is_rank_0 and others:
        log.warning(
            "a cluster serves one model with one context, so these names get the default", models=", ".join(others)
        )
    if is_rank_0 and settings.mtp_model:
        log.warning("a cluster uses no prediction head, so mtp_model is left out")
    presets = tuple(table for table in settings.models if table.name not in others)
    return replace(settings, models=presets, mtp_model=None, max_context=default.max_context)


def _runs_in_sidecar(settings: Settings) -> bool:
    with suppress(UserError):  # its task is unknown until it is downloaded
        return settings.resident or task_of(locate(settings.model, download=False)) != "generate"
    return False

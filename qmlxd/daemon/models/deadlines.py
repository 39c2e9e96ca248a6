"""Time limits for reading a model's files and for loading its weights. They run on the event loop.

Each step may take `stall_seconds`, a fixed allowance, and a second for each 20 MB of weights. The wait for another
model's last job does not count.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import anyio
import structlog

from qmlxd.core.errors import TransientError
from qmlxd.daemon import watchdog
from qmlxd.daemon.models.served_model import ServedModel
from qmlxd.daemon.tasks import Tasks
from qmlxd.settings.settings import Settings
from qmlxd.util.heartbeat import WorkerHeartbeat

log = structlog.get_logger()

_MIN_DISK_BYTES_PER_SECOND = 20e6
_COMPILE_SECONDS = 10  # of kernels, at a load
_IMPORT_SECONDS = 30  # of MLX and transformers, which the first model to be opened pays for


def max_read_seconds(settings: Settings, weight_bytes: int) -> float:
    return _IMPORT_SECONDS + settings.stall_seconds + weight_bytes / _MIN_DISK_BYTES_PER_SECOND


@contextmanager
def read_deadline(settings: Settings, weight_bytes: int) -> Iterator[None]:
    """Give up on a model's files when they do not answer. The MLX thread is not held, so only that model fails."""
    seconds = max_read_seconds(settings, weight_bytes)
    with anyio.move_on_after(seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise TransientError(f"reading the files of {settings.model} took over {seconds:.0f} s")


@contextmanager
def load_watchdog(tasks: Tasks, served_model: ServedModel, doing: str) -> Iterator[WorkerHeartbeat]:
    """End the daemon if the heartbeat that this yields stops. A step that hangs holds the one MLX thread."""
    seconds = (
        _COMPILE_SECONDS
        + served_model.settings.stall_seconds
        + served_model.model_info.plan.model_bytes / _MIN_DISK_BYTES_PER_SECOND
    )
    heartbeat = WorkerHeartbeat()
    heartbeat.busy = True

    async def watch() -> None:
        await watchdog.wait_for_stall(heartbeat, seconds)
        log.error("a load stalled", model=served_model.settings.model, seconds=round(seconds))
        tasks.fail("the engine", TimeoutError(f"{doing} a model took over {seconds:.0f} s"))

    watching = tasks.start("the watchdog", watch)
    try:
        yield heartbeat
    finally:
        watching.scope.cancel()

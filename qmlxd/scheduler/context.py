"""The dependencies that the worker and each run share, and `best_effort`, which guards optional work."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import structlog

from qmlxd.engine.protocol import DeviceError, Engine, ModelInfo
from qmlxd.prompt.tokenizer import Tokenizer
from qmlxd.scheduler.chunks import ChunkTimer
from qmlxd.scheduler.job import Job
from qmlxd.scheduler.spare_memory import SpareMemory
from qmlxd.store.store import Store
from qmlxd.telemetry.collector import StatsCollector
from qmlxd.util.heartbeat import WorkerHeartbeat

log = structlog.get_logger()


@dataclass(frozen=True)
class ModelContext:
    """What a queue needs to admit jobs. It is known from a model's first load on, and outlasts an unload."""

    model_info: ModelInfo
    store: Store


@dataclass(frozen=True)
class WorkerContext:
    """What a worker and its runs use during one load of a model."""

    engine: Engine
    model_info: ModelInfo
    tokenizer: Tokenizer
    store: Store
    collector: StatsCollector
    heartbeat: WorkerHeartbeat = field(default_factory=WorkerHeartbeat)
    spare_memory: SpareMemory = field(default_factory=SpareMemory)
    chunk_timer: ChunkTimer = field(default_factory=ChunkTimer)
    diagnostics: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "diagnostics"))

    def saves_checkpoints(self, job: Job) -> bool:
        return self.model_info.can_checkpoint and not job.progress.is_ephemeral


@contextmanager
def best_effort(work: str, job: Job) -> Iterator[None]:
    """Log any error but a `DeviceError`, and go on: the cache may fail, but no request may fail because of it."""
    try:
        yield
    except DeviceError:
        raise
    except Exception:
        log.exception(f"could not {work}; the request goes on", id=job.id)

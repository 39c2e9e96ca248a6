"""What the daemon knows of a model that runs in the sidecar. All of it is read from shapes, without the child."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import anyio

from qmlxd.core.monitoring.status import Residence
from qmlxd.core.pooling import ModelTask
from qmlxd.daemon.models.loading import mlx_engine, read_model_info
from qmlxd.daemon.models.registry import ModelSource
from qmlxd.daemon.sidecar.pooling import POOL_BYTES
from qmlxd.models.pooling_config import read_pooling_config
from qmlxd.settings.settings import Settings


class Footprint(NamedTuple):
    weight_bytes: int
    planned_bytes: int  # the weights, and the most that its requests take
    context: int  # tokens
    device_working_set: int
    max_num_seqs: int | None = None


@dataclass(eq=False)
class SmallModel:
    """One small model's size and load state. Only the event loop changes it, and any thread may read it."""

    source: ModelSource
    footprint: Footprint | None = None  # as it was last measured
    state: Residence = "unloaded"
    key: int = 0  # of its last load
    load_seconds_left: float = 0  # until its load counts as stalled
    num_open: int = 0  # requests
    last_used: float = 0
    admitting: anyio.Lock = field(default_factory=anyio.Lock)

    @property
    def planned_bytes(self) -> int:
        return self.footprint.planned_bytes if self.footprint else 0


def read_footprint(folder: Path, task: ModelTask, settings: Settings) -> Footprint:
    """Size a model, on the thread that opens models. Raises UserError if it cannot be served."""
    from qmlxd.engine import device  # importing MLX takes seconds
    from qmlxd.engine.pooling.memory import pooling_memory

    if task == "generate":
        info = read_model_info(folder, settings, mlx_engine)
        plan = info.plan
        max_num_seqs = settings.max_num_seqs if info.can_pack else 1
        return Footprint(plan.model_bytes, plan.working_set, plan.context, device.working_set(), max_num_seqs)
    memory = pooling_memory(folder, task)
    planned_bytes = memory.weight_bytes + memory.step_bytes + POOL_BYTES
    return Footprint(
        memory.weight_bytes, planned_bytes, read_pooling_config(folder, task).max_length, device.working_set()
    )

"""Says which models of `recommended.toml` fit a Mac's memory, by the daemon's own plan. It needs no MLX and no hub."""

import os
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import msgspec

from qmlxd.core.monitoring.status import Status
from qmlxd.core.request import Json
from qmlxd.core.units import GiB
from qmlxd.ctl.doctor.fit import SHORT_CONTEXT
from qmlxd.engine.memory.plan import cpu_working_set, make_plan
from qmlxd.engine.memory.sizes import ModelDims
from qmlxd.settings.settings import DEFAULT_MODEL, MAC_DEFAULT_MODEL

_GIGABYTE = 10**9
_ANY_CHUNK = 2048  # the context does not depend on it
_SMALL_MAC = 32 * GiB


class Recommendation(NamedTuple):
    name: str
    about: str
    download_bytes: int
    dims: ModelDims

    def context(self, working_set: int) -> int:
        """Return the context that the daemon would give it, or 0 if it does not fit."""
        plan = make_plan(self.dims, working_set, _ANY_CHUNK)
        return plan.context if plan.fits else 0


def candidates() -> list[Recommendation]:
    """List the file's models, the smallest first. A vision tower counts as weights, so contexts err low."""
    found = []
    for model in tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))["model"]:
        weight_bytes = round((model["gigabytes"] - model.get("ssd_gigabytes", 0)) * _GIGABYTE)
        dims = msgspec.convert(model["dims"] | {"weight_bytes": weight_bytes}, ModelDims)
        found.append(Recommendation(model["name"], model["about"], round(model["gigabytes"] * _GIGABYTE), dims))
    return found


def usual_working_set(memory_bytes: int) -> int:
    """Return what Metal recommends by default for a Mac with this memory. A newer macOS may allow more."""
    return memory_bytes * 2 // 3 if memory_bytes <= _SMALL_MAC else memory_bytes * 3 // 4


def recommend(status: Status | None, memory_gib: int | None = None) -> Json:
    """List the models that leave an agent enough context: here, or on a Mac with `memory_gib`.

    A running daemon knows the true working set. The smallest model is listed even with a short context.
    """
    memory_bytes = memory_gib * GiB if memory_gib else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if memory_gib or sys.platform == "darwin":
        working_set = usual_working_set(memory_bytes)
    else:
        working_set = cpu_working_set(memory_bytes)
    if status and status.memory and not (memory_gib or status.cluster):
        working_set = status.memory.working_set_bytes
    rows: list[Json] = []
    for each in candidates():
        context = each.context(working_set)
        if context:
            rows.append({"name": each.name, "about": each.about, "size_bytes": each.download_bytes, "context": context})
    models = [row for row in rows if row["context"] >= SHORT_CONTEXT] or rows[:1]
    return {"memory_bytes": memory_bytes, "working_set_bytes": working_set, "models": models}


def larger_than_the_default(status: Status) -> list[str]:
    """Name up to three of the largest models that fit, if the daemon runs the built-in default."""
    if not any(each.default and each.model == DEFAULT_MODEL for each in status.models):
        return []
    return [each["name"] for each in recommend(status)["models"] if each["name"] != MAC_DEFAULT_MODEL][-3:]

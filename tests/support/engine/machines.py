"""Plans the memory of large models on Macs of several sizes."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from qmlxd.core.units import KiB, MiB
from qmlxd.engine.memory.estimate import estimate_model
from qmlxd.engine.memory.sizes import ModelDims
from tests.support.engine import published_configs


def dims_from_config(config):
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return estimate_model(Path(folder)).dims


@cache
def on_a_mac(name):
    if name in published_configs.NEED_MLX_VLM:
        pytest.importorskip("mlx_vlm")
    with published_configs.sized_for_metal():
        dims = dims_from_config(published_configs.config(name))
    return replace(dims, weight_bytes=published_configs.weight_bytes(name))


def geometry_of(name, bits):
    parameters, token, state, layers, heads = {
        "122B": (122e9, 24, 146.5, 12, 32),
        "35B": (35e9, 20, 61.4, 10, 16),
        "4B": (4e9, 32, 49.1, 8, 16),
    }[name]
    return ModelDims(int(parameters * bits / 8), token * KiB, int(state * MiB), layers, heads, 2, 262_144)


# The context that the first release derived, by the GiB of the working set.
FIRST_RELEASE = {
    ("122B", 3.7): {56: 53_248, 60: 137_216, 72: 262_144},
    ("122B", 4): {64: 132_096, 72: 262_144, 96: 262_144},
    ("122B", 4.5): {68: 66_560, 72: 151_552, 96: 262_144, 384: 262_144},
    ("35B", 4.5): {21: 56_320, 24: 145_408, 27: 243_712, 36: 262_144, 48: 262_144},
    ("4B", 4.5): {4: 23_552, 5: 37_888, 6: 54_272, 10: 134_144, 12: 174_080, 18: 262_144},
}
MACHINES = [(name, bits, gib) for (name, bits), contexts in FIRST_RELEASE.items() for gib in contexts]


def chunks(plan, start=0):
    while start < plan.context:
        end = plan.chunk_end(start, plan.context)
        yield start, end
        start = end

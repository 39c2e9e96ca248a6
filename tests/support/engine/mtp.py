"""Writes random MTP modules, and reads their caches."""

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

from qmlxd.engine.families.qwen3_5.mtp import MTPModule


def add_random_mtp(folder):
    save(folder / "mtp.safetensors", weights_of(random_mtp(load_model(folder, strict=False)[0])))
    return folder


def entries(kv):
    """Keys and values, as [2, heads, tokens, width]."""
    return np.array(mx.concatenate([kv.keys, kv.values])[:, :, : kv.offset])


def random_mtp(model):
    mtp = MTPModule(model.language_model.args)
    mx.random.seed(1)
    # The vendor's norm before `fc` is about 0.27 once it is shifted.
    norms = [
        (name, 1 + mx.random.normal(value.shape) / 10) for name, value in weights_of(mtp).items() if "norm" in name
    ]
    return mtp.load_weights([(name, value - 0.73 * ("pre_fc" in name)) for name, value in norms], strict=False)


def weights_of(mtp):
    return dict(tree_flatten(mtp.parameters()))


def save(path, weights, prefix="mtp."):
    path.parent.mkdir(exist_ok=True)
    mx.eval(weights)
    mx.save_safetensors(str(path), {prefix + name: value for name, value in weights.items()})

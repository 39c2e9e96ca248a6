import json
import shutil
from dataclasses import replace

import mlx.core as mx
import numpy as np
from mlx_vlm.models.cache import make_prompt_cache
from mlx_vlm.quant_utils import quantize_model
from mlx_vlm.utils import load_model, save_weights
from msgspec import structs

from tests.support import ROOT, EagerToDraft

SHORT = {"max_tokens": 4, "top_logprobs": 5}


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def by_mlx_vlm_alone(folder, reply):
    """The top logprobs of a reply's steps, from one pass of mlx-vlm's own model over the whole text."""
    model = load_model(folder).language_model
    logits = model(mx.array([reply.ids]), cache=make_prompt_cache(model)).logits[0].astype(mx.float32)
    logprobs = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
    steps = logprobs[reply.prompt - 1 : reply.prompt - 1 + len(reply.logprobs)]
    return -np.sort(-steps)[:, : len(reply.logprobs[0])]


def error(reply, expected):
    return np.abs(np.array(reply.logprobs) - expected).max()


def in_chunks_of(size):
    """Makes an engine whose prefill chunks are so long."""

    class Chunked(EagerToDraft):
        def describe(self):
            info = super().describe()
            return structs.replace(info, plan=replace(info.plan, max_chunk=size))

    return Chunked


def rewritten(source, folder, change, **config_changes):
    """A copy of a model, with the weights that `change` makes of its own."""
    shutil.copytree(source, folder)
    mx.save_safetensors(str(folder / "model.safetensors"), change(mx.load(str(source / "model.safetensors"))))
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    return folder


def converted(source, folder, bits=4, group_size=32, mode="affine"):
    """A model as mlx-vlm's converter quantises it, in bfloat16."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    model = load_model(source, lazy=True)
    model.set_dtype(mx.bfloat16)
    model, config = quantize_model(model, json.loads((source / "config.json").read_text()), group_size, bits, mode)
    save_weights(folder, model)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def recorded(family):
    """Chats with no image, with one, and with two."""
    return json.loads((ROOT / f"tests/data/{family}-reference.json").read_text())

"""Measure what priming the MTP module adds to a prefill.

    python -m tools.priming [--tokens N]

The model is random, and has Qwen3.8-27B's 64 layers at a sixteenth of each width. So attention has the share of the
work that it has on the 27B at 16 times the tokens.

Each chunk is timed in two parts: the model's own cache, and then what only the module needs, which includes the rest
of the model's last layer. Two separate prefills would differ by more than that from noise alone.

That layer's attention grows with the context, so priming adds 2.1% at 16k and 3.3% at 64k. oMLX reports that a primed
module accepts 80 to 84% of its drafts on code, against 70 to 72%.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3_5

from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.families.qwen3_5.mtp import MTPModule
from qmlxd.settings.settings import Settings

TEXT = {
    "model_type": "qwen3_5_text", "vocab_size": 1024, "hidden_size": 320, "intermediate_size": 1088,
    "num_hidden_layers": 64, "full_attention_interval": 4, "num_attention_heads": 6, "num_key_value_heads": 1,
    "head_dim": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 64,
    "linear_value_head_dim": 64, "linear_conv_kernel_dim": 4,
}  # fmt: skip


def build(folder):
    config = {"model_type": "qwen3_5", "text_config": TEXT}
    (folder / "config.json").write_text(json.dumps(config))
    model = qwen3_5.Model(qwen3_5.ModelArgs.from_dict(config))
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    mtp = MTPModule(model.language_model.args)
    mx.save_safetensors(str(folder / "mtp.safetensors"), dict(tree_flatten(mtp.parameters())))


def time_chunks(engine, tokens):
    """Prefill a prompt. Returns each chunk's seconds in all, and for priming."""
    cache = engine.new_cache()
    sequence = engine._caches[cache]
    record = sequence.mtp.record
    priming = []

    def timed_record(inputs, hidden):
        mx.eval([leaf.state for leaf in sequence.leaves])  # all that a prefill without MTP computes
        started = time.perf_counter()
        record(inputs, hidden)
        mx.eval(sequence.mtp.arrays())
        priming.append(time.perf_counter() - started)

    sequence.mtp.record = timed_record
    whole = []
    chunk = engine.describe().plan.max_chunk
    for start in range(0, len(tokens), chunk):
        started = time.perf_counter()
        engine.prefill(cache, tokens[start : start + chunk], len(tokens), logits=False)
        whole.append(time.perf_counter() - started)
    engine.free(cache)
    return np.array(whole), np.array(priming)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=2048)
    tokens = np.random.default_rng(0).integers(TEXT["vocab_size"], size=parser.parse_args().tokens).tolist()
    with tempfile.TemporaryDirectory() as scratch:
        build(Path(scratch))
        engine = MlxEngine(Path(scratch), Settings())
        engine.load()
        time_chunks(engine, tokens[:64])  # compiles the kernels
        whole, priming = time_chunks(engine, tokens)
    print(f"With MTP / without: {whole.sum() / (whole - priming).sum():.3f}, of {whole.sum():.1f} s")
    print("By chunk:", *(f"{ratio:.3f}" for ratio in whole / (whole - priming)))


if __name__ == "__main__":
    main()

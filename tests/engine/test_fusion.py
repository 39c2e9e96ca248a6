"""A loaded engine, whose projections are fused, against mlx-lm's own model from the same folder."""

import json
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.switch_layers import SwitchGLU
from mlx_lm.utils import load_model

from qmlxd.core.request import Sampling
from qmlxd.core.tokens import TokenConstraint
from qmlxd.core.units import MiB
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.families.qwen3_5.architecture import Qwen3NextArchitecture
from qmlxd.engine.loading.fusion import fuse_experts
from qmlxd.engine.loading.weights import parameters
from qmlxd.settings.settings import Settings
from tests.support.engine.counting import counted
from tests.support.engine.decoding import sample_one
from tools.synthetic import family_models

PROMPT = list(range(100, 140))  # enough for mlx-lm to sort it by expert
REPLY = [7, 8, 9, 10]
Q4 = {"group_size": 32, "bits": 4}
MXFP4 = Q4 | {"mode": "mxfp4"}


def build(family, source, folder, formats, **changes):
    """A model in bf16 and 4 bits. `formats` has the exceptions, by the end of a layer's path; False is unquantised."""
    family_models.build(family, source, folder, **changes)
    model, config = load_model(folder)
    config["quantization"] = quantization = dict(Q4)

    def choose(path, layer):
        if not hasattr(layer, "to_quantized"):
            return False
        quantization[path] = next((each for end, each in formats.items() if path.endswith(end)), Q4)
        return quantization[path]

    nn.quantize(model, class_predicate=choose)
    weights = parameters(model)
    weights |= {name: mx.random.normal(b.shape, b.dtype) for name, b in weights.items() if name.endswith(".bias")}
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def decode(engine):
    """The logprobs of the reply, and the matmuls of its last pass."""
    cache = engine.new_cache()
    engine.prefill(cache, PROMPT, len(PROMPT), logits=True)
    engine.start_sampling(cache, Sampling(temperature=0), 0, [])
    logprobs = []
    for token in REPLY:
        with counted() as counts:
            logprobs.append(sample_one(engine, cache, TokenConstraint(forced=token), feed=True).logprob)
    engine.free(cache)
    return logprobs, counts.matmuls


def decode_by_mlx_lm(folder):
    model, _ = load_model(folder)
    cache = make_prompt_cache(model)
    logprobs = []
    for tokens, following in zip([PROMPT, *([token] for token in REPLY)], REPLY, strict=False):
        with counted() as counts:
            logits = model(mx.array([tokens]), cache=cache)[0, -1].astype(mx.float32)
            logprobs.append((logits[following] - mx.logsumexp(logits)).item())
    return logprobs, counts.matmuls


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize(
    ("family", "formats", "changes", "num_saved"),
    [
        pytest.param("qwen3_5", {}, {}, 3 + 2 + 2, id="dense"),
        pytest.param("qwen3_5", {}, {"attention_bias": True}, 3 + 2 + 2, id="biases"),
        pytest.param("qwen3_5", {"_proj": MXFP4}, {}, 3 + 2 + 2, id="no quantisation biases"),
        pytest.param("qwen3_5", {"_b": False, "_a": False}, {}, 2 + 2 + 2, id="some unquantised"),
        pytest.param("qwen3_5", {"v_proj": Q4 | {"bits": 8}}, {}, 3 + 1 + 2, id="mixed bits"),
        pytest.param("qwen3_5", {"k_proj": Q4 | {"group_size": 64}}, {}, 3 + 0 + 2, id="mixed groups"),
        pytest.param("qwen3_5_moe", {}, {}, 3 + 2 + 4, id="experts"),
        pytest.param("qwen3_5_moe", {"up_proj": MXFP4}, {}, 3 + 2 + 0, id="mixed modes"),
        pytest.param("qwen3_next", {}, {}, 1 + 2 + 4, id="qwen3_next"),
        pytest.param("gpt_oss", {}, {}, 2, id="another family's experts, with biases"),
    ],
)
def test_fewer_matmuls_give_mlx_lms_logprobs_to_the_bit(bytewise, tmp_path, family, formats, changes, num_saved):
    folder = build(family, bytewise, tmp_path, formats, **changes)
    engine = MlxEngine(folder, Settings())
    engine.load()
    logprobs, matmuls = decode(engine)
    expected, their_matmuls = decode_by_mlx_lm(folder)
    assert logprobs == expected
    assert their_matmuls - matmuls == num_saved


def test_experts_with_a_scale_for_each_matrix_stay_apart():
    experts = SwitchGLU(32, 32, 2)
    for name in ("gate_proj", "up_proj"):
        experts[name] = experts[name].to_quantized(16, 4, "nvfp4", global_scale=True)
    before = parameters(experts)
    fuse_experts(experts)
    assert "up_proj.global_scale" in before
    assert parameters(experts).keys() == before.keys()


@pytest.mark.usefixtures("no_compiler")
def test_fusing_leaves_the_fingerprint_as_it_was(bytewise, tmp_path, monkeypatch):
    open_engine = partial(MlxEngine, build("qwen3_5_moe", bytewise, tmp_path, {}), Settings())
    fused = open_engine().load()
    monkeypatch.setattr(Qwen3NextArchitecture, "fuse_projections", lambda self: None)
    assert np.any(fused)
    assert fused == open_engine().load()


@pytest.mark.parametrize(
    ("family", "sizes"), [("qwen3_5", {"intermediate_size": 8192}), ("qwen3_5_moe", {"num_experts": 128})]
)
def test_no_weight_is_in_memory_twice_and_an_unload_frees_them_all(bytewise, tmp_path, family, sizes):
    folder = family_models.build(family, bytewise, tmp_path, num_hidden_layers=8, **sizes)
    mx.synchronize()
    before = mx.get_active_memory()
    engine = MlxEngine(folder, Settings())
    weight_bytes = engine.describe().plan.dims.weight_bytes
    mx.reset_peak_memory()
    engine.load_weights()
    assert weight_bytes > 48 * MiB  # of which a layer's gate and up are 4
    assert mx.get_peak_memory() - before == pytest.approx(weight_bytes, abs=2 * MiB)
    decode(engine)
    engine.release()
    assert mx.get_active_memory() - before == pytest.approx(weight_bytes, abs=MiB)
    engine.unload()
    assert mx.get_active_memory() - before < MiB

"""Restored against cold logits, on tiny random models of mlx-lm's own classes."""

import importlib
import json
import shutil

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import KVCache
from structlog.testing import capture_logs

from qmlxd.engine import device
from qmlxd.engine.kv.restore import CacheLoader
from tests.support import TAIL, Local, distance, prose, user
from tests.support.holding import short_time_slices

COMMON = {"hidden_size": 64, "num_hidden_layers": 4, "intermediate_size": 64, "rms_norm_eps": 1e-6, "head_dim": 32}
COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 4096, "rope_theta": 1e4}
DELTA = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
DELTA |= {"linear_conv_kernel_dim": 4, "full_attention_interval": 2}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
MAMBA = {"mamba_d_conv": 4, "mamba_d_state": 8, "mamba_expand": 2, "attn_layer_offset": 1, "attn_layer_period": 2}
FAMILIES = {
    "qwen3_5": DELTA,
    "qwen3_5_moe": DELTA | MOE,
    "qwen3_next": DELTA | MOE | {"decoder_sparse_step": 1, "mlp_only_layers": [], "partial_rotary_factor": 0.5},
    "jamba": MAMBA | {"expert_layer_offset": 1, "expert_layer_period": 2, "num_experts": 1, "num_experts_per_tok": 1},
    "falcon_h1": {
        "mamba_d_ssm": 64,
        "mamba_n_heads": 2,
        "mamba_d_head": 32,
        "mamba_d_state": 32,
        "num_hidden_layers": 2,
    },
    "gemma3_text": {"sliding_window": 24, "sliding_window_pattern": 2, "query_pre_attn_scalar": 32},
    "llama": {},
    "mamba": {"state_size": 8, "conv_kernel": 4, "use_bias": False, "use_conv_bias": True, "time_step_rank": 8},
}
FAMILIES["falcon_h1"] |= {f"{name}_multiplier": 1.0 for name in ("lm_head", "ssm_out", "attention_out", "key")}
DELTA_FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next")


def on_either_recurrence(families):
    """Each family with a value of QMLXD_BLOCK_RECURRENCE. Those that have a block solve come again without it."""
    return [(name, "on") for name in families] + [(name, "off") for name in families if name in DELTA_FAMILIES]


def build(family, source, folder, quantised=False):
    """A random model with the scripted model's tokenizer."""
    shutil.copytree(source, folder)
    vocab = json.loads((source / "config.json").read_text())["text_config"]["vocab_size"]
    config = {"model_type": family, "vocab_size": vocab, **COMMON, **FAMILIES[family]}
    if family.startswith("qwen3_5"):
        config = {"model_type": family, "text_config": config}
    module = importlib.import_module(f"mlx_lm.models.{family}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(config))
    if quantised:  # mixed bits
        model.set_dtype(mx.bfloat16)
        config["quantization"] = bits = {"group_size": 32, "bits": 4}

        def choose(path, layer):
            if not hasattr(layer, "to_quantized"):
                return False
            bits[path] = {"group_size": 32, "bits": 8 if "attn" in path else 4}
            return bits[path]

        nn.quantize(model, class_predicate=choose)
    weights = dict(tree_flatten(model.parameters()))
    weights |= {
        name: mx.full(value.shape, -3, value.dtype) for name, value in weights.items() if name.endswith("A_log")
    }
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def zero_after_restore(monkeypatch):
    """Zero the state; in a model that has none, the KV."""
    finish = CacheLoader.finish

    def zeroed(self):
        for buffer in self._state.values() or self._kv.values():
            buffer.data[:] = 0
        return finish(self)

    monkeypatch.setattr(CacheLoader, "finish", zeroed)


@pytest.mark.parametrize(
    ("family", "blocks", "quantised"),
    [*((*each, False) for each in on_either_recurrence(FAMILIES)), ("qwen3_5_moe", "on", True)],
)
def test_a_restore_gives_the_cold_logits_and_a_zeroed_one_does_not(
    model, tmp_path, monkeypatch, family, blocks, quantised
):
    monkeypatch.setenv("QMLXD_BLOCK_RECURRENCE", blocks)
    folder = build(family, model, tmp_path / "model", quantised)
    messages, options = [user(prose(70))], {"max_tokens": 4}  # past the window, and a block of the recurrence
    tolerance = 1e-4 if family == "llama" else 0  # with a state, both runs make the same cuts
    with Local(folder, tmp_path / "cache") as local:
        cold = local.ask(messages, **options)
        assert local.served_model.model_info.dtype == ("BF16" if quantised else "F32")
    with Local(folder, tmp_path / "cache") as local:
        warm = local.ask(messages, **options)
        assert (cold.cached, warm.progress.loads) == (0, 1)
        assert warm.computed <= TAIL
        assert distance(warm, cold) <= tolerance
        local.settle()
        zero_after_restore(monkeypatch)
        assert distance(local.ask(messages, **options), cold) > 1e-3


@pytest.mark.parametrize("family", ["gemma3_text", "falcon_h1"])
def test_pauses_in_mid_decode_change_nothing(model, tmp_path, monkeypatch, family):
    folder = build(family, model, tmp_path / "model")
    # A reply pauses at each place of the window of 24.
    prompts, options = [[user(prose(30, seed))] for seed in (1, 2)], {"max_tokens": 26, "temperature": 1, "seed": 7}
    with Local(folder, tmp_path / "alone") as local:
        alone = [local.ask(prompt, **options) for prompt in prompts]
    short_time_slices(monkeypatch)
    with Local(folder, tmp_path / "together") as local:
        together = local.together(local.submit(prompt, **options) for prompt in prompts)
    for one, other in zip(alone, together, strict=True):
        assert other.progress.pauses > 1
        assert one.tokens == other.tokens
        assert distance(one, other) < 1e-4


def test_a_model_with_no_state_restores_at_any_prefix(model, tmp_path):
    folder, text = build("llama", model, tmp_path / "model"), prose(300)
    with Local(folder, tmp_path / "cache") as local:
        whole = local.ask([user(text)], max_tokens=2)
        local.settle()
        half = local.ask([user(text[: len(text) // 2])], max_tokens=2)
    with Local(folder, tmp_path / "other") as local:
        assert distance(half, local.ask([user(text[: len(text) // 2])], max_tokens=2)) < 1e-4
    assert half.computed <= TAIL + 4 < half.cached < whole.prompt


def test_an_unknown_cache_type_is_served_without_checkpoints(model, tmp_path, monkeypatch):
    class NovelCache(KVCache):
        pass

    maker = "qmlxd.engine.architecture.make_prompt_cache"
    monkeypatch.setattr(maker, lambda model: [NovelCache() for _ in range(4)])
    with capture_logs() as logs, Local(build("llama", model, tmp_path / "model"), tmp_path / "cache") as local:
        first, second = (local.ask([user(prose(100))], max_tokens=3) for _ in range(2))
        assert not local.store.counts().size
    assert (second.cached, distance(first, second)) == (0, 0)
    assert [line["types"] for line in logs if "unknown cache" in line["event"]] == [["NovelCache"]]


def test_restores_are_as_exact_where_arrays_cannot_be_filled_in_place(local, monkeypatch):
    assert device.HostView.in_place
    first = local.ask([user(prose(200))])
    local.settle()
    monkeypatch.setattr(device.HostView, "in_place", False)
    second = local.ask([user(prose(200))])
    assert (second.progress.loads, distance(first, second)) == (1, 0)

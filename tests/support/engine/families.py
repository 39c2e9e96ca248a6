"""Builds tiny random models of the common families, with the scripted model's tokenizer."""

import importlib
import json
import shutil

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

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

"""Write tiny random models of the architectures that Mac users run, in mlx-lm's own classes.

    python -m tools.synthetic.family_models OUT TOKENIZER_FOLDER [FAMILY ...]

This writes OUT/FAMILY-bf16 and OUT/FAMILY-q4. TOKENIZER_FOLDER is any model's folder, such as `scripted_model`'s.
Windows, chunks and top-k are a few dozen tokens, so that a short prompt passes them all.
"""

import json
import shutil
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.utils import _get_classes

COMMON = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "intermediate_size": 64,
    "rms_norm_eps": 1e-6,
    "head_dim": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
    "attention_bias": False,
}
DELTA = {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "full_attention_interval": 2,
}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
ROUTED = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "first_k_dense_replace": 1,
}
MLA = {
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "num_key_value_heads": 2,
}
DSA = {
    "index_head_dim": 32,
    "index_n_heads": 2,
    "index_topk": 48,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
}
SLIDING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
LFM = {"norm_eps": 1e-5, "conv_bias": False, "conv_L_cache": 3, "layer_types": ["conv", "full_attention"]}
FAMILIES = {  # name: (model_type, config)
    "qwen3_5": ("qwen3_5", DELTA),
    "qwen3_5_moe": ("qwen3_5_moe", DELTA | MOE),
    "qwen3_next": (
        "qwen3_next",
        DELTA | MOE | {"decoder_sparse_step": 1, "mlp_only_layers": [], "partial_rotary_factor": 0.5},
    ),
    "qwen3_moe": ("qwen3_moe", MOE | {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}),
    "gpt_oss": ("gpt_oss", SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gemma3": ("gemma3_text", {"sliding_window": 24, "sliding_window_pattern": 2, "query_pre_attn_scalar": 32}),
    "gemma4": (
        "gemma4_text",
        SLIDING
        | {
            "global_head_dim": 64,
            "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
            "tie_word_embeddings": True,
        },
    ),
    "gemma4_shared": (
        "gemma4_text",
        {
            "num_hidden_layers": 4,
            "sliding_window": 24,
            "global_head_dim": 64,
            "layer_types": SLIDING["layer_types"] * 2,
            "num_kv_shared_layers": 2,
            "hidden_size_per_layer_input": 32,
            "tie_word_embeddings": True,
        },
    ),
    "glm4_moe": ("glm4_moe", ROUTED | {"rope_scaling": None, "use_qk_norm": True, "partial_rotary_factor": 0.5}),
    "glm4_moe_lite": ("glm4_moe_lite", ROUTED | MLA),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        ROUTED | MLA | DSA | {"rope_parameters": {"rope_theta": 1e4, "rope_type": "default"}},
    ),
    "minimax_m2": (
        "minimax_m2",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 0, "rotary_dim": 16},
    ),
    "minimax_m3": (
        "minimax_m3_vl",
        {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "dense_intermediate_size": 64,
            "shared_intermediate_size": 64,
            "mlp_layer_types": ["dense", "sparse"],
            "sparse_attention_freq": [0, 1],
            "index_n_heads": 1,
            "index_head_dim": 32,
            "index_block_size": 16,
            "index_topk_blocks": 3,
        },
    ),
    "nemotron_h": (
        "nemotron_h",
        ROUTED
        | {
            "num_hidden_layers": 3,
            "hybrid_override_pattern": list("M*E"),
            "mamba_num_heads": 2,
            "mamba_head_dim": 32,
            "mamba_proj_bias": False,
            "ssm_state_size": 32,
            "conv_kernel": 4,
            "n_groups": 1,
            "mlp_bias": False,
            "layer_norm_epsilon": 1e-5,
            "use_bias": False,
            "use_conv_bias": True,
            "moe_shared_expert_intermediate_size": 64,
        },
    ),
    "deepseek_v3": ("deepseek_v3", ROUTED | MLA),
    "deepseek_v32": ("deepseek_v32", ROUTED | MLA | DSA),
    "deepseek_v41": (
        "deepseek_v41",
        ROUTED
        | {
            "head_dim": 64,
            "q_lora_rank": 32,
            "qk_rope_head_dim": 32,
            "o_groups": 1,
            "o_lora_rank": 32,
            "sliding_window": 24,
            "compress_ratios": [0, 2],
            "kv_source_layer_ids": [1],
            "index_source_layer_ids": [1],
            "index_n_heads": 2,
            "index_head_dim": 64,
            "index_topk": 16,
        },
    ),
    "kimi_linear": (
        "kimi_linear",
        MLA
        | {
            "model_max_length": 8192,
            "num_experts": 4,
            "moe_intermediate_size": 64,
            "num_experts_per_token": 2,
            "mla_use_nope": True,
            "linear_attn_config": {
                "num_heads": 2,
                "head_dim": 32,
                "kda_layers": [1],
                "full_attn_layers": [2],
                "short_conv_kernel_size": 4,
            },
        },
    ),
    "ministral3": (
        "ministral3",
        {
            "rope_parameters": {
                "rope_theta": 1e4,
                "rope_type": "default",
                "llama_4_scaling_beta": 0.1,
                "original_max_position_embeddings": 64,
            }
        },
    ),
    "mistral4": (
        "mistral4",
        ROUTED
        | MLA
        | {
            "rope_parameters": {
                "rope_theta": 1e4,
                "rope_type": "yarn",
                "factor": 2.0,
                "llama_4_scaling_beta": 0.1,
                "original_max_position_embeddings": 64,
            }
        },
    ),
    "lfm2": (
        "lfm2",
        LFM
        | {
            "block_dim": 64,
            "block_multiple_of": 32,
            "block_ffn_dim_multiplier": 1.0,
            "block_auto_adjust_ff_dim": False,
        },
    ),
    "lfm2_moe": ("lfm2_moe", LFM | MOE | {"norm_topk_prob": True, "use_expert_bias": True, "num_dense_layers": 1}),
    "granite_hybrid": (
        "granitemoehybrid",
        {
            "layer_types": ["mamba", "attention"],
            "embedding_multiplier": 1.0,
            "attention_multiplier": 0.2,
            "logits_scaling": 1.0,
            "residual_multiplier": 1.0,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "shared_intermediate_size": 64,
            "mamba_n_heads": 2,
            "mamba_d_head": 32,
            "mamba_expand": 1,
            "mamba_proj_bias": False,
            "mamba_d_state": 32,
            "mamba_d_conv": 4,
            "mamba_n_groups": 1,
            "mamba_conv_bias": True,
        },
    ),
    "llama4": (
        "llama4",
        {
            "num_hidden_layers": 4,
            "attention_chunk_size": 64,
            "interleave_moe_layer_step": 2,
            "intermediate_size_mlp": 64,
            "num_experts_per_tok": 1,
            "num_local_experts": 2,
            "rope_scaling": None,
            "use_qk_norm": True,
        },
    ),
}
NESTED = {"qwen3_5", "qwen3_5_moe", "minimax_m3_vl", "llama4"}


def config_of(family, vocab_size, **changes):
    model_type, own = FAMILIES[family]
    vocabulary = {"vocab_size": vocab_size, "vocab_size_per_layer_input": vocab_size}
    config = {"model_type": model_type, **vocabulary, **COMMON, **own, **changes}
    return {"model_type": model_type, "text_config": config} if model_type in NESTED else config


def build(family, source, out, quantised=False, **changes):
    """Write a model into `out`, with the tokenizer and the template of the model in `source`."""
    given = json.loads((source / "config.json").read_text())
    config = config_of(family, given.get("text_config", given)["vocab_size"], **changes)
    model_class, args_class = _get_classes(config)
    mx.random.seed(0)
    model = model_class(args_class.from_dict(json.loads(json.dumps(config))))
    model.set_dtype(mx.bfloat16)
    if quantised:
        config["quantization"] = {"group_size": 32, "bits": 4}
        nn.quantize(model, 32, 4, class_predicate=_can_quantise)
    weights = dict(tree_flatten(model.parameters()))
    # A slow decay, so that a recurrent state remembers the prompt.
    weights |= {name: mx.full(value.shape, -3.0) for name, value in weights.items() if name.endswith("A_log")}
    out.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(out / "model.safetensors"), weights, {"format": "mlx"})
    (out / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(source / name, out)
    return out


def _can_quantise(_, layer):
    return hasattr(layer, "to_quantized") and layer.weight.shape[-1] % 32 == 0


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    for family in sys.argv[3:] or FAMILIES:
        for suffix in ("bf16", "q4"):
            build(family, Path(sys.argv[2]), Path(sys.argv[1]) / f"{family}-{suffix}", quantised=suffix == "q4")

"""The shapes of published models, from their config.json files and transformers' defaults, and their 4-bit size."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from qmlxd.core.units import GiB
from qmlxd.engine.memory import attention, estimate

QUANTISED = {"quantization": {"group_size": 64, "bits": 4}}
DEEPSEEK_MOE = {"n_shared_experts": 1, "n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
DEEPSEEK_MOE |= {"routed_scaling_factor": 2.5, "first_k_dense_replace": 3, "topk_method": "noaux_tc"}
DEEPSEEK_V3 = DEEPSEEK_MOE | {
    "vocab_size": 129_280, "hidden_size": 7168, "intermediate_size": 18_432, "num_hidden_layers": 61,
    "num_attention_heads": 128, "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128, "v_head_dim": 128, "max_position_embeddings": 163_840,
}  # fmt: skip
DELTA = {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
DELTA |= {"linear_conv_kernel_dim": 4, "full_attention_interval": 4, "head_dim": 256, "num_key_value_heads": 2}
DELTA |= {"vocab_size": 248_320, "num_hidden_layers": 48, "max_position_embeddings": 262_144, "rms_norm_eps": 1e-6}

# By name: the GiB of its weights, its `model_type`, and its text config.
_MODELS = {
    "Qwen3.5-122B": (64, "qwen3_5_moe", DELTA | {
        "hidden_size": 3072, "num_attention_heads": 32, "linear_num_value_heads": 64, "num_experts": 256,
        "num_experts_per_tok": 8, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024,
    }),
    "Qwen3.5-4B": (2.2, "qwen3_5", DELTA | {
        "hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 32, "num_attention_heads": 16,
        "num_key_value_heads": 4, "linear_num_value_heads": 32, "tie_word_embeddings": True,
    }),
    "Qwen3.5-9B": (4.7, "qwen3_5", DELTA | {
        "hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 32, "num_attention_heads": 16,
        "num_key_value_heads": 4, "linear_num_value_heads": 32,
    }),
    "Qwen3.6-35B-A3B": (18.2, "qwen3_5_moe", DELTA | {
        "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16, "linear_num_value_heads": 32,
        "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }),
    "Qwen3.8-27B": (14.1, "qwen3_5", DELTA | {
        "hidden_size": 5120, "intermediate_size": 17_408, "num_hidden_layers": 64, "num_attention_heads": 24,
        "num_key_value_heads": 4, "linear_num_value_heads": 48,
    }),
    "Qwen3.8-Flash-Next": (74, "qwen4_exp", DELTA | {
        "hidden_size": 2560, "num_attention_heads": 24, "linear_num_value_heads": 48, "num_experts": 512,
        "num_experts_per_tok": 10, "moe_intermediate_size": 640, "shared_expert_intermediate_size": 640,
        "hc_count": 4, "hc_lowrank": 320, "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128,
        "indexer_budget": 2048, "indexer_compress_ratio": 4, "ple_layer_ids": [2], "ple_embed_dim": 2560,
        "ngram_size": 3, "heads_per_ngram": 8, "ngram_vocab_size_base": 20_000_000, "split_ngram_parts": 128,
        "eos_token_id": 248_044, "output_gate_type": "sigmoid", "model_type": "qwen4_exp_text",
        "rope_parameters": {
            "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10],
        },
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 12,
    }),
    "GLM-4.7-Flash": (15.7, "glm4_moe_lite", {
        "hidden_size": 2048, "num_hidden_layers": 47, "num_attention_heads": 20, "num_key_value_heads": 20,
        "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256,
        "max_position_embeddings": 202_752,
    }),
    "GLM-5.3-Flash": (168, "glm5_next", {
        "hidden_size": 4096, "num_hidden_layers": 45, "num_attention_heads": 64, "kv_lora_rank": 512,
        "qk_rope_head_dim": 0, "qk_nope_head_dim": 256, "v_head_dim": 256, "index_n_heads": 32, "index_head_dim": 128,
        "index_kpool": 16, "max_position_embeddings": 1_048_576, "model_type": "glm5_next_text",
    }),
    "DeepSeek-V3": (352, "deepseek_v3", DEEPSEEK_V3),
    "DeepSeek-V3.2": (352, "deepseek_v32", DEEPSEEK_V3 | {
        "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048,
    }),
    "DeepSeek-V4-Flash": (141, "deepseek_v4", {
        "hidden_size": 4096, "num_hidden_layers": 43, "num_attention_heads": 64, "head_dim": 512, "index_n_heads": 64,
        "compress_ratios": [0, 0] + [4, 128] * 20 + [4], "max_position_embeddings": 1_048_576,
    }),
    "DeepSeek-V4.1": (290, "deepseek_v41", {  # without its engram layers, which mlx-lm refuses
        "hidden_size": 5120, "num_hidden_layers": 40, "num_attention_heads": 64, "head_dim": 512, "index_n_heads": 32,
        "compress_ratios": [0, 0] + [2] * 18 + [1] * 20, "kv_source_layer_ids": [2, 8, 14, 20],
        "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36], "max_position_embeddings": 1_048_576,
    }),
    "gpt-oss-20b": (11.3, "gpt_oss", {
        "num_hidden_layers": 24, "num_local_experts": 32, "num_attention_heads": 64, "num_key_value_heads": 8,
        "head_dim": 64, "sliding_window": 128, "max_position_embeddings": 131_072,
    }),
    "MiniMax-M2": (120, "minimax_m2", {
        "vocab_size": 200_064, "hidden_size": 3072, "intermediate_size": 1536, "num_hidden_layers": 62,
        "num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128, "rotary_dim": 64, "rope_theta": 5e6,
        "num_local_experts": 256, "num_experts_per_tok": 8, "shared_intermediate_size": 0, "rms_norm_eps": 1e-6,
        "max_position_embeddings": 196_608,
    }),
    "Gemma-4-31B": (16.1, "gemma4", {
        "hidden_size": 5376, "intermediate_size": 21_504, "num_hidden_layers": 60, "num_attention_heads": 32,
        "num_key_value_heads": 16, "head_dim": 256, "num_global_key_value_heads": 4, "global_head_dim": 512,
        "attention_k_eq_v": True, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "sliding_window": 1024,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10, "max_position_embeddings": 262_144,
    }),
    "Llama-4-Scout": (57, "llama4", {
        "vocab_size": 202_048, "hidden_size": 5120, "intermediate_size": 8192, "intermediate_size_mlp": 16_384,
        "num_hidden_layers": 48, "num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128,
        "num_local_experts": 16, "num_experts_per_tok": 1, "interleave_moe_layer_step": 1, "use_qk_norm": True,
        "attention_chunk_size": 8192, "attention_bias": False, "rms_norm_eps": 1e-5, "rope_theta": 5e5,
        "rope_scaling": None, "max_position_embeddings": 10_485_760, "model_type": "llama4_text",
    }),
}  # fmt: skip
_NESTED = {"qwen3_5", "qwen3_5_moe", "qwen4_exp", "glm5_next", "gemma4", "llama4"}

NAMES = list(_MODELS)
NEED_MLX_VLM = {"Qwen3.8-Flash-Next", "GLM-5.3-Flash", "DeepSeek-V4-Flash"}


def config(name):
    _, model_type, text = _MODELS[name]
    return {"model_type": model_type, **QUANTISED} | ({"text_config": text} if model_type in _NESTED else text)


def weight_bytes(name):
    """What is loaded into memory, roughly."""
    return int(_MODELS[name][0] * GiB)


@contextmanager
def sized_for_metal():
    """Estimates are those of a Mac, while the model is still traced for this machine's device."""
    metal = SimpleNamespace(on_gpu=lambda: True)
    with patch.object(attention, "device", metal), patch.object(estimate, "device", metal):
        yield

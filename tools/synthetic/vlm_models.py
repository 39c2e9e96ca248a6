"""Write tiny random models of the architectures that only mlx-vlm has. Their weights never change.

    python -m tools.synthetic.vlm_models OUT FAMILY

Qwen's are in the vendor's raw layout, so `vision_reference.py` can record what transformers makes of them.
Windows and top-k are a few dozen tokens at most, so that a short prompt passes them all.
"""

import json
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from qmlxd.engine.families.vlm import VlmArchitecture
from tools.synthetic import random_vision_model
from tools.synthetic.random_vision_model import TOWER, random_weight

COMMON = {"vocab_size": 320, "hidden_size": 64, "max_position_embeddings": 262144, "rms_norm_eps": 1e-6}
QWEN4 = COMMON | {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "hc_count": 2, "hc_lowrank": 32,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4, "output_gate_type": "sigmoid", "eos_token_id": 256,
    "indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}  # fmt: skip
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
EXPERTS |= {"shared_expert_intermediate_size": 32}
NGRAMS = {"ple_layer_ids": [3], "heads_per_ngram": 2, "ple_embed_dim": 128, "ngram_vocab_size_base": 200}
NGRAMS |= {"split_ngram_parts": 4}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "q_lora_rank": 32, "hc_mult": 2}
ROUTED |= {"hc_sinkhorn_iters": 2, "index_n_heads": 16, "index_head_dim": 32, "num_attention_heads": 2}
FAMILIES = {
    "qwen4_exp": QWEN4 | EXPERTS | NGRAMS,
    "qwen4": QWEN4 | {"intermediate_size": 64},
    "qwen4_moe": QWEN4 | EXPERTS | NGRAMS,
    "deepseek_v4": COMMON | ROUTED | {
        "num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1, "sliding_window": 24,
        "head_dim": 64, "qk_rope_head_dim": 16, "o_groups": 1, "o_lora_rank": 32, "index_topk": 8,
        "index_block": 4, "index_keep": 2,
    },
    "glm5_next": COMMON | ROUTED | {
        "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "full_attention"],
        "indexer_types": ["full", "full", "shared"], "first_k_dense_replace": 1, "intermediate_size": 64,
        "num_key_value_heads": 2, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 32,
        "linear_num_heads": 2, "linear_head_dim": 32, "index_topk": 32, "index_kpool": 8,
    },
}  # fmt: skip


def build(out, family, **changes):
    """`changes` replace values of the language model's config."""
    random_vision_model.build(out)  # for its tokenizer and its vision tower
    given = json.loads((out / "config.json").read_text())
    text = FAMILIES[family] | changes
    if family == "deepseek_v4":
        config = text | {"model_type": family}
    else:
        config = {"model_type": family, "text_config": text | {"model_type": f"{family}_text"}}
    if family.startswith("qwen"):
        config = given | config | {"vision_config": TOWER | {"model_type": f"{family}_vision"}}
    parameters = dict(tree_flatten(VlmArchitecture.build(config).model.parameters()))
    if family.startswith("qwen"):
        tower = {name: array for name, array in mx.load(str(out / "model.safetensors")).items() if "visual" in name}
        mx.eval(tower)
        weights = tower | filled(as_qwen_has_them(parameters))
    else:
        weights = filled({f"language_model.{name}": array for name, array in parameters.items()}, gains=True)
    mx.save_safetensors(str(out / "model.safetensors"), weights, {"format": "pt"})
    (out / "config.json").write_text(json.dumps(config, indent=1))
    return out


def as_qwen_has_them(parameters):
    renamed = {}
    for name, array in parameters.items():
        name = name.replace("model.", "model.language_model.").replace(".shards.", ".shard_")
        layer, _, projection = name.partition(".switch_mlp.")
        if projection:
            renamed |= {f"{layer}.experts.{number}.{projection}": expert for number, expert in enumerate(array)}
        else:
            renamed[name] = array.swapaxes(1, 2) if name.endswith("conv1d.weight") else array
    return renamed


def filled(parameters, gains=False):
    """With `gains`, norms are stored about 1. Qwen stores most of them less 1."""
    weights = {}
    for name, array in parameters.items():
        if name.endswith("tid2eid"):  # which experts each token goes to
            weights[name] = mx.array((np.arange(len(array))[:, None] + np.arange(array.shape[1])) % 4, mx.int32)
        elif name.endswith("A_log"):  # a slow decay, so that a recurrent state remembers the prompt
            weights[name] = mx.full(array.shape, -3.0)
        elif mx.issubdtype(array.dtype, mx.floating):
            weights[name] = random_weight(name, array.shape) + (gains and name.endswith("norm.weight"))
        else:
            weights[name] = array
    return weights


if __name__ == "__main__":
    build(Path(sys.argv[1]), sys.argv[2])

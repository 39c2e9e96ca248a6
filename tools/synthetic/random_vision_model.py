"""Write a tiny Qwen3.5-MoE with a vision tower, in the vendor's raw layout. Its random weights never change.

    python -m tools.synthetic.random_vision_model OUT

`vision_reference.py` records what transformers makes of it, so the project need not carry the weights.
"""

import json
import sys
import zlib
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3_5_moe
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tools.scripted_model import MARKERS, SPECIAL, TEMPLATE, VISION_TOKENS, tower_shapes

TEXT = {
    "model_type": "qwen3_5_moe_text", "vocab_size": 320, "hidden_size": 64, "num_hidden_layers": 4,
    "full_attention_interval": 2, "max_position_embeddings": 262144, "tie_word_embeddings": False,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128, "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.25, "mrope_section": [6, 6, 4],
        "mrope_interleaved": True,
    },
}  # fmt: skip
TOWER = {
    "depth": 2, "hidden_size": 96, "intermediate_size": 64, "num_heads": 4, "in_channels": 3, "patch_size": 16,
    "spatial_merge_size": 2, "temporal_patch_size": 2, "out_hidden_size": 64, "num_position_embeddings": 36,
}  # fmt: skip
PREPROCESSOR = {
    "size": {"shortest_edge": 4096, "longest_edge": 96 * 1024}, "patch_size": 16, "temporal_patch_size": 2,
    "merge_size": 2, "image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28],
}  # fmt: skip


def language_shapes(text):
    model = qwen3_5_moe.Model(qwen3_5_moe.ModelArgs("qwen3_5_moe", json.loads(json.dumps(text))))
    shapes = {}
    for name, array in tree_flatten(model.language_model.parameters()):
        name = name.replace("model.", "model.language_model.")
        layer, _, expert = name.partition(".switch_mlp.")
        if name.endswith("conv1d.weight"):
            shapes[name] = array.swapaxes(1, 2).shape
        elif expert == "down_proj.weight":
            shapes[f"{layer}.experts.down_proj"] = array.shape
        elif expert:
            shapes[f"{layer}.experts.gate_up_proj"] = mx.concatenate([array, array], axis=1).shape
        else:
            shapes[name] = array.shape
    return shapes


def random_weight(name, shape):
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)  # its stream is frozen
    is_a_gain = name.endswith(("norm1.weight", "norm2.weight", "merger.norm.weight", "linear_attn.norm.weight"))
    scale = 0.01 if "patch_embed" in name else 0.1
    return mx.array(scale * values + is_a_gain, mx.float32)


def build(out, **sizes):
    """`sizes` replace those of the language model."""
    text = TEXT | sizes
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL + list(VISION_TOKENS.values()))
    tokenizer.add_tokens(MARKERS)

    tower = tower_shapes(TOWER)
    width, frames, *patch, channels = tower["patch_embed.proj.weight"]
    tower["patch_embed.proj.weight"] = (width, channels, frames, *patch)
    shapes = language_shapes(text) | {f"model.visual.{name}": shape for name, shape in tower.items()}
    ids = {name: tokenizer.token_to_id(token) for name, token in VISION_TOKENS.items()}
    files = {
        "config.json": {"model_type": "qwen3_5_moe", "text_config": text, "vision_config": TOWER, **ids},
        "preprocessor_config.json": PREPROCESSOR,
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"},
    }
    out.mkdir(parents=True, exist_ok=True)
    weights = {name: random_weight(name, shape) for name, shape in shapes.items()}
    mx.save_safetensors(str(out / "model.safetensors"), weights, {"format": "pt"})
    tokenizer.save(str(out / "tokenizer.json"))
    (out / "chat_template.jinja").write_text(TEMPLATE.read_text())
    for name, content in files.items():
        (out / name).write_text(json.dumps(content, indent=1))


if __name__ == "__main__":
    build(Path(sys.argv[1]))

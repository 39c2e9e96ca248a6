"""Write a tiny real model that says given replies word for word, in any family's chat format.

    python -m tools.synthetic.parrot_model OUT FAMILY [--template FILE]

`scripted_model` speaks only Qwen's format. This one takes any template and special tokens, and its replies are
tokenised as a real model's are. The cue nearest the end of the prompt picks the reply. One DeltaNet layer holds that
cue and the last tokens, and the MLP has a unit for each place in each reply. Pushed off its reply, it starts again.

The architecture is Qwen3.5's whatever the format, so it tests how text is written and read, and nothing about a
family's layers. The replies in `parrot_families.json` were written from the vendors' templates, not recorded.
"""

import argparse
import json
from functools import cache
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3_5
from tokenizers import Tokenizer

from tools.scripted_model import train_tokenizer

FAMILIES = json.loads(Path(__file__).with_name("parrot_families.json").read_text())
BITS, MAX_CUES = 16, 14  # the first is the width of a token's code
# The residual stream: a constant, the cues, their latches, and the codes of this token and of those before it.
ONE, CUE, LATCH, CODES = 0, 1, 16, 32
SKETCH = """
{%- if tools %}{{ tools | map(attribute="function.name") | join(" ") }}{% endif %}
{%- for message in messages %}
{{- "\\n" + message.role + ": " ~ message.content }}
{%- for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}
{%- endfor %}
{%- if add_generation_prompt %}{{ PROMPT }}{% endif %}{# CALL #}"""


def sketch_template(family: dict) -> str:
    """Write a bare chat template with a family's generation prompt, and with its markers in a comment."""
    prompt = json.dumps(family["generation_prompt"], ensure_ascii=False)
    return SKETCH.replace("PROMPT", prompt).replace("{# CALL", "{# " + family["replies"]["CUE_CALL"])


@cache
def _base_vocabulary() -> str:
    return json.dumps(json.loads(train_tokenizer([]).to_str()) | {"added_tokens": []})


def write_tokenizer(out: Path, family: dict, cues: list[str], template: str) -> Tokenizer:
    """Write all of a model's folder that concerns its text."""
    tokenizer = Tokenizer.from_str(_base_vocabulary())
    tokenizer.add_special_tokens(family["special"])
    tokenizer.add_tokens(family["plain"] + cues)
    out.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(out / "tokenizer.json"))
    tokens = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": family["eos"][0], "bos_token": family["bos"]}
    (out / "tokenizer_config.json").write_text(json.dumps(tokens))
    (out / "config.json").write_text(json.dumps({"eos_token_id": [*map(tokenizer.token_to_id, family["eos"])]}))
    (out / "chat_template.jinja").write_text(template)
    return tokenizer


def code(token: int | np.ndarray) -> np.ndarray:
    """Spell a token's id in bits of 1 and -1, or each of an array's in a row."""
    return np.where(np.expand_dims(token, -1) >> np.arange(BITS) & 1, 1, -1)


def memory_for(scripts: list[list[int]]) -> int:
    """Find how many of the last tokens tell all places in a reply apart. The model's cost grows with it."""
    for memory in range(12, 33):  # with fewer, one that is pushed off its reply finds its way back in
        if all(len({tuple(script[:at][-memory:]) for at in range(len(script))}) == len(script) for script in scripts):
            return memory
    raise ValueError(f"a reply repeats {memory} tokens")


def remember(weights: dict, cues: int, memory: int, scale: float) -> None:
    """Value head 0 latches the cue. Head n forgets at once, and so holds the code of the token n back."""

    def part(name: str) -> np.ndarray:
        return weights[f"model.layers.0.linear_attn.{name}"]

    qkv, conv, out = part("in_proj_qkv.weight"), part("conv1d.weight"), part("out_proj.weight")
    qkv[0, ONE] = qkv[32, ONE] = 1
    conv[:96, -1] = 1
    part("in_proj_z.weight")[:, ONE] = 20 / scale
    part("A_log")[:], part("A_log")[0] = 5, -60
    part("in_proj_b.weight")[:, ONE], part("in_proj_b.weight")[0, ONE] = 30 / scale, -30 / scale
    for n in range(cues):
        qkv[64 + n, CUE + n], part("in_proj_b.weight")[0, CUE + n] = 20 / scale, 60 / scale
        out[LATCH + n, n] = 1 / (20 * 32**0.5)
    for back in range(1, memory):
        conv[64 + 32 * back : 96 + 32 * back, -1 - back] = 1
        for bit in range(BITS):
            for row, sign in (32 * back + bit, 1), (32 * back + BITS + bit, -1):
                qkv[64 + row, CODES + bit] = sign * 20 / scale
                out[CODES + BITS * back + bit, row] = sign / (20 * 2**0.5)


def build(out: Path, family: dict, replies: dict[str, str], template: str) -> None:
    """Write a model that answers each cue with its reply."""
    cues = list(replies)
    assert len(cues) <= MAX_CUES
    tokenizer = write_tokenizer(out, family, cues, template)
    scripts = [tokenizer.encode(text).ids for text in replies.values()]
    said = sorted({token for script in scripts for token in script})
    memory = memory_for(scripts)
    first_said = CODES + BITS * memory
    hidden = -(-(first_said + len(said)) // 64) * 64
    text = {
        "model_type": "qwen3_5_text", "vocab_size": -(-tokenizer.get_vocab_size() // 64) * 64, "hidden_size": hidden,
        "intermediate_size": sum(map(len, scripts)), "num_hidden_layers": 2, "full_attention_interval": 2,
        "max_position_embeddings": 32768, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64,
        "linear_num_key_heads": 1, "linear_num_value_heads": memory, "linear_key_head_dim": 32,
        "linear_value_head_dim": 32, "linear_conv_kernel_dim": memory, "tie_word_embeddings": False,
    }  # fmt: skip
    eos = [tokenizer.token_to_id(token) for token in family["eos"]]
    config = {"model_type": "qwen3_5", "eos_token_id": eos, "text_config": text}
    model = qwen3_5.Model(qwen3_5.ModelArgs.from_dict(config))
    weights = {
        key.removeprefix("language_model."): np.full(value.shape, float("norm" in key), np.float32)
        for key, value in tree_flatten(model.parameters())
    }

    embed = weights["model.embed_tokens.weight"]
    embed[:, CODES : CODES + BITS] = code(np.arange(len(embed)))
    embed[:, [ONE, CUE + MAX_CUES]] = 1
    for n, cue in enumerate(cues):
        embed[tokenizer.token_to_id(cue), [CUE + n, CUE + MAX_CUES]] = 1, 0
    remember(weights, len(cues), memory, scale=(hidden / (BITS + 2)) ** 0.5)

    # A unit fires when the cue and the reply so far both match. The longest match wins.
    gate, up, down = (weights[f"model.layers.0.mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
    up[:, ONE] = 0.01
    places = [
        (n, script[:at][::-1][:memory], script[at]) for n, script in enumerate(scripts) for at in range(len(script))
    ]
    for unit, (n, before, token) in enumerate(places):
        gate[unit, CODES : CODES + BITS * len(before)] = 20 * code(np.array(before, int)).ravel()
        gate[unit, LATCH + n], gate[unit, ONE] = 40, -20 * (BITS * len(before) + 1)
        down[first_said + said.index(token), unit] = 30 * (1 + len(before)) ** 2
    for n, token in enumerate(said):
        weights["lm_head.weight"][token, first_said + n] = 2

    arrays = {f"language_model.{key}": mx.array(value) for key, value in weights.items()}
    mx.save_safetensors(str(out / "model.safetensors"), arrays, {"format": "mlx"})
    (out / "config.json").write_text(json.dumps(config, indent=1))


def build_coder(out: Path) -> Path:
    """Write a model with Qwen's fill-in-the-middle tokens. It completes CUE_SUM, pads, and would then go on."""
    tokens = [f"<|fim_{name}|>" for name in ("prefix", "suffix", "middle", "pad")]
    family = FAMILIES["qwen3"] | {"plain": FAMILIES["qwen3"]["plain"] + tokens}
    build(out, family, {"CUE_SUM": "return a + b<|fim_pad|>more<|im_end|>"}, sketch_template(family))
    return out


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("--template", type=Path, help="the vendor's chat template, in place of a bare one")
    args = parser.parse_args()
    chosen = FAMILIES[args.family]
    build(args.out, chosen, chosen["replies"], args.template.read_text() if args.template else sketch_template(chosen))

"""Write a tiny Qwen3.5-MoE model folder whose real forward pass says scripted replies.

    python -m tools.scripted_model OUT [--template FILE] [--scripts FILE.json] [--odd-cuts] [--mtp] [--vision]

Any mlx-lm server loads the folder unchanged, so it tests a server from outside.

A script is a cue and a reply. The cue nearest the end of the prompt picks the reply.
Only the first DeltaNet layer's recurrent state remembers that cue, so a wrong restore
gives a wrong reply. The other layers are random with long memory: they cannot change the
winning token, but they move the runners-up, so `top_logprobs` fingerprint the whole context.

A reply is a list of pieces, one token each, and re-encodes to those same tokens. With
--odd-cuts the tokenizer decodes them but never produces them, so a reply re-encodes
differently from how it was sampled, as a real model's reply sometimes does.

With --mtp, mtp.safetensors holds a prediction head that passes the token's embedding through.
So it predicts a scripted reply wherever one token settles the next.

With --vision, a tower turns a colour into a cue: a red image picks the first script, a green
one the second and a blue one the third.
"""

import argparse
import json
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path
from pydoc_data.topics import topics

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3_5
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

TEMPLATE = Path(__file__).with_name("scripted_template.jinja")
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
}
TOWER = {
    "depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 16,
    "spatial_merge_size": 2, "temporal_patch_size": 2, "out_hidden_size": 128, "num_position_embeddings": 16,
}  # fmt: skip
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"

# Each reply is (thinking, answer). A piece has one follower, so it may stand only once in all
# scripts; the exceptions are "<tool_call>" and a closing "</tool_call>", once per answer.
Scripts = dict[str, tuple[list[str], list[str]]]
READ = ["\n<function=read>\n<param", "eter=path>\n", "notes.txt", "\n</parameter>\n</function>\n"]
SCRIPTS: Scripts = {
    "CUE_HELLO": (["A greeting", " will do."], ["Hello", " there", "."]),
    "CUE_READ": (["I need", " the file."], ["<tool_call>", *READ, "</tool_call>"]),
    "CUE_DONE": (["The tool", " answered."], ["All", " done", "."]),
    "CUE_LONG": (["Count."], [f"{'' if n == 0 else ' '}n{n:03}" for n in range(300)]),
}

# The residual stream, by dimension: who writes where.
HIDDEN, MAX_CUES = 128, 12
CODE = slice(0, 64)  # embedding: which token this is
CUE = 64  # embedding: one-hot cue, MAX_CUES wide
FAN_OUT = {"\n": 76, "\n\n": 77, "<tool_call>": 78}  # embedding: the cue picks what follows me
FAN_IN = {"</think>": 79, "</tool_call>": 80, "<|im_end|>": 81}  # embedding: this follows me
ONE = 82  # embedding: constant
LATCH = 84  # first layer: the latest cue, MAX_CUES wide
FREE = slice(96, 128)  # every layer

FULL = {
    "model_type": "qwen3_5_moe_text", "num_hidden_layers": 4, "full_attention_interval": 4,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32,
    "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64,
}  # fmt: skip
# For most tests: one layer of each kind and no experts, so a pass takes half as long.
# The latch's key is constant, so only the heads of a second key remember the rest of the context.
SMALL = {
    "model_type": "qwen3_5_text", "num_hidden_layers": 2, "full_attention_interval": 2,
    "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 32, "intermediate_size": 32,
}  # fmt: skip
LARGE_STATE = FULL | {"linear_num_value_heads": 64, "linear_key_head_dim": 1024}  # 25 MB, with few more weights


@cache
def _trained() -> str:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*topics.values(), *["a\n\nb"] * 500], trainer)
    return tokenizer.to_str()


def train_tokenizer(cues: list[str]) -> Tokenizer:
    tokenizer = Tokenizer.from_str(_trained())
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(MARKERS + [cue for cue in cues if cue not in MARKERS])
    return tokenizer


def spell(text: str) -> str:
    """The text as a byte-level vocabulary writes it."""
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return "".join(part for part, _ in byte_level.pre_tokenize_str(text))


def unique_pieces(pieces: list[str], taken: set[str]) -> list[str]:
    """Re-cut a reply so that no piece but a marker is a token already: its text stays the same."""
    out: list[str] = []
    for is_marker, group in groupby(pieces, MARKERS.__contains__):
        run, held = [], ""
        for piece in group:
            held += piece
            if is_marker or (spell(held) not in taken and held not in run):
                run.append(held)
                held = ""
        if run:
            run[-1] += held
        if not is_marker and (not run or spell(run[-1]) in taken):
            raise SystemExit(f"reply {''.join(pieces)!r} is too short, or repeats another")
        taken.update(map(spell, run))
        out += run
    return out


def with_pieces(tokenizer: Tokenizer, pieces: list[str], odd_cuts: bool) -> tuple[Tokenizer, dict[str, int]]:
    """Give every piece a token id of its own."""
    if not odd_cuts:
        tokenizer.add_tokens(pieces)
        return tokenizer, {piece: tokenizer.token_to_id(piece) for piece in pieces}
    spec = json.loads(tokenizer.to_str())
    vocab = spec["model"]["vocab"]
    vocab.update({token["content"]: token["id"] for token in spec["added_tokens"]})
    ids = {piece: len(vocab) + n for n, piece in enumerate(pieces)}
    vocab.update({spell(piece): token for piece, token in ids.items()})
    return Tokenizer.from_str(json.dumps(spec)), ids


def build(out: Path, template: Path, scripts: Scripts, odd_cuts: bool, shape: dict = FULL) -> None:
    """Write the model. `shape` is FULL, SMALL or LARGE_STATE."""
    cues = list(scripts)
    if len(cues) > MAX_CUES:
        raise SystemExit(f"at most {MAX_CUES} scripts")
    base = train_tokenizer(cues)
    taken = set(base.get_vocab())
    chains = [
        [
            "\n", *unique_pieces([*thinking[:-1], thinking[-1] + "\n"], taken), "</think>",
            "\n\n", *unique_pieces(answer, taken), "<|im_end|>",
        ]
        for thinking, answer in scripts.values()
    ]  # fmt: skip
    shared = {text: base.encode(text).ids[0] for text in FAN_OUT | FAN_IN}
    pieces = [piece for chain in chains for piece in chain if piece not in shared]
    tokenizer, ids = with_pieces(base, pieces, odd_cuts)
    ids |= shared
    vocab_size = -(-tokenizer.get_vocab_size() // 64) * 64

    text_config = {
        "vocab_size": vocab_size, "hidden_size": HIDDEN, "max_position_embeddings": 262144,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "tie_word_embeddings": False,
        "linear_value_head_dim": 32, "linear_conv_kernel_dim": 4,
    } | shape  # fmt: skip
    model_type = shape["model_type"].removesuffix("_text")
    config = {"model_type": model_type, "eos_token_id": [ids["<|im_end|>"]], "text_config": text_config}
    mx.random.seed(0)
    model = qwen3_5.Model(qwen3_5.ModelArgs.from_dict(config))
    weights = {k.removeprefix("language_model."): np.array(v) for k, v in tree_flatten(model.parameters())}
    rng = np.random.default_rng(0)

    for key, value in weights.items():
        if key.endswith(("out_proj.weight", "o_proj.weight", "down_proj.weight")):
            value[..., : FREE.start, :] = 0
            value *= 2 if "attn" in key else 0.3
        elif key.endswith("A_log"):
            value[:] = -9  # remembers for thousands of tokens

    code = rng.standard_normal((vocab_size, CODE.stop)).astype(np.float32)
    code /= np.linalg.norm(code, axis=1, keepdims=True)
    embed = weights["model.embed_tokens.weight"]
    embed[:] = 0
    embed[:, CODE], embed[:, ONE] = 8 * code, 8
    for text, flag in FAN_OUT.items():
        embed[ids[text], CODE], embed[ids[text], flag] = 0, 8
    for n, cue in enumerate(cues):
        embed[tokenizer.token_to_id(cue), CODE], embed[tokenizer.token_to_id(cue), CUE + n] = 0, 8

    # Value head 0 of the first layer is a latch: constant key, no decay, written by cues only.
    def first(name: str) -> np.ndarray:
        return weights[f"model.layers.0.linear_attn.{name}"]

    qkv, conv = first("in_proj_qkv.weight"), first("conv1d.weight")
    key_width = shape["linear_key_head_dim"]
    keys = shape["linear_num_key_heads"] * key_width  # the row at which they start
    values = 2 * keys
    latch = np.r_[:key_width, keys : keys + key_width, values : values + 32]
    qkv[latch], conv[latch], first("in_proj_z.weight")[:32] = 0, 0, 0
    conv[latch, -1] = 1
    qkv[0, ONE] = qkv[keys, ONE] = first("in_proj_z.weight")[:32, ONE] = 1
    first("A_log")[0], first("in_proj_b.weight")[0], first("out_proj.weight")[:, :32] = -60, 0, 0
    first("in_proj_b.weight")[0, ONE] = -8
    for n in range(len(cues)):
        qkv[values + n, CUE + n], first("in_proj_b.weight")[0, CUE + n] = 1, 16
        first("out_proj.weight")[LATCH + n, n] = 0.1

    head = weights["lm_head.weight"]
    head[:] = 0
    head[:, FREE] = 0.5 * rng.standard_normal((vocab_size, FREE.stop - FREE.start))
    head[list(ids.values()), FREE] = 0
    head[tokenizer.get_vocab_size() :, ONE] = -10
    for n, chain in enumerate(chains):
        for text, follower in pairwise(chain):
            token, row = ids[text], head[ids[follower]]
            if text in FAN_OUT:
                row[FAN_OUT[text]] = max(row[FAN_OUT[text]], 10 if n else 11)  # no cue: first script
                row[LATCH + n] = 6
            elif follower in FAN_IN:
                embed[token, CODE], embed[token, FAN_IN[follower]], row[FAN_IN[follower]] = 0, 8, 12
            else:
                row[CODE] = 12 * code[token]

    out.mkdir(parents=True, exist_ok=True)
    arrays = {f"language_model.{k}": mx.array(v) for k, v in weights.items()}
    mx.save_safetensors(str(out / "model.safetensors"), arrays, {"format": "mlx"})
    tokenizer.save(str(out / "tokenizer.json"))
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (out / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (out / "config.json").write_text(json.dumps(config, indent=1))
    (out / "chat_template.jinja").write_text(template.read_text())


def add_mtp(folder: Path) -> None:
    num_layers = json.loads((folder / "config.json").read_text())["text_config"]["num_hidden_layers"]
    attention_layer = f"language_model.model.layers.{num_layers - 1}."
    head = {
        "layers.0." + name.removeprefix(attention_layer): mx.full(value.shape, float(value.ndim == 1))
        for name, value in mx.load(str(folder / "model.safetensors")).items()
        if name.startswith(attention_layer)
    }
    head["fc.weight"] = mx.eye(HIDDEN, 2 * HIDDEN)
    head |= {f"{name}.weight": mx.ones(HIDDEN) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    mx.save_safetensors(str(folder / "mtp.safetensors"), {f"mtp.{name}": value for name, value in head.items()})


def tower_shapes(config: dict) -> dict[str, tuple[int, ...]]:
    """As a converted model has them."""
    width = config["hidden_size"]
    merged = width * config["spatial_merge_size"] ** 2
    patch = config["patch_size"]
    layers = {
        "patch_embed.proj": (width, config["temporal_patch_size"], patch, patch, 3),
        "merger.norm": (width,),
        "merger.linear_fc1": (merged, merged),
        "merger.linear_fc2": (config["out_hidden_size"], merged),
    }
    block = {
        "norm1": (width,),
        "norm2": (width,),
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
        "mlp.linear_fc1": (config["intermediate_size"], width),
        "mlp.linear_fc2": (width, config["intermediate_size"]),
    }
    layers |= {f"blocks.{n}.{name}": shape for n in range(config["depth"]) for name, shape in block.items()}
    shapes = {"pos_embed.weight": (config["num_position_embeddings"], width)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def add_tower(folder: Path, depth: int = 1) -> None:
    """Its blocks pass their input through."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(VISION_TOKENS.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    trunk = mx.load(str(folder / "model.safetensors"))
    for name, constant in (("model.embed_tokens", 8), ("lm_head", -10)):  # rows for those tokens
        rows = mx.zeros((64, HIDDEN))
        rows[:, ONE] = constant
        trunk[f"language_model.{name}.weight"] = mx.concatenate([trunk[f"language_model.{name}.weight"], rows])
    mx.eval(trunk)
    mx.save_safetensors(str(folder / "model.safetensors"), trunk, {"format": "mlx"})

    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["vocab_size"] += 64
    config["vision_config"] = TOWER | {"depth": depth}
    config |= {name: tokenizer.token_to_id(token) for name, token in VISION_TOKENS.items()}
    (folder / "config.json").write_text(json.dumps(config, indent=1))

    tower = {name: mx.zeros(shape) for name, shape in tower_shapes(config["vision_config"]).items()}
    tower["merger.norm.weight"] += 1
    tower["merger.linear_fc2.bias"][ONE] = 8
    for colour in range(3):
        tower["patch_embed.proj.weight"][colour, ..., colour] = 1 / (2 * TOWER["patch_size"] ** 2)
        tower["patch_embed.proj.bias"][colour] = 1
        tower["merger.linear_fc1.weight"][colour, colour] = 1
        tower["merger.linear_fc2.weight"][CUE + colour, colour] = 8 / (TOWER["hidden_size"] - 1) ** 0.5
    named = {f"vision_tower.{name}": value for name, value in tower.items()}
    mx.save_safetensors(str(folder / "model-vision.safetensors"), named, {"format": "mlx"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--template", type=Path, default=TEMPLATE)
    parser.add_argument("--scripts", type=Path, help='JSON: {"CUE": [[thinking pieces], [answer pieces]], ...}')
    parser.add_argument("--odd-cuts", action="store_true")
    parser.add_argument("--mtp", action="store_true")
    parser.add_argument("--vision", action="store_true")
    args = parser.parse_args()
    build(args.out, args.template, json.loads(args.scripts.read_text()) if args.scripts else SCRIPTS, args.odd_cuts)
    if args.mtp:
        add_mtp(args.out)
    if args.vision:
        add_tower(args.out)

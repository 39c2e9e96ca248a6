"""Write tiny random models that embed or rerank, in their vendors' layouts. It needs neither MLX nor torch.

python -m tools.synthetic.pooling_models FOLDER [NAME ...]
"""

import json
import string
import sys
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

WIDTH, INNER, VOCAB, NUM_LAYERS = 64, 96, 320, 3
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": NUM_LAYERS,
    "num_attention_heads": 4,
    "max_position_embeddings": 96,
}
QWEN_SIZES = SIZES | {"max_position_embeddings": 1400, "num_key_value_heads": 2, "head_dim": 32, "rope_theta": 1e6}
ONE_LABEL = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
NORMALIZE = ("Normalize", None)


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_weights(folder, shapes):
    """Each tensor depends only on its name and shape."""
    tensors = {}
    for name, shape in shapes.items():
        noise = np.random.default_rng(zlib.crc32(name.removeprefix("model.").encode())).standard_normal(shape)
        is_gain = len(shape) == 1 and name.endswith("weight")
        tensors[name] = (1 + noise / 10 if is_gain else noise / shape[-1] ** 0.5).astype(np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_modules(folder, *modules):
    """Each module after the transformer is its class's name and its config."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        path = f"{index}_{kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"})
        if config:
            write_json(folder / path / "config.json", config)
        if kind == "Dense":
            write_weights(folder / path, biased("linear", config["out_features"], config["in_features"]))
    write_json(folder / "modules.json", listed)


def pooling(**options):
    return "Pooling", {"word_embedding_dimension": WIDTH, **options}


def biased(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def prefixed(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def write_tokenizer(folder, tokenizer, **config):
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", config)


def write_word_pieces(folder):
    """A cased vocabulary of single characters, with padding and truncation baked in as sentence-transformers does."""
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    characters = string.ascii_letters + string.digits
    pieces = [*specials, *characters, *string.punctuation, *(f"##{each}" for each in characters)]
    tokenizer = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.add_special_tokens(specials)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=16)
    write_tokenizer(folder, tokenizer, tokenizer_class="BertTokenizer", do_lower_case=False)


def byte_pairs(first=()):
    merges = [("y", "e"), ("ye", "s"), ("n", "o"), ("Ġ", "t"), ("h", "e"), (">", ":"), ("Ċ", "Ċ"), ("?", "Ċ")]
    pieces = [*first, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


def write_roberta_tokenizer(folder):
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    tokenizer = byte_pairs(specials)
    tokenizer.add_special_tokens(specials)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    write_tokenizer(
        folder, tokenizer, tokenizer_class="PreTrainedTokenizerFast", pad_token="<pad>", model_max_length=94
    )


def write_qwen_tokenizer(folder, appends_end):
    tokenizer = byte_pairs()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    if appends_end:
        end = ("<|endoftext|>", tokenizer.token_to_id("<|endoftext|>"))
        tokenizer.post_processor = processors.TemplateProcessing(f"$A {end[0]}", f"$A $B {end[0]}", [end])
    write_tokenizer(
        folder,
        tokenizer,
        tokenizer_class="Qwen2Tokenizer",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        model_max_length=131072,
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
    )


def bert_shapes(num_types):
    shapes = {
        "embeddings.word_embeddings.weight": (VOCAB, WIDTH),
        "embeddings.position_embeddings.weight": (SIZES["max_position_embeddings"], WIDTH),
        "embeddings.token_type_embeddings.weight": (num_types, WIDTH),
        **biased("embeddings.LayerNorm", WIDTH),
    }
    layer = biased("intermediate.dense", INNER, WIDTH) | biased("output.dense", WIDTH, INNER)
    layer |= biased("attention.output.LayerNorm", WIDTH) | biased("output.LayerNorm", WIDTH)
    for name in ("self.query", "self.key", "self.value", "output.dense"):
        layer |= biased(f"attention.{name}", WIDTH, WIDTH)
    for index in range(NUM_LAYERS):
        shapes |= prefixed(f"encoder.layer.{index}.", layer)
    return shapes


def modernbert_shapes():
    shapes = {"embeddings.tok_embeddings": (VOCAB, WIDTH), "embeddings.norm": (WIDTH,), "final_norm": (WIDTH,)}
    layer = {"attn.Wqkv": (3 * WIDTH, WIDTH), "attn.Wo": (WIDTH, WIDTH), "attn_norm": (WIDTH,)}
    layer |= {"mlp.Wi": (2 * INNER, WIDTH), "mlp.Wo": (WIDTH, INNER), "mlp_norm": (WIDTH,)}
    for index in range(NUM_LAYERS):
        shapes |= prefixed(f"layers.{index}.", layer)
    del shapes["layers.0.attn_norm"]
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def qwen_shapes():
    shapes = {"embed_tokens": (VOCAB, WIDTH), "norm": (WIDTH,)}
    attention = {"q_proj": (128, WIDTH), "k_proj": (64, WIDTH), "v_proj": (64, WIDTH), "o_proj": (WIDTH, 128)}
    layer = prefixed("self_attn.", attention | {"q_norm": (32,), "k_norm": (32,)})
    layer |= prefixed("mlp.", {"gate_proj": (INNER, WIDTH), "up_proj": (INNER, WIDTH), "down_proj": (WIDTH, INNER)})
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    for index in range(NUM_LAYERS):
        shapes |= prefixed(f"layers.{index}.", layer)
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def write_config(folder, model_type, architecture, **config):
    write_json(folder / "config.json", {"model_type": model_type, "architectures": [architecture], **config})


def write_qwen(folder, architecture, shapes, appends_end=False, **config):
    write_config(folder, "qwen3", architecture, **QWEN_SIZES, rms_norm_eps=1e-6, **config)
    write_weights(folder, shapes)
    write_qwen_tokenizer(folder, appends_end)


def bert_embedder(folder):
    """Every pooling mode at once, in the new form, then a Dense. It lowers its texts and has a default prompt."""
    write_config(folder, "bert", "BertModel", **SIZES)
    write_weights(folder, bert_shapes(2) | biased("pooler.dense", WIDTH, WIDTH))
    write_word_pieces(folder)
    dense = {"in_features": len(MODES) * WIDTH, "out_features": 24, "bias": True}
    dense["activation_function"] = "torch.nn.modules.activation.Tanh"
    write_modules(folder, pooling(pooling_mode=MODES), ("Dense", dense), NORMALIZE)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 80, "do_lower_case": True})
    prompts = {"prompts": {"query": "q: "}, "default_prompt_name": "query"}
    write_json(folder / "config_sentence_transformers.json", prompts)


def bert_reranker(folder):
    write_config(folder, "bert", "BertForSequenceClassification", **SIZES, **ONE_LABEL)
    trunk = bert_shapes(2) | biased("pooler.dense", WIDTH, WIDTH)
    write_weights(folder, prefixed("bert.", trunk) | biased("classifier", 1, WIDTH))
    write_word_pieces(folder)


ROBERTA = SIZES | {"pad_token_id": 1, "type_vocab_size": 1, "layer_norm_eps": 1e-5}


def roberta_embedder(folder):
    """CLS pooling in the old form, with no Normalize."""
    write_config(folder, "xlm-roberta", "XLMRobertaModel", **ROBERTA)
    write_weights(folder, bert_shapes(1) | biased("pooler.dense", WIDTH, WIDTH))
    write_roberta_tokenizer(folder)
    write_modules(folder, pooling(pooling_mode_cls_token=True, pooling_mode_mean_tokens=False))


def roberta_reranker(folder):
    write_config(folder, "roberta", "RobertaForSequenceClassification", **ROBERTA, **ONE_LABEL)
    head = biased("classifier.dense", WIDTH, WIDTH) | biased("classifier.out_proj", 1, WIDTH)
    write_weights(folder, prefixed("roberta.", bert_shapes(1)) | head)
    write_roberta_tokenizer(folder)


MODERNBERT = SIZES | {"local_attention": 8, "pad_token_id": 1}
MODERNBERT |= {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}


def modernbert_embedder(folder):
    """With the keys that transformers 5 saves."""
    ropes = {"full_attention": {"rope_theta": 500.0}, "sliding_attention": {"rope_theta": 50.0}}
    layer_types = ["full_attention", "sliding_attention", "full_attention"]
    write_config(folder, "modernbert", "ModernBertModel", **MODERNBERT, rope_parameters=ropes, layer_types=layer_types)
    write_weights(folder, modernbert_shapes())
    write_roberta_tokenizer(folder)
    write_modules(folder, pooling(pooling_mode_mean_tokens=True))


def modernbert_reranker(folder):
    config = MODERNBERT | ONE_LABEL | {"classifier_pooling": "mean", "global_rope_theta": 500.0}
    write_config(folder, "modernbert", "ModernBertForSequenceClassification", **config)
    head = {"head.dense.weight": (WIDTH, WIDTH), "head.norm.weight": (WIDTH,)} | biased("classifier", 1, WIDTH)
    write_weights(folder, prefixed("model.", modernbert_shapes()) | head)
    write_roberta_tokenizer(folder)


def qwen_embedder(folder):
    """As Qwen's 8B: a chat model's config, but weights with no prefix and no output layer."""
    write_qwen(folder, "Qwen3ForCausalLM", qwen_shapes(), appends_end=True, tie_word_embeddings=False)
    write_modules(folder, pooling(pooling_mode_lasttoken=True, pooling_mode_mean_tokens=False), NORMALIZE)


def qwen_reranker(folder, is_tied=True):
    """As Qwen first published it. Only its name tells it from a chat model."""
    head = {} if is_tied else {"lm_head.weight": (VOCAB, WIDTH)}
    write_qwen(folder, "Qwen3ForCausalLM", prefixed("model.", qwen_shapes()) | head, tie_word_embeddings=is_tied)


def qwen_classifier(folder):
    shapes = prefixed("model.", qwen_shapes()) | {"score.weight": (1, WIDTH)}
    write_qwen(folder, "Qwen3ForSequenceClassification", shapes, tie_word_embeddings=True, **ONE_LABEL)


MODELS = {
    "bert-embedder": bert_embedder,
    "bert-reranker": bert_reranker,
    "roberta-embedder": roberta_embedder,
    "roberta-reranker": roberta_reranker,
    "modernbert-embedder": modernbert_embedder,
    "modernbert-reranker": modernbert_reranker,
    "qwen-embedder": qwen_embedder,
    "Qwen3-Reranker-tied": qwen_reranker,
    "Qwen3-Reranker-untied": lambda folder: qwen_reranker(folder, is_tied=False),
    "qwen-seq-cls": qwen_classifier,
}


def build(parent, name):
    """Write one of `MODELS` into a new folder of its name, and return that."""
    folder = Path(parent, name)
    folder.mkdir(parents=True)
    MODELS[name](folder)
    return folder


if __name__ == "__main__":
    for name in sys.argv[2:] or MODELS:
        print(build(sys.argv[1], name))

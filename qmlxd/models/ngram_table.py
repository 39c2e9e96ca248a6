"""Estimates the size of a model's n-gram table, which stays on the SSD, from its config. Pure."""

from qmlxd.core.request import Json
from qmlxd.models.config import text_config_of


def ngram_table_bytes(config: Json) -> int:
    """Estimate how many bytes of the weight files are never loaded. It errs on the small side, and may be 0."""
    try:
        text = text_config_of(config)
        if not text.get("ple_layer_ids") or text.get("ple_storage"):  # the second is kept in files of its own
            return 0
        num_rows = int(text.get("ngram_vocab_size_base", 20_000_000))  # of each head, whose widths add up
        width = int(text.get("ple_embed_dim") or text["hidden_size"])
        return int(len(text["ple_layer_ids"]) * num_rows * width * _bits_per_value(text) / 8)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError):
        return 0


def _bits_per_value(config: Json) -> float:
    general = config.get("quantization") or config.get("quantization_config") or {}
    own = next((entry for path, entry in general.items() if "ngram_embedding" in path), True)
    quantization = general if own is True else own or {}
    if quantization.get("quant_method") == "fp8":
        return 8
    if "bits" not in quantization:
        return 32 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 16
    bits_per_group = 32 if quantization.get("mode", "affine") == "affine" else 8  # a scale and a bias, or a scale
    return float(quantization["bits"] + bits_per_group / quantization["group_size"])

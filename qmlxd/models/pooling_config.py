"""Reads how an embedding or reranking model is to be run, from the files that sentence-transformers would read.

Whatever in them would change the result, and cannot be followed, is refused by name. It needs no weights and no MLX.
"""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from qmlxd.core.errors import UserError, one_line
from qmlxd.core.pooling import ModelTask
from qmlxd.core.request import Json
from qmlxd.models.config import read_json
from qmlxd.models.libraries import how_to_install_vlm
from qmlxd.models.task import Module, read_modules

T = TypeVar("T")

# By `model_type`: the module of mlx-lm (Qwen3) or mlx-vlm (the encoders) that has its layers.
_ARCHITECTURES = {
    "bert": "bert",
    "camembert": "xlm_roberta",
    "modernbert": "modernbert",
    "qwen3": "qwen3",
    "roberta": "xlm_roberta",
    "xlm-roberta": "xlm_roberta",
}
# Those layers assume these values of config.json, and do not read them.
_ENCODER_ASSUMES = {"position_embedding_type": "absolute", "is_decoder": False, "hidden_activation": "gelu"}
_QWEN_ASSUMES = {
    "attention_bias": False,
    "hidden_act": "silu",
    "is_causal": True,
    "use_bidirectional_attention": False,
    "use_sliding_window": False,
}
_POOLING_FLAGS = {  # the old form of a Pooling config, in the order in which several modes are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_DENSE_ACTIVATIONS = {"GELU", "Identity", "ReLU", "Tanh"}
_SCORE_ACTIVATIONS = {"Identity", "Sigmoid"}
_SENTENCE = "sentence_embedding"


class Dense(NamedTuple):
    """A linear layer over the pooled vector."""

    path: str
    out_features: int
    bias: bool
    activation: str  # the name of torch's class


class Normalize(NamedTuple):
    """Scales a vector to length 1."""


class LogitScore(Struct, frozen=True):
    """The two tokens whose logits a generative reranker compares."""

    true_token_id: int
    false_token_id: int | None = None


class PoolingConfig(Struct, kw_only=True):
    architecture: str  # the name of its module in mlx-lm or mlx-vlm
    model: Json  # config.json
    max_length: int  # in tokens, special ones included
    do_lower_case: bool
    default_prompt: str  # goes before each text, or is a Qwen3 reranker's instruction
    pooling_modes: list[str] = []  # none for a reranker
    is_pooling_assumed: bool = False  # a conversion of Qwen3-Embedding has lost the file
    layers: list[Dense | Normalize] = []  # after the pooling
    truncate_dim: int | None = None
    logit_score: LogitScore | None = None

    @property
    def is_encoder(self) -> bool:
        return self.architecture != "qwen3"


class _Sizes(Struct):
    """What config.json must give."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    max_position_embeddings: int
    pad_token_id: int | None = None


class _TransformerFile(Struct):
    """sentence_bert_config.json"""

    max_seq_length: int | None = None
    do_lower_case: bool = False
    modality_config: Json = {}
    processing_kwargs: Json | None = None


class _ModelFile(Struct):
    """config_sentence_transformers.json"""

    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    activation_fn: str | None = None


class _DenseFile(Struct):
    out_features: int
    bias: bool = True
    activation_function: str = "Tanh"


def read_pooling_config(folder: Path, task: ModelTask) -> PoolingConfig:
    """Read the files of a model that embeds or reranks. Raises UserError if it cannot be served."""
    model = _read(folder, "config.json", Json)
    transformer = _read(folder, "sentence_bert_config.json", _TransformerFile)
    saved = _read(folder, "config_sentence_transformers.json", _ModelFile)
    architecture = _architecture(model)
    config = PoolingConfig(
        architecture=architecture,
        model=model,
        max_length=_max_length(folder, architecture, transformer),
        do_lower_case=transformer.do_lower_case,
        default_prompt=saved.prompts.get(saved.default_prompt_name or "") or "",
        truncate_dim=saved.truncate_dim,
    )
    _require("sentence_bert_config.json", {"processing_kwargs": transformer.processing_kwargs}, processing_kwargs={})
    if "message" in transformer.modality_config and (task == "embed" or config.is_encoder):
        raise UserError("it puts its texts through a chat template (`modality_config`), which qmlxd does not do")
    modules = _modules_after_transformer(folder)
    if task == "embed":
        _read_embedder(folder, modules, config)
    else:
        _read_reranker(folder, modules, saved, config)
    if config.is_encoder and not find_spec("mlx_vlm"):
        raise UserError(f"it is an encoder, which needs {how_to_install_vlm()}")
    return config


def _architecture(model: Json) -> str:
    model_type = str(model.get("model_type"))
    if model_type not in _ARCHITECTURES:
        served = ", ".join(_ARCHITECTURES)
        raise UserError(f"its architecture is {model_type!r:.60}, and qmlxd embeds and reranks only with {served}")
    if "AutoModel" in str(model.get("auto_map")):
        raise UserError("its architecture is in the repository's own code (`auto_map`), which qmlxd never runs")
    if model.get("quantization_config") and not model.get("quantization"):
        raise UserError("it is not quantised by MLX (`quantization_config`); choose the original or an MLX conversion")
    _require("config.json", model, **(_QWEN_ASSUMES if model_type == "qwen3" else _ENCODER_ASSUMES))
    return _ARCHITECTURES[model_type]


def _max_length(folder: Path, architecture: str, transformer: _TransformerFile) -> int:
    sizes = _read(folder, "config.json", _Sizes)
    num_positions = sizes.max_position_embeddings
    if architecture == "xlm_roberta":
        num_positions -= (sizes.pad_token_id or 1) + 1  # its positions start after the padding's
    stated = transformer.max_seq_length or read_json(folder / "tokenizer_config.json").get("model_max_length")
    return int(min(stated, num_positions)) if isinstance(stated, int | float) else num_positions


def _modules_after_transformer(folder: Path) -> list[Module]:
    modules = read_modules(folder)
    if not modules and (folder / "modules.json").exists():
        raise UserError("its modules.json cannot be read")
    if modules and modules[0] != Module("Transformer", ""):
        raise _cannot_run(modules[0])
    for module in modules:
        if Path(module.path).is_absolute() or ".." in Path(module.path).parts:
            raise _cannot_run(module)
    return modules[1:]


def _read_embedder(folder: Path, modules: list[Module], config: PoolingConfig) -> None:
    pooling, *others = modules or [Module("Pooling", "1_Pooling"), Module("Normalize", "2_Normalize")]
    if pooling.kind != "Pooling":
        raise _cannot_run(pooling)
    file = f"{pooling.path}/config.json"
    if (folder / file).exists():
        config.pooling_modes = _pooling_modes(file, _read(folder, file, Json), config.default_prompt)
    elif config.is_encoder:
        raise UserError(f"it has no {file}, which says how to pool; if it is a conversion, choose the original")
    else:
        config.pooling_modes = ["lasttoken"]
        config.is_pooling_assumed = True
    config.layers = [_layer(folder, module) for module in others]


def _pooling_modes(file: str, pooling: Json, default_prompt: str) -> list[str]:
    if default_prompt:
        _require(file, pooling, include_prompt=True)
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if pooling.get(flag)]
    stated = pooling.get("pooling_mode") or flagged or "mean"
    modes = stated if isinstance(stated, list) else [stated]
    for mode in modes:
        if mode not in _POOLING_FLAGS.values():
            raise _cannot_follow(file, "pooling_mode", mode)
    return modes


def _layer(folder: Path, module: Module) -> Dense | Normalize:
    if module.kind not in ("Dense", "Normalize"):
        raise _cannot_run(module)
    file = f"{module.path}/config.json"
    options = _read(folder, file, Json)
    _require(file, options, module_input_name=_SENTENCE, module_output_name=_SENTENCE, use_residual=False)
    if module.kind == "Normalize":
        return Normalize()
    if not options:
        raise UserError(f"it has no {file}; if it is a conversion, choose the original")
    dense = _read(folder, file, _DenseFile)
    activation = dense.activation_function.rpartition(".")[2]
    if activation not in _DENSE_ACTIVATIONS:
        raise _cannot_follow(file, "activation_function", dense.activation_function)
    return Dense(module.path, dense.out_features, dense.bias, activation)


def _read_reranker(folder: Path, modules: list[Module], saved: _ModelFile, config: PoolingConfig) -> None:
    for module in modules:
        if module.kind != "LogitScore" or config.is_encoder:
            raise _cannot_run(module)
        if (folder / module.path / "config.json").exists():
            config.logit_score = _read(folder, f"{module.path}/config.json", LogitScore)
    labels = config.model.get("id2label")
    is_classifier = "ForSequenceClassification" in str(config.model.get("architectures"))
    if is_classifier and isinstance(labels, dict) and len(labels) != 1:
        raise UserError(f"it is a classifier with {len(labels)} labels, and a reranker has one")
    older = config.model.get("sentence_transformers")
    activation = (
        saved.activation_fn
        or (isinstance(older, dict) and older.get("activation_fn"))
        or config.model.get("sbert_ce_default_activation_function")
    )
    if activation and str(activation).rpartition(".")[2] not in _SCORE_ACTIVATIONS:
        raise _cannot_follow("config", "activation_fn", activation)


def _read(folder: Path, file: str, shape: type[T]) -> T:
    """Read a JSON file of a known shape. One that is missing counts as empty, but a damaged one is refused."""
    path = folder / file
    try:
        return msgspec.convert(json.loads(path.read_bytes()) if path.exists() else {}, shape)
    except (OSError, ValueError) as error:
        raise UserError(f"its {file} cannot be read: {one_line(error)}") from error


def _require(file: str, options: Json, **assumed: Any) -> None:
    """Refuse a file that sets any of these keys to another value."""
    for key, value in assumed.items():
        if options.get(key) not in (None, value):
            raise _cannot_follow(file, key, options[key])


def _cannot_follow(file: str, key: str, value: object) -> UserError:
    return UserError(f"its {file} sets `{key}` to {value!r:.80}, which qmlxd cannot follow")


def _cannot_run(module: Module) -> UserError:
    return UserError(f"its modules.json lists {module.kind!r:.80} in {module.path!r:.80}, which qmlxd cannot run")

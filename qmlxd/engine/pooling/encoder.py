"""Runs a BERT, RoBERTa or ModernBERT with mlx-vlm's layers.

It computes in float32, whatever the weights were saved in. These models are small, 16 bits hold only three
digits, and in float16 ModernBERT's mask makes NaNs of a padded batch.
"""

from importlib import import_module
from typing import Any

import mlx.core as mx
from mlx.nn.layers.activations import GELU

from qmlxd.core.errors import UserError
from qmlxd.core.request import Json
from qmlxd.engine.loading.weights import Weights, load_weights
from qmlxd.engine.pooling.batching import Batch
from qmlxd.models.pooling_config import PoolingConfig
from qmlxd.util.steps import Steps


class EncoderBackbone:
    """Gives a batch's hidden states, or a cross-encoder's logit for each input, in one step."""

    def __init__(self, config: PoolingConfig, weights: Weights, is_reranker: bool) -> None:
        package = import_module(f"mlx_vlm.models.{config.architecture}")
        is_modernbert = config.architecture == "modernbert"
        options = config.model | {"num_labels": 1} | (_modernbert_options(config.model) if is_modernbert else {})
        model_class = package.SequenceClassificationModel if is_reranker else package.Model
        self._model = model_class(package.ModelConfig.from_dict(options))
        self._is_reranker = is_reranker
        if is_modernbert:
            _use_exact_gelu(self._model)
        load_weights(self._model, self._model.sanitize(weights), mx.float32)
        mx.eval(self._model.parameters())

    def forward(self, batch: Batch) -> Steps[mx.array]:
        yield from ()  # a generator, though it has one step
        output = self._model(batch.tokens, attention_mask=batch.mask, token_type_ids=batch.token_types)
        result: mx.array = output.logits[:, 0] if self._is_reranker else output.last_hidden_state
        return result


def _modernbert_options(config: Json) -> Json:
    """Translate the keys that transformers 5 saves into the older ones, which are all that mlx-vlm reads."""
    options = {}
    ropes = config.get("rope_parameters") or {}
    for layer_type, key in (("full_attention", "global_rope_theta"), ("sliding_attention", "local_rope_theta")):
        rope = ropes.get(layer_type) or {}
        if rope.get("rope_type", "default") != "default" or config.get("rope_scaling"):
            raise UserError("its config.json scales the rotary positions, which qmlxd cannot follow")
        if "rope_theta" in rope:
            options[key] = rope["rope_theta"]
    if layer_types := config.get("layer_types"):
        is_global = [each == "full_attention" for each in layer_types]
        period = [*is_global, True].index(True, 1)
        if is_global != [index % period == 0 for index in range(len(is_global))]:
            raise UserError("its config.json has irregular `layer_types`, which qmlxd cannot follow")
        options["global_attn_every_n_layers"] = period
    return options


def _use_exact_gelu(model: Any) -> None:
    """Replace the tanh approximation that mlx-vlm's ModernBERT has, where the model was trained with the exact GELU."""
    for module in model.modules():
        if isinstance(module.get("act"), GELU):
            module.act = GELU()

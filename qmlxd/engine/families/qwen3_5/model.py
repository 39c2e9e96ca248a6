"""Adapts mlx-lm's Qwen3.5 model where loading or sharding it as it is would fail."""

from typing import Any

import mlx.core as mx
from mlx_lm.models import qwen3_5

from qmlxd.engine.families.qwen3_5.images.vision_files import is_vision_weight
from qmlxd.engine.loading.weights import Weights


def without_vision_weights(model_class: Any) -> Any:
    """Subclass Qwen3.5's model so that it skips the vision tower's weights. Any other class is returned as it is.

    mlx-lm skips them under two of their prefixes, and fails on the third.
    """
    if not issubclass(model_class, qwen3_5.Model):
        return model_class

    def sanitize(model: Any, weights: Weights) -> Any:
        return model_class.sanitize(
            model, {name: array for name, array in weights.items() if not is_vision_weight(name)}
        )

    return type(model_class.__name__, (model_class,), {"sanitize": sanitize})


def shard_qwen3_5(model: Any, group: mx.distributed.Group) -> None:
    """Shard the model's tensors. The output layer stays whole if the vocabulary does not divide among the ranks.

    mlx-lm would refuse such a vocabulary, but it leaves a tied output layer whole, so the layer is called tied.
    """
    args = model.language_model.args
    is_tied = args.tie_word_embeddings
    if args.vocab_size % group.size():
        args.tie_word_embeddings = True
    model.shard(group)
    args.tie_word_embeddings = is_tied

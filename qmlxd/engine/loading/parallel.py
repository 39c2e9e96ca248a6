"""Shards a model for tensor or pipeline parallelism, with mlx-lm's own code, and wraps the collectives that we add.

Every rank must evaluate the same collectives in the same order, or they all wait for ever.
"""

from typing import Any

import mlx.core as mx
import numpy as np

from qmlxd.core.errors import TransientError, one_line, with_network_advice
from qmlxd.core.monitoring.status import ClusterMode
from qmlxd.core.request import Json
from qmlxd.engine.architecture import Architecture
from qmlxd.models.config import text_config_of

_ADVICE = {
    "Couldn't bind": "this rank's port in the hostfile is in use, or its address is not this machine's; ",
    "Couldn't connect": "another rank does not answer at its address in the hostfile; ",
}
_KV_HEADS = "num_key_value_heads"
_HEAD_NAMES = {
    "num_attention_heads": "attention heads",
    _KV_HEADS: "key and value heads",
    "linear_num_key_heads": "recurrent key heads",
    "linear_num_value_heads": "recurrent value heads",
}


class Shard:
    """This process's rank in the `mlx.distributed` group, and its part of the model."""

    def __init__(self, mode: ClusterMode, backend: str) -> None:
        """Join the group. This waits for the other ranks, and holds the GIL meanwhile."""
        try:
            self._group = mx.distributed.init(strict=True, backend=backend)
        except (RuntimeError, ValueError) as error:
            advice = next((advice for words, advice in _ADVICE.items() if words in str(error)), "")
            reason = with_network_advice(one_line(error))
            raise TransientError(f"cannot join the other ranks: {advice}{reason}") from error
        self.mode = mode
        self.rank = self._group.rank()
        self.size = self._group.size()

    def all_gather(self, own: bytes) -> list[bytes]:
        """Return every rank's bytes, which must be of one length."""
        joined = mx.distributed.all_gather(mx.array(np.frombuffer(own, np.uint8))[None], group=self._group)
        return [row.tobytes() for row in np.array(joined)]

    def broadcast(self, array: mx.array) -> mx.array:
        """Return rank 0's array on every rank. The others pass an array of the same shape."""
        shared = mx.distributed.all_sum(mx.zeros_like(array) if self.rank else array, group=self._group)
        mx.async_eval(shared)  # in a pipeline, only the rank with the first layers goes on to use it
        return shared

    def split(self, architecture: Architecture) -> None:
        """Cut a lazily loaded model down to this rank's shard. Raises ValueError if it cannot be split."""
        if not architecture.can_split:
            raise ValueError(f"a cluster does not serve {architecture.config['model_type']}")
        if self.mode == "pipeline":
            self._split_layers(architecture.model, architecture.config)
        else:
            self._split_tensors(architecture)

    def _split_layers(self, model: Any, config: Json) -> None:
        backbone = getattr(model, "model", None)
        if backbone is None or not hasattr(backbone, "pipeline"):
            raise ValueError(f"mlx-lm has no pipeline for {config['model_type']}")
        if len(backbone.layers) < self.size:
            raise ValueError(f"it has only {len(backbone.layers)} layers")
        backbone.pipeline(self._group)

    def _split_tensors(self, architecture: Architecture) -> None:
        config = architecture.config
        if not hasattr(architecture.model, "shard"):
            raise ValueError(f"mlx-lm cannot split the tensors of {config['model_type']}")
        self._check_heads(text_config_of(config), architecture.repeats_kv_heads)
        try:
            architecture.shard(self._group)
        except ValueError as error:
            advice = "a weight's width or its quantisation groups do not divide, so try --cluster pipeline"
            raise ValueError(f"{advice}; {error}") from error

    def _check_heads(self, config: Json, repeats_kv_heads: bool) -> None:
        """Refuse head counts that do not divide, since mlx-lm would cut a head in two.

        With `repeats_kv_heads`, the model can give several ranks the same KV head.
        """
        for key, name in _HEAD_NAMES.items():
            num_heads = config.get(key)
            is_repeated = repeats_kv_heads and key == _KV_HEADS and num_heads and self.size % num_heads == 0
            if num_heads and num_heads % self.size and not is_repeated:
                raise ValueError(f"the number of its {name}, {num_heads}, is no multiple of {self.size}")

"""Runs Qwen3-Embedding and Qwen3-Reranker with mlx-lm's layers.

A long text goes through one layer at a time, in chunks. So only one layer's KV is ever in memory, where a prefill
would keep all of them: for 32k tokens of the 0.6B, 128 MiB in place of 3.5 GiB.
"""

from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.embedding import Embedding
from mlx_lm.models.cache import KVCache
from mlx_lm.models.qwen3 import ModelArgs, Qwen3Model

from qmlxd.engine.loading.weights import Weights, load_weights
from qmlxd.engine.pooling.batching import Batch
from qmlxd.engine.pooling.inputs import single_token
from qmlxd.engine.pooling.memory import max_step_tokens
from qmlxd.engine.pooling.pooler import last_token
from qmlxd.models.pooling_config import LogitScore, PoolingConfig
from qmlxd.util.steps import Steps, no_wait


class Qwen3Backbone:
    """Gives a batch's hidden states, or a reranker's logit for each input: that of "yes" less that of "no"."""

    def __init__(self, config: PoolingConfig, weights: Weights, is_reranker: bool, tokenizer: Any) -> None:
        weights = {name.removeprefix("model."): tensor for name, tensor in weights.items()}
        self._model: Any = Qwen3Model(ModelArgs.from_dict({"tie_word_embeddings": False} | config.model))
        load_weights(self._model, weights, weights["norm.weight"].dtype)
        mx.eval(self._model.parameters())
        self._score = self._score_vector(config, weights, tokenizer) if is_reranker else None
        mx.eval(self._score)

    def forward(self, batch: Batch) -> Steps[mx.array]:
        """Run a batch, a layer at a time. The padding needs no mask, since it comes after every token that counts."""
        num_inputs, width = batch.tokens.shape
        max_tokens = max_step_tokens()
        pieces = mx.split(batch.tokens, list(range(max_tokens, width, max_tokens)), axis=1)
        chunks = [self._model.embed_tokens(piece) for piece in pieces]
        num_pending = 0  # tokens, counted once for each layer
        for layer in self._model.layers:
            cache = KVCache() if len(chunks) > 1 else None
            for index, chunk in enumerate(chunks):
                chunks[index] = layer(chunk, "causal", cache)
                num_pending += num_inputs * chunk.shape[1]
                if num_pending >= max_tokens:
                    mx.eval(chunks[index])
                    num_pending = 0
                    yield no_wait
        hidden: mx.array = self._model.norm(mx.concatenate(chunks, axis=1))
        return hidden if self._score is None else last_token(hidden, batch.mask) @ self._score

    def _score_vector(self, config: PoolingConfig, weights: Weights, tokenizer: Any) -> mx.array:
        """Reduce the output layer to the one vector that scores. A `-seq-cls` conversion has done so already."""
        vocab_size = config.model["vocab_size"]
        hidden_size = config.model["hidden_size"]
        if "score.weight" in weights:
            return _row(_load_matrix(weights, "score", 1, hidden_size), 0)
        is_tied = self._model.args.tie_word_embeddings
        lm_head = self._model.embed_tokens if is_tied else _load_matrix(weights, "lm_head", vocab_size, hidden_size)
        tokens = config.logit_score or LogitScore(single_token(tokenizer, "yes"), single_token(tokenizer, "no"))
        yes = _row(lm_head, tokens.true_token_id)
        return yes if tokens.false_token_id is None else yes - _row(lm_head, tokens.false_token_id)


def _load_matrix(weights: Weights, name: str, num_rows: int, num_columns: int) -> Any:
    """Load a linear layer as an embedding, which gives single rows even if it is quantised."""
    holder = Module()
    holder[name] = Embedding(num_rows, num_columns)
    load_weights(holder, weights, weights["norm.weight"].dtype)
    return holder[name]


def _row(matrix: Any, index: int) -> mx.array:
    row: mx.array = matrix(mx.array([index]))[0]
    return row.astype(mx.float32)

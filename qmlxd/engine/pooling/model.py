"""Loads a model that embeds or reranks, and runs its requests a step at a time. It belongs to one thread."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np

from qmlxd.core.errors import RequestError, UserError, one_line
from qmlxd.core.pooling import EmbedRequest, ModelTask, PoolingRequest, PoolingResult, RerankRequest
from qmlxd.engine.loading.weights import WeightsError
from qmlxd.engine.pooling.batching import group_by_length, pad
from qmlxd.engine.pooling.encoder import EncoderBackbone
from qmlxd.engine.pooling.inputs import EmbedInputs, ModelInput, RerankInputs, load_tokenizer
from qmlxd.engine.pooling.memory import max_step_tokens
from qmlxd.engine.pooling.pooler import Pooler
from qmlxd.engine.pooling.qwen3 import Qwen3Backbone
from qmlxd.engine.pooling.weights import open_weights
from qmlxd.models.pooling_config import read_pooling_config
from qmlxd.util.steps import Steps, no_wait


class PoolingModel:
    """Embeds or reranks. It keeps nothing of a request, so several may alternate, and any may be dropped."""

    def __init__(self, folder: Path, task: ModelTask) -> None:
        """Load the weights. Raises UserError, with a reason that follows the model's name, if it cannot be served."""
        self.config = config = read_pooling_config(folder, task)
        self._is_reranker = is_reranker = task == "rerank"
        tokenizer = load_tokenizer(folder, config)
        weights = open_weights(folder)
        self._backbone: EncoderBackbone | Qwen3Backbone
        try:
            if is_reranker:
                self._rerank_inputs = RerankInputs(tokenizer, config)
            else:
                self._embed_inputs = EmbedInputs(tokenizer, config)
                self._pooler = Pooler(folder, config)
            if config.is_encoder:
                self._backbone = EncoderBackbone(config, weights, is_reranker)
            else:
                self._backbone = Qwen3Backbone(config, weights, is_reranker, tokenizer)
        except WeightsError as error:
            raise UserError(f"its weight file {error}") from error
        except (KeyError, TypeError, ValueError) as error:  # from the library's config or layers
            raise UserError(f"it cannot be loaded: {type(error).__name__}: {one_line(error)}") from error

    def run(self, request: PoolingRequest) -> Steps[PoolingResult]:
        """Embed or rerank. Raises RequestError, before any forward pass if an input is to blame."""
        if isinstance(request, RerankRequest) != self._is_reranker:
            raise RequestError(f"this model only {'reranks' if self._is_reranker else 'embeds'}", param="model")
        if isinstance(request, EmbedRequest):
            return (yield from self._embed(request))
        return (yield from self._rerank(request))

    def _embed(self, request: EmbedRequest) -> Steps[PoolingResult]:
        width = self._pooler.num_dimensions(request.dimensions)
        model_inputs = yield from self._embed_inputs.build(request)
        return (yield from self._forward(model_inputs, (width,), partial(self._pooler.pool, num_dimensions=width)))

    def _rerank(self, request: RerankRequest) -> Steps[PoolingResult]:
        """Score each document by the sigmoid of its logit, so from 0 to 1, as Cohere and Jina do.

        That holds also where the model's files ask sentence-transformers for the bare logit.
        """
        model_inputs = yield from self._rerank_inputs.build(request)
        return (yield from self._forward(model_inputs, (), lambda logits, _: mx.sigmoid(logits)))

    def _forward(
        self, model_inputs: list[ModelInput], shape: tuple[int, ...], finish: Callable[[mx.array, mx.array], mx.array]
    ) -> Steps[PoolingResult]:
        """Run the batches. `finish` takes the model's output and the mask, and gives each input a value of `shape`."""
        lengths = [len(model_input.tokens) for model_input in model_inputs]
        values = np.empty((len(model_inputs), *shape), np.float32)
        for number, indices in enumerate(group_by_length(lengths, max_step_tokens())):
            if number:
                yield no_wait
            batch = pad([model_inputs[index] for index in indices])
            finished = finish((yield from self._backbone.forward(batch)), batch.mask)
            mx.eval(finished)  # here, where a device's error is an ordinary exception
            values[indices] = finished
        if not np.isfinite(values).all():
            raise RequestError("the model's output is not a number; its weights may be damaged", status=500)
        return PoolingResult(values, sum(lengths))

"""Groups a request's inputs into padded batches of a bounded size."""

from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from qmlxd.engine.pooling.inputs import ModelInput


class Batch(NamedTuple):
    """Inputs padded on the right. Each array is (inputs, tokens)."""

    tokens: mx.array
    mask: mx.array  # 0 for padding
    token_types: mx.array


def group_by_length(lengths: list[int], max_tokens: int) -> Iterator[list[int]]:
    """Yield the indices of each batch, shortest first. Only a batch of one has over `max_tokens`, padding included."""
    group: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if group and (len(group) + 1) * lengths[index] > max_tokens:
            yield group
            group = []
        group.append(index)
    if group:
        yield group


def pad(model_inputs: list[ModelInput]) -> Batch:
    width = max(len(model_input.tokens) for model_input in model_inputs)
    tokens, mask, token_types = np.zeros((3, len(model_inputs), width), np.int32)
    for row, model_input in enumerate(model_inputs):
        length = len(model_input.tokens)
        tokens[row, :length] = model_input.tokens
        mask[row, :length] = 1
        if model_input.second_segment is not None:
            token_types[row, model_input.second_segment : length] = 1
    return Batch(mx.array(tokens), mx.array(mask), mx.array(token_types))

"""The requests that a pooling model serves, embedding and reranking, and their result. All can be pickled."""

from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

ModelTask = Literal["generate", "embed", "rerank"]


class Truncation(Struct, frozen=True):
    """Asks that a text which is too long lose its end, where it would otherwise be refused."""

    max_tokens: int | None = None  # of a whole input, special tokens included, if that is below the model's length
    max_document_tokens: int | None = None  # of a reranked document alone


class EmbedRequest(Struct):
    model: str  # as the client named it, or empty
    inputs: list[str | list[int]]  # texts, or token ids that nothing has checked against the vocabulary yet
    dimensions: int | None = None
    truncation: Truncation | None = None
    may_be_tiktoken: bool = False  # it has the shape in which LangChain sends the ids of OpenAI's tokenizer


class RerankRequest(Struct):
    model: str  # as the client named it, or empty
    query: str
    documents: list[str]
    instruction: str | None = None
    truncation: Truncation | None = None


PoolingRequest = EmbedRequest | RerankRequest


class PoolingResult(NamedTuple):
    """The vectors (inputs, dimensions) or the scores (documents,), in the request's order."""

    values: NDArray[np.float32]
    num_tokens: int  # that the model read, without padding

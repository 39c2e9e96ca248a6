"""OpenAI's /v1/embeddings, and /v1/rerank in the shape that Cohere and Jina share.

An adapter serves one request. A long body is read on a thread, and a long answer is encoded on one.
"""

import base64
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from qmlxd.api import unused
from qmlxd.api.adapter import new_id
from qmlxd.api.fields import NO_LIMIT, Limit, Unsupported, convert, refuse_unsupported
from qmlxd.api.http.body import too_large
from qmlxd.core.errors import RequestError, refuse
from qmlxd.core.pooling import EmbedRequest, PoolingRequest, PoolingResult, RerankRequest, Truncation
from qmlxd.core.request import Json

MAX_INPUTS = 2048  # texts or documents in a request, as at OpenAI
MAX_CHARACTERS = 8_000_000  # of them all. The limit on a body's values bounds token ids
_Positive = Annotated[int, Meta(ge=1, lt=2**31)]
_TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
_TRUNCATE_WORDS = {"END": True, "NONE": False, "TRUE": True, "FALSE": False}
_CUTS_THE_END = "a text that is too long loses its end"
_REFUSED = {
    "stream": Unsupported("the answer comes whole"),
    "truncation_side": Unsupported(_CUTS_THE_END, harmless=("right",)),
    "truncation_direction": Unsupported(_CUTS_THE_END, harmless=("right", "Right")),
}
_NO_PROMPT = Unsupported("put the model's own prefix or instruction in the text")
_REFUSED_IN_EMBEDDINGS = _REFUSED | {
    **dict.fromkeys(("input_type", "task", "prompt_name", "instruction"), _NO_PROMPT),
    **dict.fromkeys(("embedding_type", "output_dtype"), Unsupported("vectors are float32", harmless=("float",))),
    "embed_dtype": Unsupported("vectors are float32", harmless=("float32",)),
    "output_dimension": Unsupported("set `dimensions`"),
    "late_chunking": Unsupported("each input is embedded alone"),
}
_REFUSED_IN_RERANK = _REFUSED | {
    "rank_fields": Unsupported("a document is ranked by its `text`", harmless=(["text"],)),
    "max_chunks_per_doc": Unsupported("a document is scored whole; `max_tokens_per_doc` cuts it", harmless=(1,)),
    "max_tokens_per_query": Unsupported("`truncate_prompt_tokens` limits a query and a document together", (0,)),
    "raw_scores": Unsupported("a score lies between 0 and 1"),
    "chat_template_kwargs": Unsupported("set `instruction`"),
}
# Switches that are on for any model whose files say so, and that nothing turns off.
_ALWAYS_ON = ("normalize", "normalized", "use_activation", "add_special_tokens")


class _PoolingBody(Struct, kw_only=True):
    model: str | None = None
    truncate: bool | str | None = None  # a switch at Jina, TEI and Ollama, and a side at Cohere
    truncation: bool | None = None  # Jina's and Voyage's name
    truncate_prompt_tokens: Limit | None = None  # vLLM's
    priority: Any = None  # it cannot change an answer

    def asked_truncation(self, max_document_tokens: int | None = None) -> Truncation | None:
        """Read whether the request asks that a long text be cut, in any server's spelling."""
        truncate = _TRUNCATE_WORDS.get(self.truncate.upper()) if isinstance(self.truncate, str) else self.truncate
        if truncate is None and self.truncate:
            raise refuse("truncate", f"{_CUTS_THE_END}; send true or false")
        limit = self.truncate_prompt_tokens
        if limit == 0:
            message = f"`truncate_prompt_tokens` must be at least 1, or {NO_LIMIT} for the model's length"
            raise RequestError(message, param="truncate_prompt_tokens")
        if not (truncate or self.truncation or limit or max_document_tokens):
            return None
        return Truncation(None if limit == NO_LIMIT else limit, max_document_tokens)


class _EmbeddingsBody(_PoolingBody, kw_only=True):
    input: str | list[Any]
    dimensions: _Positive | None = None
    encoding_format: Literal["float", "base64"] | None = None

    def inputs(self) -> list[str | list[int]]:
        """List the inputs, of which an array of numbers is one."""
        given = self.input
        is_one = isinstance(given, str) or (bool(given) and isinstance(given[0], int))
        if not is_one:
            _check_count("input", len(given))
        inputs: list[str | list[int]] = []
        for index, each in enumerate([given] if is_one else given):
            place = "input" if is_one else f"input[{index}]"
            inputs.append(each if isinstance(each, str) else convert(each, list[_TokenId], place))
            if not each:
                raise RequestError(f"`{place}` is empty", param=place)
        if not inputs:
            raise RequestError("`input` is empty", param="input")
        _check_characters("input", (each for each in inputs if isinstance(each, str)))
        return inputs


class _Document(Struct):
    text: str


class _RerankBody(_PoolingBody, kw_only=True):
    query: str
    documents: list[Any]
    top_n: Annotated[int, Meta(ge=0)] | None = None  # 0 asks for all, as in vLLM
    top_k: Annotated[int, Meta(ge=0)] | None = None  # Voyage's name
    return_documents: bool | None = None
    instruction: str | None = None
    max_tokens_per_doc: Annotated[int, Meta(ge=0, lt=2**31)] | None = None

    def texts(self) -> list[str]:
        _check_count("documents", len(self.documents))
        documents = convert(self.documents, list[str | _Document], "documents")
        texts = [each if isinstance(each, str) else each.text for each in documents]
        # The query and the instruction are read again with each document.
        _check_characters("documents", [*texts, *[self.query, self.instruction or ""] * len(texts)])
        return texts


def _check_count(field: str, count: int) -> None:
    if count > MAX_INPUTS:
        raise RequestError(f"`{field}` has {count:,} entries; a request takes at most {MAX_INPUTS:,}", param=field)


def _check_characters(field: str, texts: Iterable[str]) -> None:
    if sum(map(len, texts)) > MAX_CHARACTERS:
        raise too_large(f"gives the model more than {MAX_CHARACTERS:,} characters to read; split `{field}`")


def _check_fields(body: Json, kind: type[_PoolingBody], refused: dict[str, Unsupported]) -> None:
    """Refuse the fields that cannot be honoured, and log the unknown ones."""
    refuse_unsupported(body, refused)
    for name in _ALWAYS_ON:
        if body.get(name) is False:
            raise refuse(name, "the model's own files decide that")
    known = {*kind.__struct_fields__, *refused, *_ALWAYS_ON, *unused.HARMLESS}
    unused.unknown_fields.record(name for name in body if name not in known)


class PoolingAdapter(ABC):
    """Translates one request to a pooling model, and its result."""

    id: str
    request: PoolingRequest

    @abstractmethod
    def __init__(self, body: Json) -> None:
        """Validate the body, and set `id` and `request`."""

    @abstractmethod
    def response(self, result: PoolingResult) -> Json:
        """Build the response's body."""

    def explain_overflow(self, error: RequestError) -> RequestError:
        """Add to an overflow how to ask for the text to be cut."""
        if error.code != "context_length_exceeded" or self.request.truncation:
            return error
        return RequestError(f'{error.message}; send "truncate": true to cut it', code=error.code, param=error.param)


class Embeddings(PoolingAdapter):
    """The adapter for /v1/embeddings."""

    def __init__(self, body: Json) -> None:
        _check_fields(body, _EmbeddingsBody, _REFUSED_IN_EMBEDDINGS)
        wire = convert(body, _EmbeddingsBody)
        self.id = new_id("embd-")
        self.request = EmbedRequest(wire.model or "", wire.inputs(), wire.dimensions, wire.asked_truncation())
        # LangChain does not name itself. It sends arrays of arrays, and OpenAI's SDK adds the format.
        self.request.may_be_tiktoken = isinstance(wire.input[0], list) and wire.encoding_format is not None
        self._as_base64 = wire.encoding_format == "base64"

    def response(self, result: PoolingResult) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
            for index, vector in enumerate(result.values)
        ]
        usage = {"prompt_tokens": result.num_tokens, "total_tokens": result.num_tokens}
        return {"object": "list", "data": data, "model": self.request.model, "usage": usage}

    def _encoded(self, vector: np.ndarray) -> str | msgspec.Raw:
        """Encode one vector. All in one call would hold the interpreter, and so the event loop, for a second."""
        if self._as_base64:
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return msgspec.Raw(msgspec.json.encode(vector.tolist()))


class Rerank(PoolingAdapter):
    """The adapter for /v1/rerank. As at Jina and in vLLM, documents come back unless the request says otherwise."""

    def __init__(self, body: Json) -> None:
        _check_fields(body, _RerankBody, _REFUSED_IN_RERANK)
        wire = convert(body, _RerankBody)
        if not wire.query:
            raise RequestError("`query` is empty", param="query")
        if not wire.documents:
            raise RequestError("`documents` is empty", param="documents")
        truncation = wire.asked_truncation(wire.max_tokens_per_doc or None)
        self.id = new_id("rerank-")
        self.request = RerankRequest(wire.model or "", wire.query, wire.texts(), wire.instruction or None, truncation)
        self._top_n = wire.top_n or wire.top_k or None
        self._documents = None if wire.return_documents is False else wire.documents

    def response(self, result: PoolingResult) -> Json:
        results = []
        for index in np.argsort(-result.values, kind="stable")[: self._top_n].tolist():
            entry: Json = {"index": index, "relevance_score": float(result.values[index])}
            if self._documents:
                document = self._documents[index]
                entry["document"] = {"text": document} if isinstance(document, str) else document
            results.append(entry)
        return {
            "id": self.id,
            "model": self.request.model,
            "results": results,
            "usage": {"prompt_tokens": result.num_tokens, "total_tokens": result.num_tokens},
            "meta": {"tokens": {"input_tokens": result.num_tokens}},  # where Cohere has the usage
        }

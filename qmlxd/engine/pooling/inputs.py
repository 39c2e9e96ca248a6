"""Turns the texts of a pooling request into tokens, and refuses or cuts those that are too long.

A text is tokenised as transformers does it, so `[SEP]` in it is that token. Only a Qwen3 reranker has a prompt that a
text could steer, so there a control token in a text is tokenised as plain text.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer, normalizers
from transformers import AutoTokenizer

from qmlxd.core.errors import RequestError, UserError, one_line, refuse
from qmlxd.core.pooling import EmbedRequest, RerankRequest, Truncation
from qmlxd.models.pooling_config import PoolingConfig
from qmlxd.util.steps import Steps, no_wait

# A longer text is not read to its end, since tokenising takes a second and 200 MB for a million characters.
_MAX_CHARACTERS_A_TOKEN = 16
_STEP_CHARACTERS = 2**16

# The prompt that Qwen3-Reranker was trained on, from its model card.
_QWEN_TASK = "Judge whether the Document meets the requirements based on the Query and the Instruct provided."
_QWEN_SYSTEM = f'{_QWEN_TASK} Note that the answer can only be "yes" or "no".'
_QWEN_START = f"<|im_start|>system\n{_QWEN_SYSTEM}<|im_end|>\n<|im_start|>user\n"
_QWEN_MIDDLE = "<Document>:"  # Qwen's tokenizer always splits after a line, and between this and a space
_QWEN_END = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_END_OF_TEXT = "<|endoftext|>"

_FOREIGN_TOKENS = (
    "Send text, or the ids of this model's own tokenizer, with its special tokens or as one flat array. "
    "LangChain's OpenAIEmbeddings sends OpenAI's ids unless it has check_embedding_ctx_length=False"
)


class ModelInput(NamedTuple):
    """One input of the model."""

    tokens: list[int]
    second_segment: int | None = None  # where the token type changes from 0 to 1


class _SpecialTokenLayout(NamedTuple):
    """The special tokens around one text or two."""

    start: list[int]
    middle: list[int]
    end: list[int]
    second_segment: int | None = None  # where the token type changes, not counting the first text

    @property
    def num_tokens(self) -> int:
        return len(self.start) + len(self.middle) + len(self.end)


class _Text(NamedTuple):
    tokens: list[int]  # with no special ones
    is_whole: bool = True  # or these are only its start


class _TextTokenizer:
    """Tokenises texts, each as far as it could possibly fit in the model."""

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._max_characters = _max_characters(max_length)
        self._num_characters = 0  # since the last step ended

    def encode(self, text: str) -> Steps[_Text]:
        if self._num_characters >= _STEP_CHARACTERS:
            self._num_characters = 0
            yield no_wait
        start = text[: self._max_characters]
        self._num_characters += len(start)
        tokens = self._tokenizer.encode_batch_fast([start], add_special_tokens=False)[0].ids
        return _Text(tokens, len(start) == len(text))


class EmbedInputs:
    """Builds an embedding model's inputs."""

    def __init__(self, tokenizer: Any, config: PoolingConfig) -> None:
        self._config = config
        self._tokenizer = _TextTokenizer(tokenizer.backend_tokenizer, config.max_length)
        self._layout = _layout_of(tokenizer, "a")
        if config.is_pooling_assumed and not self._layout.end:  # Qwen's first tokenizer left this to the caller
            self._layout = self._layout._replace(end=[single_token(tokenizer, _QWEN_END_OF_TEXT)])

    def build(self, request: EmbedRequest) -> Steps[list[ModelInput]]:
        layout = self._layout
        max_tokens = _max_text_tokens(self._config, layout, request.truncation)
        self._check_tokens(request)
        model_inputs = []
        for index, given in enumerate(request.inputs):
            if isinstance(given, str):
                text = yield from self._tokenizer.encode(self._config.default_prompt + given)
            else:
                text = _Text(self._without_special_tokens(given))
            if not request.truncation:
                _check_length(f"input {index}", "input", [text], layout, self._config)
            tokens = layout.start + text.tokens[:max_tokens] + layout.end
            if not tokens:
                raise RequestError(f"input {index} has no tokens", param="input")
            model_inputs.append(ModelInput(tokens))
        return model_inputs

    def _without_special_tokens(self, tokens: list[int]) -> list[int]:
        """Take off the special tokens that token input has. All are put back, since the pooling may read one."""
        start, _, end, _ = self._layout
        if tokens[: len(start)] == start:
            tokens = tokens[len(start) :]
        return tokens[: -len(end)] if end and tokens[-len(end) :] == end else tokens

    def _check_tokens(self, request: EmbedRequest) -> None:
        """Refuse ids that are past the vocabulary, or that may be tiktoken's and would give a wrong vector."""
        vocab_size = self._config.model["vocab_size"]
        for index, given in enumerate(request.inputs):
            if isinstance(given, str):
                continue
            if foreign := [token for token in given if not 0 <= token < vocab_size]:
                problem = f"input {index} has the token {foreign[0]}, but the model's vocabulary has {vocab_size}"
                raise RequestError(f"{problem}. {_FOREIGN_TOKENS}", param="input")
            if request.may_be_tiktoken and self._without_special_tokens(given) == given:
                problem = f"input {index} has no special tokens, so its ids may be another tokenizer's"
                raise RequestError(f"{problem}. {_FOREIGN_TOKENS}", param="input")


class RerankInputs:
    """Builds a reranker's inputs: the query with each document."""

    def __init__(self, tokenizer: Any, config: PoolingConfig) -> None:
        self._config = config
        backend = tokenizer.backend_tokenizer
        if config.is_encoder:
            self._tokenizer = _TextTokenizer(backend, config.max_length)
            self._layout = _layout_of(tokenizer, "a", "b")
        else:
            _require_qwen_prompt(str(tokenizer.chat_template))
            self._tokenizer = _TextTokenizer(_without_added_tokens(backend), config.max_length)
            parts = (_QWEN_START, _QWEN_MIDDLE, _QWEN_END)
            start, middle, end = (backend.encode(part, add_special_tokens=False).ids for part in parts)
            self._layout = _SpecialTokenLayout(start, middle, end)

    def build(self, request: RerankRequest) -> Steps[list[ModelInput]]:
        layout = self._layout
        truncation = request.truncation
        query = yield from self._tokenizer.encode(self._query_text(request))
        max_tokens = _max_text_tokens(self._config, layout, truncation)
        model_inputs = []
        for index, given in enumerate(request.documents):
            document = yield from self._tokenizer.encode(given if self._config.is_encoder else f" {given}")
            if not truncation:
                _check_length(f"document {index} with the query", "documents", [query, document], layout, self._config)
            second = document.tokens[: truncation.max_document_tokens if truncation else None]
            first, second = _cut_longest_first(query.tokens, second, max_tokens)
            second_segment = None if layout.second_segment is None else layout.second_segment + len(first)
            model_inputs.append(ModelInput(layout.start + first + layout.middle + second + layout.end, second_segment))
        return model_inputs

    def _query_text(self, request: RerankRequest) -> str:
        if not self._config.is_encoder:
            instruction = request.instruction or self._config.default_prompt or _QWEN_INSTRUCTION
            return f"<Instruct>: {instruction}\n<Query>: {request.query}\n"
        if request.instruction:
            raise refuse("instruction", "this model takes only a query and a document")
        return self._config.default_prompt + request.query


def load_tokenizer(folder: Path, config: PoolingConfig) -> Any:
    """Load transformers' tokenizer, without the truncation and padding that a tokenizer.json may have baked in."""
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # tokenizers raises bare Exceptions
        raise UserError(f"its tokenizer cannot be loaded: {one_line(error)}") from error
    if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):  # transformers makes up an empty one
        raise UserError("it has no tokenizer.json, nor any other vocabulary file")
    if backend.get_vocab_size(with_added_tokens=False) > config.model["vocab_size"]:
        raise UserError("its tokenizer has more tokens than its config.json's `vocab_size`")
    backend.no_truncation()
    backend.no_padding()
    if config.do_lower_case:
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    return tokenizer


def single_token(tokenizer: Any, text: str) -> int:
    token: int | None = tokenizer.backend_tokenizer.token_to_id(text)
    if token is None:
        raise UserError(f"its tokenizer has no token {text!r}")
    return token


def _layout_of(tokenizer: Any, *texts: str) -> _SpecialTokenLayout:
    """Find the special tokens that a tokenizer adds to one text or two, by trying it."""
    encoding = tokenizer.backend_tokenizer.encode(*texts)
    owners = encoding.sequence_ids  # which text each token is from
    parts: list[list[int]] = [[], [], []]
    place = 0
    for token, owner in zip(encoding.ids, owners, strict=True):
        if owner is None:
            parts[place].append(token)
        else:
            place = 2 if owner == len(texts) - 1 else 1
    has_types = 1 in encoding.type_ids and "token_type_ids" in tokenizer.model_input_names
    start, middle, end = parts
    return _SpecialTokenLayout(start, middle, end, encoding.type_ids.index(1) - owners.count(0) if has_types else None)


def _without_added_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """Make a tokenizer that reads all added tokens as plain text, even those not marked special, as `<think>`."""
    plain = Tokenizer(tokenizer.model)
    plain.normalizer = tokenizer.normalizer
    plain.pre_tokenizer = tokenizer.pre_tokenizer
    return plain


def _require_qwen_prompt(template: str) -> None:
    """Refuse a reranker whose chat template is a prompt of its own, for the roles `query` and `document`."""
    if re.search(r"""["']document["']""", template) and _QWEN_TASK not in template:
        raise UserError("its chat template is not Qwen3-Reranker's prompt, which is the only one that qmlxd follows")


def _max_characters(max_length: int) -> int:
    return max(max_length * _MAX_CHARACTERS_A_TOKEN, _STEP_CHARACTERS)


def _max_text_tokens(config: PoolingConfig, layout: _SpecialTokenLayout, truncation: Truncation | None) -> int:
    """Count the tokens that the special ones leave for the texts."""
    asked = truncation.max_tokens if truncation else None
    max_tokens = min(asked or config.max_length, config.max_length) - layout.num_tokens
    if max_tokens < 1:
        raise RequestError(f"a text cannot be cut to {asked} tokens: the model adds {layout.num_tokens} of its own")
    return max_tokens


def _check_length(
    subject: str, param: str, texts: list[_Text], layout: _SpecialTokenLayout, config: PoolingConfig
) -> None:
    num_tokens = layout.num_tokens + sum(len(text.tokens) for text in texts)
    is_whole = all(text.is_whole for text in texts)
    if num_tokens > config.max_length:
        lengths = f"{'' if is_whole else 'at least '}{num_tokens} tokens > {config.max_length} maximum"
    elif not is_whole:
        lengths = f"over {_max_characters(config.max_length)} characters, for at most {config.max_length} tokens"
    else:
        return
    raise RequestError(f"{subject} is too long: {lengths}", code="context_length_exceeded", param=param)


def _cut_longest_first(first: list[int], second: list[int], max_tokens: int) -> tuple[list[int], list[int]]:
    """Cut a pair as transformers does: the longer text alone, until the two are equal."""
    half = (max_tokens + 1) // 2 if len(first) > len(second) else max_tokens // 2
    first = first[: max(half, max_tokens - len(second))]
    return first, second[: max_tokens - len(first)]

"""Compiles grammars with llguidance, and turns them into masks over the model's tokens."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import llguidance
import numpy as np
from numpy.typing import NDArray

from qmlxd.core.errors import RequestError
from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.reply.grammar.constraint import Lark
from qmlxd.reply.grammar.json_schema import LIMITS

_MAX_FORCED_BYTES = 2048  # they are tokenised anew at each pass


class _Matcher(NamedTuple):
    """A position in one Lark grammar."""

    main: llguidance.LLMatcher
    # A second matcher looks for jump-forward text, since that can exhaust its limits, which even a deep copy shares.
    ff_matcher: llguidance.LLMatcher | None
    is_for_calls: bool

    def copy(self) -> "_Matcher":
        return self._replace(main=self.main.deep_copy(), ff_matcher=self.ff_matcher and self.ff_matcher.deep_copy())

    def try_advance(self, tokens: list[int]) -> bool:
        if self.ff_matcher:
            self.ff_matcher.try_consume_tokens(tokens)
        num_taken = self.main.try_consume_tokens(tokens)
        self.check()
        return num_taken == len(tokens)

    def check(self) -> None:
        if self.main.is_error():
            reason = self.main.get_error().splitlines()[0]
            raise RequestError(f"the output cannot be held to the schema: {reason}")


class Grammar:
    """One reply's position in each of its grammars that it still fits. The worker's thread advances it."""

    def __init__(
        self,
        matchers: list[_Matcher],
        next_calls: list[_Matcher],
        think_start: _Matcher | None,
        tokenizer: llguidance.LLTokenizer,
    ) -> None:
        self._at_start = matchers
        self._next_calls = next_calls
        self._think_start = think_start
        self._tokenizer = tokenizer
        self._live = [matcher.copy() for matcher in matchers]

    def allow_thinking(self) -> None:
        """Also allow the reply to open a think block. After that block, call `restart`."""
        if self._think_start:
            self._live.append(self._think_start)

    def mask(self) -> NDArray[np.uint8]:
        """Compute the bitmask of the tokens that any of the grammars allows next."""
        masks = [np.frombuffer(matcher.main.compute_bitmask(), np.uint8) for matcher in self._live]
        for matcher in self._live:
            matcher.check()
        allowed: NDArray[np.uint8] = np.bitwise_or.reduce(masks)
        return allowed

    def forced_tokens(self) -> list[int]:
        """Tokenise the text that must come next, for jump-forward drafts. The masks allow other cuts of it too."""
        ff_matcher = self._live[0].ff_matcher if len(self._live) == 1 else None
        if not ff_matcher or not 0 < len(ff_matcher.compute_ff_bytes()) <= _MAX_FORCED_BYTES:
            return []
        return ff_matcher.compute_ff_tokens()

    def is_complete(self) -> bool:
        """Whether no grammar demands more text."""
        return all(matcher.main.is_accepting() for matcher in self._live)

    def advance(self, token: int) -> None:
        """Take a token that was sampled under `mask`."""
        if not self.try_advance([token]):
            raise RequestError("the output cannot be held to the schema: no token that fits it can be drawn")
        if self._next_calls:
            self._let_any_call_follow()

    def try_advance(self, tokens: list[int]) -> bool:
        """Drop the grammars that refuse these tokens, and return whether any is left."""
        self._live = [matcher for matcher in self._live if matcher.try_advance(tokens)]
        return bool(self._live)

    def restart(self, text: str) -> bool:
        """Begin again with this text already written, and return whether it fits."""
        self._live = [matcher.copy() for matcher in self._at_start]
        return self.try_advance(self._tokenizer.greedy_tokenize(text))

    def _let_any_call_follow(self) -> None:
        """After a whole call, start again the grammars of the other branches."""
        finished = [matcher for matcher in self._live if matcher.is_for_calls and matcher.main.is_accepting()]
        if finished:
            self._live = [finished[0], *(matcher.copy() for matcher in self._next_calls)]


class _TokenizerAdapter:
    """Presents the tokenizer to llguidance, which by itself takes any token in angle brackets for special."""

    def __init__(
        self, tokenizer: Any, token_bytes: Callable[[int], bytes], size: int, output_format: OutputFormat
    ) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(output_format.eos)
        self.bos_token_id = None
        special = set(output_format.eos)
        markup = " ".join([*output_format.markers, *output_format.other_markup])
        for number, token in tokenizer.added_tokens_decoder.items():
            if token.special and token.content not in markup:
                special.add(number)
        # A token with no text is special, as are those that only pad the model's output to its size.
        texts = [b"" if number in special else token_bytes(number) for number in range(len(tokenizer))]
        texts += [b""] * (size - len(texts))
        self.special_token_ids = [number for number, text in enumerate(texts) if not text]
        self.tokens = [text or b"<|%d|>" % number for number, text in enumerate(texts)]

    def __call__(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))


class GrammarCompiler:
    """Compiles grammars for one model.

    The threads that prepare requests share it. Its lock guards llguidance's tokenizer, which is made at the first use.
    """

    def __init__(
        self, tokenizer: Any, token_bytes: Callable[[int], bytes], vocab_size: int, output_format: OutputFormat
    ) -> None:
        self._source = tokenizer
        self._token_bytes = token_bytes
        self._vocab_size = vocab_size
        self._output_format = output_format
        self._tokenizer: llguidance.LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, lark: Lark, drafts: bool = False) -> Grammar:
        """Build one reply's matchers. With `drafts`, they also find forced text."""

        def matcher(text: str) -> _Matcher:
            ff_matcher = self._matcher(text) if drafts else None
            is_for_calls = text not in (lark.other, lark.think_start)
            return _Matcher(self._matcher(text), ff_matcher, is_for_calls)

        think_start = matcher(lark.think_start) if lark.think_start else None
        return Grammar(list(map(matcher, lark.texts)), list(map(matcher, lark.next_calls)), think_start, self._load())

    def _matcher(self, lark: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self._load(), lark, log_level=0, limits=LIMITS)
        if matcher.is_error():
            raise RequestError(f"the schema cannot be enforced: {matcher.get_error().splitlines()[0]:.200}")
        return matcher

    def _load(self) -> llguidance.LLTokenizer:
        with self._lock:
            if not self._tokenizer:
                tokens = _TokenizerAdapter(self._source, self._token_bytes, self._vocab_size, self._output_format)
                wrapper = llguidance.TokenizerWrapper(tokens)
                self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=sorted(self._output_format.eos))
            return self._tokenizer

"""Constrained output: a request's JSON schema or required tool call, as an llguidance grammar."""

import json
import threading
from collections.abc import Callable
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from qmlxd.dialect import Dialect
from qmlxd.errors import RequestError, refuse
from qmlxd.reply import qwen_grammar
from qmlxd.reply.qwen_grammar import json_rule
from qmlxd.request import Request, Tool

_LIMITS = llguidance.LLParserLimits(max_items_in_row=50_000)


class Grammar:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def mask(self) -> NDArray[np.uint8]:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8).copy()
        self._check()
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"the output cannot be held to the schema: {self._matcher.get_error().splitlines()[0]}")


class _Tokens:
    """The vocabulary as llguidance wants it. Left to itself, it takes any token in angle brackets for special."""

    def __init__(self, tokenizer: Any, token_bytes: Callable[[int], bytes], size: int, dialect: Dialect) -> None:
        self._tokenizer, self.eos_token_id, self.bos_token_id = tokenizer, min(dialect.eos), None
        added = tokenizer.added_tokens_decoder.items()
        special = dialect.eos | {n for n, token in added if token.special and token.content not in dialect.markers}
        known = [token_bytes(n) if n not in special else b"" for n in range(len(tokenizer))]
        known += [b""] * (size - len(known))
        self.special_token_ids = [n for n, data in enumerate(known) if not data]
        self.tokens = [data or b"<|%d|>" % n for n, data in enumerate(known)]

    def __call__(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))


class Grammars:
    def __init__(self, tokenizer: Any, token_bytes: Callable[[int], bytes], vocab_size: int, dialect: Dialect) -> None:
        self._source, self._token_bytes, self._vocab_size, self._dialect = tokenizer, token_bytes, vocab_size, dialect
        self._tokenizer: llguidance.LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, request: Request) -> Grammar | None:
        choice = request.tool_choice
        required = choice.mode == "required"
        if not required and request.schema is None:
            return None
        tools = [tool for tool in request.tools if not choice.names or tool.name in choice.names]
        if required and (not tools or set(choice.names) - {tool.name for tool in tools}):
            raise RequestError("`tool_choice` asks for a tool that is not in `tools`", param="tool_choice")
        ways, rules = [], []
        if not required:
            ways.append("answer")
            rules.append(f"answer: {json_rule(request.schema or {})}")
        if required or (tools and choice.mode == "auto" and self._dialect.calls != "none"):
            several = choice.parallel and not choice.names and self._dialect.calls in ("qwen", "json")
            ways.append('call ("\\n" call)*' if several else "call")
            rules += self._call_rules(tools, named=len(tools) < len(request.tools))
        start = f"start: /\\n{{1,2}}/? ({' | '.join(ways)})"
        grammar = "\n".join(['%llguidance {"no_forcing": true}', start, *rules])
        matcher = llguidance.LLMatcher(self._load(), grammar, log_level=0, limits=_LIMITS)
        if "Unknown format" in matcher.get_error():  # JSON Schema says to ignore it
            lenient = grammar.replace('"lenient": false', '"lenient": true')
            matcher = llguidance.LLMatcher(self._load(), lenient, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            what = "a tool's parameters" if required else "the JSON schema"
            raise RequestError(f"{what} cannot be enforced: {matcher.get_error().splitlines()[0][:200]}")
        return Grammar(matcher)

    def _load(self) -> llguidance.LLTokenizer:
        with self._lock:
            if not self._tokenizer:
                tokens = _Tokens(self._source, self._token_bytes, self._vocab_size, self._dialect)
                wrapper = llguidance.TokenizerWrapper(tokens)
                self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=sorted(self._dialect.eos))
            return self._tokenizer

    def _call_rules(self, tools: list[Tool], named: bool) -> list[str]:
        start, end = (json.dumps(text) if text else "" for text in (self._dialect.call_start, self._dialect.call_end))
        names = " | ".join(f"tool{n}" for n in range(len(tools)))
        if self._dialect.calls == "other":
            if named:
                raise refuse("tool_choice", "this model's calls can be required, but not by name")
            return [f"call: {start} (/(?s:.+)/ | <[0-{self._vocab_size - 1}]>)*"]
        if self._dialect.calls == "qwen":
            rules = [f'call: {start} "\\n<function=" ({names}) "</function>\\n" {end}']
            return rules + qwen_grammar.rules(tools)
        gap = '"\\n"' if start else ""
        rules = [f"call: {start} {gap} ({names}) {gap} {end}"]
        for n, tool in enumerate(tools):
            head = json.dumps(f'{{"name": {json.dumps(tool.name)}, "arguments": ')
            rules += [
                f'tool{n}: {head} tool{n}_args "}}"',
                f"tool{n}_args: {json_rule({'type': 'object'} | tool.parameters, True)}",
            ]
        return rules

"""Constrained output: a request's JSON schema or required tool call, as an llguidance grammar."""

import json
import threading
from typing import Any

import llguidance
import llguidance.hf
import numpy as np
from numpy.typing import NDArray

from qmlxd.dialect import Dialect
from qmlxd.errors import RequestError, one_line, refuse
from qmlxd.reply import values
from qmlxd.request import Json, Request, Tool

# Unbounded white space lets a model stall for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \t\n]{1,64}", "coerce_one_of": True}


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


class Grammars:
    def __init__(self, tokenizer: Any, vocab_size: int, dialect: Dialect) -> None:
        self._source, self._vocab_size, self._dialect = tokenizer, vocab_size, dialect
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
            rules.append(f"answer: {_json(request.schema or {})}")
        if required or (tools and choice.mode == "auto" and self._dialect.calls != "none"):
            several = choice.parallel and not choice.names and self._dialect.calls in ("qwen", "json")
            ways.append('call ("\\n" call)*' if several else "call")
            rules += self._call_rules(tools, named=len(tools) < len(request.tools))
        start = f"start: /\\n{{1,2}}/? ({' | '.join(ways)})"
        grammar = "\n".join(['%llguidance {"no_forcing": true}', start, *rules])
        matcher = llguidance.LLMatcher(self._load(), grammar, log_level=0)
        if matcher.is_error():
            what = "a tool's parameters" if required else "the JSON schema"
            raise RequestError(f"{what} cannot be enforced: {one_line(ValueError(matcher.get_error()))[:200]}")
        return Grammar(matcher)

    def _load(self) -> llguidance.LLTokenizer:
        with self._lock:
            if not self._tokenizer:
                size = max(self._vocab_size, len(self._source))
                try:
                    self._tokenizer = llguidance.hf.from_tokenizer(self._source, size, sorted(self._dialect.eos))
                except ValueError as error:
                    raise RequestError(f"this model's output cannot be constrained: {one_line(error)}") from error
            return self._tokenizer

    def _marker(self, text: str) -> str:
        tokens = self._source.encode(text, add_special_tokens=False)
        if not any(map(self._load().is_special_token, tokens)):
            return json.dumps(text) if text else ""
        return " ".join(f"<[{token}]>" for token in tokens)

    def _call_rules(self, tools: list[Tool], named: bool) -> list[str]:
        start, end = self._marker(self._dialect.call_start), self._marker(self._dialect.call_end)
        names = " | ".join(f"tool{n}" for n in range(len(tools)))
        if self._dialect.calls == "other":
            if named:
                raise refuse("tool_choice", "this model's calls can be required, but not by name")
            return [f"call: {start} (/(?s:.+)/ | <[0-{self._vocab_size - 1}]>)*"]
        if self._dialect.calls == "qwen":
            rules = [f'call: {start} "\\n<function=" ({names}) "</function>\\n" {end}']
            rules.append(r"text[lazy]: /(?s:.*)\n<\/parameter>\n/")
            return rules + [rule for n, tool in enumerate(tools) for rule in _qwen_rules(f"tool{n}", tool)]
        gap = '"\\n"' if start else ""
        rules = [f"call: {start} {gap} ({names}) {gap} {end}"]
        for n, tool in enumerate(tools):
            head = json.dumps(f'{{"name": {json.dumps(tool.name)}, "arguments": ')
            rules += [
                f'tool{n}: {head} tool{n}_args "}}"',
                f"tool{n}_args: {_json({'type': 'object'} | tool.parameters, True)}",
            ]
        return rules


def _json(schema: Json, lenient: bool = False) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS | {"lenient": lenient}})


def _qwen_rules(rule: str, tool: Tool) -> list[str]:
    """The parameters come in the schema's order, each required or optional, and typed."""
    root, rules, parts = tool.parameters, [], [json.dumps(f"{tool.name}>\n")]
    nodes = values.alternatives(root, root)
    required = [name for node in nodes if isinstance(node.get("required"), list) for name in node["required"]]
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    for n, (name, schema) in enumerate(values.properties(root).items()):
        types, value = values.types_of(name, root), "text"
        listed = [node.get("enum") or [node["const"]] for node in values.alternatives(schema, root) if _lists(node)]
        if "string" not in types:
            rules.append(f"{rule}_{n}: {_json(definitions | schema, True)}")
            python = ' | "True" | "False"' if types == {"boolean"} and not listed else ""
            value = f'({rule}_{n}{python}) "\\n</parameter>\\n"'
        elif len(listed) == 1 and types <= {"string", "null"} and not _open_string(schema, root):
            options = " | ".join(json.dumps(f"{option}\n</parameter>\n") for option in listed[0])
            value = f"({options})"
        parts.append(f"({json.dumps(f'<parameter={name}>' + chr(10))} {value}){'' if name in required else '?'}")
    return [f"{rule}: {' '.join(parts)}", *rules]


def _lists(node: Json) -> bool:
    return "const" in node or (isinstance(node.get("enum"), list) and bool(node["enum"]))


def _open_string(schema: Any, root: Json) -> bool:
    """Whether one of the alternatives takes any string."""
    return any(node.get("type") == "string" and not _lists(node) for node in values.alternatives(schema, root))

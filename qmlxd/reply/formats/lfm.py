"""LFM's calls, which are a list of Python's.

<|tool_call_start|>[NAME(KEY="VALUE", OTHER=[1, True]), NEXT()]<|tool_call_end|>
"""

import codecs
import json
from collections.abc import Collection
from typing import Any

import regex

from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.formats.template_adapter import ApplyTemplate, TemplateAdapter, without
from qmlxd.core.request import Json, Sampling
from qmlxd.reply.calls.literal_reader import CLOSE_BRACKET, COMMA, OPEN_BRACKET, LiteralCallReader
from qmlxd.reply.calls.matching import GAP, Pattern, exactly
from qmlxd.reply.calls.reader import Steps
from qmlxd.reply.formats.base import FormatSpec, parser_for
from qmlxd.reply.grammar.call_grammar import literal
from qmlxd.reply.grammar.literal_calls import LiteralCallGrammar, StringSyntax
from qmlxd.reply.text_buffer import END
from qmlxd.util import jsontext

_START = "<|tool_call_start|>"
_END = "<|tool_call_end|>"
_CALLS = exactly(_START)
_CALLS_END = exactly(_END)
_NAME = regex.compile(r"(?P<name>[\w.:/-]{1,256})\(")
_CLOSE_PARENTHESIS = regex.compile(r"\)")
_TRIPLE_QUOTE = regex.compile("\"{3}|'{3}")
_KEY = r"""[^\s=:,(){}\[\]"'][^\n=:,(){}"']{0,255}"""
_AFTER_STRING = regex.compile(rf"{GAP}[,:)\]}}]")
_OWN_ESCAPE = regex.compile(
    r"\\(?:[av\n]|x[0-9a-fA-F]{2}|U00(?:0[1-9a-fA-F]|10)[0-9a-fA-F]{4}|[0-7]{3}|[0-7]{1,2}(?=[^0-7]))"
)
_SLASH = regex.compile(r"\\/")


class LfmCallReader(LiteralCallReader):
    """Reads more than Python would: any name or key, and a raw newline or quote in a string.

    LFM2.5's template escapes nothing, and its models write such strings (vLLM pull request 48171).
    """

    bare_key = regex.compile(f"{_KEY}(?=[:=])")
    after_key = regex.compile("[:=]")

    def read(self) -> Steps[None]:
        yield from self.expect(_CALLS)
        yield from self.accept(OPEN_BRACKET)
        while found := (yield from self.accept(_NAME)):
            yield from self.read_call(found["name"], _CLOSE_PARENTHESIS)
            yield from self.accept(COMMA)
        yield from self.accept(CLOSE_BRACKET)
        yield from self.accept(_CALLS_END)

    def read_key(self) -> Steps[str]:
        """Take a declared key as it is, whatever signs it holds."""
        found = yield from self.accept(regex.compile(f"({_any_of(self.arguments.declared)})="))
        return found[1] if found else (yield from super().read_key())

    def open_string(self) -> Steps[str]:
        found = yield from self.accept(_TRIPLE_QUOTE)
        return found[0] if found else (yield from super().open_string())

    def after_string(self, is_argument: bool, holds_quote: bool) -> Pattern:
        """Once a string has held a raw quote, end it only before one of the request's own keys or tools."""
        if not is_argument:
            return _AFTER_STRING
        keys = _any_of(self.arguments.declared - self.arguments.given)
        if holds_quote:
            last = rf"\]{GAP}(?:{_CALLS_END.pattern}|{END})"
            after_call = rf"{GAP}(?:,{GAP}{_any_of(self.options.tools)}\(|{last})"
        else:
            keys = f"(?:{keys}|{_KEY})"
            after_call = rf"{GAP}[,\]<{END}]"
        return regex.compile(rf"{GAP}(?:,{GAP}{keys}{GAP}=|,?{GAP}\){after_call})")

    def read_escape(self) -> Steps[str]:
        if found := (yield from self.match(_OWN_ESCAPE)):
            return codecs.decode(found[0], "unicode_escape")
        if found := (yield from self.match(_SLASH)):  # only JSON drops this backslash
            return found[0]
        return (yield from super().read_escape())


def _any_of(names: Collection[str]) -> str:
    return f"(?:{'|'.join(map(regex.escape, sorted(names))) or '(?!)'})"


def _string(quote: str) -> StringSyntax:
    return StringSyntax(quote, rf"/([^{quote}\\]|\\(?s:.))*/")


class LfmCallGrammar(LiteralCallGrammar):
    """Allows Python's spelling and JSON's, since the template writes an object as JSON."""

    separator = '","'
    brackets = ("", ")")
    strings = (_string('"'), _string("'"))

    def key(self, key: str, is_nested: bool) -> str:
        if not is_nested:
            return literal(f"{key}=")
        return f"({' | '.join(map(literal, self.spellings(key)))}) /: ?/"

    def other_key(self, is_nested: bool) -> str:
        if is_nested:
            return r"""/("[^"\\\n]{0,64}"|'[^'\\\n]{0,64}'): ?/"""
        return "/[A-Za-z_][A-Za-z0-9_]{0,63}=/"

    def spellings(self, value: Any) -> list[str]:
        return [jsontext.dumps(value), repr(value)]

    def block(self) -> tuple[str, str]:
        return literal(f"{_START}["), literal(f"]{_END}")

    def call_opening(self, name: str) -> str:
        return f'" "? {literal(name + "(")}'

    def opening(self, name: str) -> str:
        return rf"/[\[,]/ {self.call_opening(name)}"

    def call_sign(self) -> str:
        return r"/[\[,] ?[a-zA-Z0-9_]/"

    def trigger(self) -> str:
        return r"[\[,]"


class LfmTemplateAdapter(TemplateAdapter):
    """LFM's template writes a think block wherever `thinking` is defined, and a list as Python prints it."""

    sampling = Sampling(temperature=0.1, top_k=50, repetition_penalty=1.05)
    call_syntax = "python"

    def render(self, apply: ApplyTemplate, messages: list[Json], tools: list[Json] | None, options: Json) -> str:
        turns = [each if each.get("reasoning_content") else without(each, "reasoning_content") for each in messages]
        text = apply(turns, tools)
        calls = [call["function"] for message in messages for call in message.get("tool_calls", [])]
        lists = [value for call in calls for value in call["arguments"].values() if isinstance(value, list)]
        for value in lists:
            if "\\udc0" in repr(value):  # printing has spelled out the escape of a control token
                text = text.replace(repr(value), json.dumps(value, ensure_ascii=False))
        return text


def _markers(template: str, added_tokens: Collection[str]) -> OutputFormat:
    return OutputFormat(call_start=_START, call_end=_END)


FORMAT = FormatSpec(
    name="lfm",
    in_template=lambda template: _START in template or "<|tool_list_start|>" in template,
    markers=_markers,
    parser=parser_for(LfmCallReader),
    grammar=LfmCallGrammar,
    template_adapter=LfmTemplateAdapter,
    sign_token=_START,  # some conversions' templates do not name it
    mlx_lm_parsers=("pythonic",),
)

"""Gemma 4's thoughts and calls. A key is bare, and a string stands unescaped between two of one token.

<|channel>thought
REASONING
<channel|><|tool_call>call:NAME{KEY:<|"|>VALUE<|"|>,OTHER:[1,true]}<tool_call|>
"""

from collections.abc import Collection
from typing import Any

import regex

from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.formats.template_adapter import INVISIBLE, ApplyTemplate, TemplateAdapter, hidden
from qmlxd.core.request import Json, Sampling
from qmlxd.reply.calls.literal_reader import LiteralCallReader
from qmlxd.reply.calls.matching import GAP, Pattern, exactly
from qmlxd.reply.calls.reader import MalformedError, Steps
from qmlxd.reply.formats.base import FormatSpec, parser_for
from qmlxd.reply.grammar.call_grammar import SPACE, literal
from qmlxd.reply.grammar.literal_calls import LiteralCallGrammar, StringSyntax
from qmlxd.reply.text_buffer import END
from qmlxd.util import jsontext
from qmlxd.util.basic_schema import basic_tool

_QUOTE = '<|"|>'
_QUOTE_PATTERN = exactly(_QUOTE)
_CALL = regex.compile(r"<\|tool_call>")
_CALL_END = regex.compile(r"<tool_call\|>")
_NAME = regex.compile(r"call:(?P<name>[^\s{<]{1,256})\{")
# A key may hold nearly anything, as `*.{js,ts}` and `xml:lang` do, if a value clearly follows its last colon.
_KEY = r"""[^\s:=<"'}](?:(?!<\|)[^:="\n]){0,255}+(?:[:=][^,{}"'<\n]{0,255}?)??"""
_KEY_BEFORE_VALUE = regex.compile(rf"""(?P<key>{_KEY}):(?={GAP}(?:<\|"\|>|["'\[{{]|[\w.+-]{{1,64}}{GAP}[,}}]))""")
_NEXT_KEY = rf'(?:[^{{}}<\n]{{1,256}}?|{_KEY}(?=:)|<\|"\|>[^<]{{1,256}}<\|"\|>)[:=]'
_AFTER_ARGUMENT = regex.compile(rf"{GAP}(?:,{GAP}{_NEXT_KEY}|,?{GAP}\}}{GAP}(?:<tool_call\|>|call:|{END}))")
_AFTER_NESTED = regex.compile(rf"{GAP}[,:\]}}]")


class Gemma4CallReader(LiteralCallReader):
    """Also reads the mistakes that Gemma 4 is known for.

    They are strings in JSON's or Python's quotes (vLLM issue 51284), `=` after a key (Ollama issue 17882), and a string
    with no opening quote (SGLang pull request 39240).
    """

    quote = regex.compile(rf"""{_QUOTE_PATTERN.pattern}|["']""")
    bare_key = regex.compile(r"[^:={}<]{1,256}(?=[:=])")
    after_key = regex.compile("[:=]")
    after_string_in_grammar = regex.compile(r"[ \t\n]{0,64}[,\]}]")

    def read(self) -> Steps[None]:
        yield from self.expect(_CALL)
        while found := (yield from self.accept(_NAME)):
            yield from self.read_call(found["name"])
        yield from self.accept(_CALL_END)

    def read_key(self) -> Steps[str]:
        found = yield from self.accept(_KEY_BEFORE_VALUE)
        return found["key"].rstrip() if found else (yield from super().read_key())

    def has_escapes(self, quote: str) -> bool:
        return quote != _QUOTE

    def after_string(self, is_argument: bool, holds_quote: bool) -> Pattern:
        return _AFTER_ARGUMENT if is_argument else _AFTER_NESTED

    def read_other_value(self) -> Steps[Any]:
        start = self.mark()
        yield from self.take_until(_QUOTE_PATTERN)
        text = self.text_since(start)
        yield from self.expect(_QUOTE_PATTERN)
        if not (yield from self.look(_AFTER_NESTED)):  # that quote opens another string
            raise MalformedError
        return text


class Gemma4CallGrammar(LiteralCallGrammar):
    """Writes values as the template does, which sorts an object's keys.

    A quote ends its string only before a comma or a closing bracket. The lexer takes the longest match, so it goes on
    after any other.
    """

    separator = ""
    brackets = ("", "}")
    sorts_keys = True
    strings = (StringSyntax(_QUOTE, r'/(?s:.*)/ & ~/(?s:.*)<\|"\|>[ \t\n]*([,\]}]|<tool_call\|>)(?s:.*)/', SPACE),)
    more_of_key = r"""/[^\s:,{}\["'<][^:,{}"'<\n]{0,127}:/"""

    def key(self, key: str, is_nested: bool) -> str:
        return literal(f"{key}:")

    def other_key(self, is_nested: bool) -> str:
        return r"""/[^\s:=<"'}][^:="\n]{0,127}(=[^:,{}"'<\n]{0,127})?:/ & ~/.*<\|.*/"""

    def spellings(self, value: Any) -> list[str]:
        return [_spell(value)]

    def call_opening(self, name: str) -> str:
        return literal(f"{self.call_start}call:{name}{{")

    def closing(self) -> str:
        return literal(self.call_end)


def _spell(value: Any) -> str:
    if isinstance(value, str):
        return _QUOTE + value + _QUOTE
    if isinstance(value, list):
        return "[" + ",".join(map(_spell, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spell(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    return jsontext.dumps(value)


class Gemma4TemplateAdapter(TemplateAdapter):
    """Gemma 4's template writes a whole tool loop as one turn, and schemas and arguments in a notation of its own."""

    sampling = Sampling(temperature=1.0, top_p=0.95, top_k=64)
    alternates = True
    renders_by_reply = True
    markers_stay_tokens = False
    _EDGE = "\udc04"  # on both sides of what is put right after rendering
    _TEXT_IN_A_NAME = regex.compile(rf"(<\|tool_call>call:){_EDGE}([^{_EDGE}]*){_EDGE}")
    _SCHEMA_KEYWORDS = ("description", "type", "properties", "required", "nullable")

    def render(self, apply: ApplyTemplate, messages: list[Json], tools: list[Json] | None, options: Json) -> str:
        keep = options.get("preserve_thinking") is True
        turns: list[Json] = []
        for message in messages:
            if message["role"] == "user" and turns and turns[-1]["role"] == "tool":
                turns.append({"role": "assistant", "content": ""})  # or the model's turn would be left open
            if "tool_calls" in message:
                message = self._call(message)
            elif keep and message.get("reasoning_content"):
                message = self._answer_with_its_thought(message)
            turns.append(message)
        basic_tools = [self._tool(tool) for tool in tools or []]
        text = apply(turns, basic_tools).replace(f'<|"|>{self._EDGE}<|"|>', "null")
        text = self._TEXT_IN_A_NAME.sub(r"\2\1", text)
        if self._EDGE in text:  # this template writes calls in another way
            return apply(messages, basic_tools)
        return text

    def _call(self, message: Json) -> Json:
        """Carry a reply's text in its first call's name.

        The template would write that text after the results, and then end the turn and add no generation prompt.
        The calls lose their ids, so that each result is labelled with its own `name`.
        """
        functions = [call["function"] for call in message["tool_calls"]]
        functions = [each | {"arguments": self._with_nulls_marked(each["arguments"])} for each in functions]
        functions[0]["name"] = self._EDGE + message["content"].strip() + self._EDGE + functions[0]["name"]
        return message | {"content": "", "tool_calls": [{"type": "function", "function": each} for each in functions]}

    def _with_nulls_marked(self, value: Any) -> Any:
        """Mark each null, which the template would write as Python's `None`."""
        if isinstance(value, dict):
            return {key: self._with_nulls_marked(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._with_nulls_marked(item) for item in value]
        return self._EDGE if value is None else value

    def _answer_with_its_thought(self, message: Json) -> Json:
        """Write an answer's reasoning into its text, since the template shows reasoning only beside a call."""
        thought = f"{hidden('<|channel>')}thought\n{message['reasoning_content']}\n{hidden('<channel|>')}"
        return {"role": "assistant", "content": thought + message["content"].strip()}

    def _tool(self, tool: Json) -> Json:
        function = basic_tool(tool, nests=True)["function"]
        return tool | {"function": function | {"parameters": self._with_every_name_shown(function["parameters"])}}

    def _with_every_name_shown(self, schema: Json) -> Json:
        """Disguise a parameter named `description` or `type`, which the template takes for a keyword and drops."""
        shown = dict(schema)
        if "items" in schema:
            shown["items"] = self._with_every_name_shown(schema["items"])
        if schema.get("type") == "object":
            shown["properties"] = {
                name + INVISIBLE if name in self._SCHEMA_KEYWORDS else name: self._with_every_name_shown(member)
                for name, member in schema.get("properties", {}).items()
            }
        return shown


def _markers(template: str, added_tokens: Collection[str]) -> OutputFormat:
    return OutputFormat(
        turn_ends=("<turn|>", "<|tool_response>"),
        think_start="<|channel>thought",
        think_end="<channel|>",
        before_think_end="\n",
        # It may open a thought after any tool result, even with thinking off.
        switches=((r"<\|channel>thought", True), (r"<channel\|>", False)),
        call_start="<|tool_call>",
        call_end="<tool_call|>",
        other_markup=(_QUOTE,),
    )


FORMAT = FormatSpec(
    name="gemma4",
    in_template=lambda template: "<|tool_call>" in template and "<tool_call|>" in template,
    markers=_markers,
    parser=parser_for(Gemma4CallReader),
    grammar=Gemma4CallGrammar,
    template_adapter=Gemma4TemplateAdapter,
    mlx_lm_parsers=("gemma4",),
)

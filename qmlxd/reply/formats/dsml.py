"""DeepSeek's calls, in DSML. Here `|DSML|` stands for one token, whose bars are the full-width ones.

    <|DSML|tool_calls>
    <|DSML|invoke name="NAME">
    <|DSML|parameter name="KEY" string="true">VALUE</|DSML|parameter>
    </|DSML|invoke>
    </|DSML|tool_calls>

V3.2 names the block `function_calls`. V4.1 names it `calls`, and has a space before each tag's name.
"""

import json
from collections.abc import Collection

import regex

from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.formats.template_adapter import INVISIBLE, ApplyTemplate, TemplateAdapter, without
from qmlxd.core.request import Json, Sampling
from qmlxd.reply.arguments.writer import Spelling
from qmlxd.reply.calls.matching import Match, Pattern
from qmlxd.reply.calls.reader import Steps
from qmlxd.reply.calls.tag_reader import TagCallReader
from qmlxd.reply.formats.base import FormatSpec, parser_for
from qmlxd.reply.grammar.call_grammar import literal
from qmlxd.reply.grammar.tag_calls import InvokeCallGrammar

_TOKEN = "\uff5cDSML\uff5c"
_PREFIX = f"{_TOKEN} ?"
_SPACED_BLOCK = regex.compile(r"""\W calls[>"']""")


class DsmlCallReader(TagCallReader):
    """Reads any version's tags. V4 sometimes misspells the block's or leaves it out (vLLM issues 51914 and 48931)."""

    block = regex.compile(rf"<{_PREFIX}\w{{0,16}}calls>")
    block_end = regex.compile(rf"</{_PREFIX}\w{{0,16}}calls>")
    call = regex.compile(rf'<{_PREFIX}invoke name="(?P<name>[^"<>\n]{{1,256}})">')
    call_end = regex.compile(f"</{_PREFIX}invoke>")
    parameter = regex.compile(rf'<{_PREFIX}parameter name="(?P<key>[^<>\n]{{1,256}}?)"(?: string="(?P<flag>\w+)")?>')
    value_end = regex.compile(f"</{_PREFIX}parameter>")

    @classmethod
    def opener(cls, output_format: OutputFormat) -> Pattern:
        return regex.compile(f"<{_TOKEN}")

    def open_value(self, parameter: Match) -> Steps[Spelling]:
        yield from ()
        return {"true": Spelling.QUOTED, "false": Spelling.LITERAL}.get(parameter["flag"], Spelling.BARE)


class DsmlCallGrammar(InvokeCallGrammar):
    """Ties the `string` attribute to the type of the value that follows it."""

    before_text = literal('true">')
    before_json = literal('false">')

    @property
    def prefix(self) -> str:
        return f"{_TOKEN} " if f"{_TOKEN} " in self.call_start else _TOKEN

    def parameter(self, key: str) -> str:
        start = literal(f'<{self.prefix}parameter name="')
        attribute = literal('" string="')
        return f"{start} {key} {attribute}"


class DsmlTemplateAdapter(TemplateAdapter):
    """DeepSeek's Jinja templates move every system message to the start, and count results against calls."""

    alternates = True
    renders_by_reply = True
    markers_stay_tokens = False
    drops_reasoning_option = "drop_thinking"

    def __init__(self, source: str = "") -> None:
        super().__init__(source)
        is_v3_2 = "function_calls>" in source
        self.sampling = Sampling(temperature=1.0, top_p=0.95 if is_v3_2 else 1.0)

    def read_kwargs(self, kwargs: Json) -> Json:
        kwargs = super().read_kwargs(kwargs)
        thinks = kwargs.get("thinking")
        if kwargs.get("thinking_mode") in ("thinking", "chat"):
            thinks = kwargs["thinking_mode"] == "thinking"
        if not isinstance(thinks, bool):
            return kwargs
        return without(kwargs, "thinking", "thinking_mode") | {"enable_thinking": thinks}


class DsmlPythonTemplateAdapter(DsmlTemplateAdapter):
    """mlx-lm's template for DeepSeek is a Python function, which raises on a variable that it does not know."""

    def variables(self, options: Json) -> Json:
        return {name: value for name, value in options.items() if name in ("enable_thinking", "drop_thinking")}

    def render(self, apply: ApplyTemplate, messages: list[Json], tools: list[Json] | None, options: Json) -> str:
        if tools and messages[0]["role"] != "system":  # it writes the tools after the system text
            messages = [{"role": "system", "content": ""}, *messages]
        return apply([self._message(message) for message in messages], tools)

    def _message(self, message: Json) -> Json:
        if "tool_calls" in message:
            return message | {"tool_calls": [self._call(call) for call in message["tool_calls"]]}
        if message["role"] == "assistant" and not message.get("reasoning_content"):  # it refuses such an answer
            return message | {"reasoning_content": INVISIBLE}
        return message

    def _call(self, call: Json) -> Json:
        function = call["function"]
        return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def _template_adapter(source: str) -> TemplateAdapter:
    return DsmlPythonTemplateAdapter(source) if "def encode_messages" in source else DsmlTemplateAdapter(source)


def _markers(template: str, added_tokens: Collection[str]) -> OutputFormat:
    block = "tool_calls"
    if _SPACED_BLOCK.search(template):
        block = " calls"
    elif "function_calls" in template:
        block = "function_calls"
    return OutputFormat(call_start=f"<{_TOKEN}{block}>", call_end=f"</{_TOKEN}{block}>", call_signs=(_TOKEN,))


FORMAT = FormatSpec(
    name="dsml",
    in_template=lambda template: _TOKEN in template,
    markers=_markers,
    parser=parser_for(DsmlCallReader),
    grammar=DsmlCallGrammar,
    template_adapter=_template_adapter,
    sign_token=_TOKEN,
)

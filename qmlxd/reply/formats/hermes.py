"""JSON calls, as Hermes, Qwen2.5 and Qwen3 write them.

<tool_call>
{"name": "NAME", "arguments": {"KEY": "VALUE"}}
</tool_call>
"""

from collections.abc import Collection

import regex

from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.formats.template_adapter import TemplateAdapter
from qmlxd.reply.calls.literal_reader import CLOSE_BRACE, OPEN_BRACE, LiteralCallReader
from qmlxd.reply.calls.matching import Pattern
from qmlxd.reply.calls.reader import Steps
from qmlxd.reply.formats.base import FormatSpec, parser_for
from qmlxd.reply.formats.qwen_xml.spec import QwenTemplateAdapter, ToolResponseTemplateAdapter
from qmlxd.reply.grammar.json_calls import JsonCallGrammar

_CALL = regex.compile("<tool_call>")
_CALL_END = regex.compile("</tool_call>")
_IN_TEMPLATE = regex.compile(r"""<tool_call>.{0,60}\{\\?["']name""", regex.DOTALL)


class HermesCallReader(LiteralCallReader):
    """Reads the object between the markers."""

    def read(self) -> Steps[None]:
        yield from self.expect(_CALL)
        yield from self.read_json_calls()
        yield from self.accept(CLOSE_BRACE)  # a brace too many, as in Qwen2.5's own instructions
        yield from self.accept(_CALL_END)


class UnmarkedCallReader(LiteralCallReader):
    """Reads the bare object that a grammar draws from a model with no tool format."""

    @classmethod
    def opener(cls, output_format: OutputFormat) -> Pattern:
        return OPEN_BRACE

    def read(self) -> Steps[None]:
        yield from self.read_json_calls()


class JsonTemplateAdapter(ToolResponseTemplateAdapter):
    """Some templates with JSON calls have no place for earlier ones."""

    call_syntax = "json"


def _template_adapter(source: str) -> TemplateAdapter:
    """Many families write JSON calls. Qwen2.5 and Qwen3 are known by how their templates introduce the tools."""
    is_qwen = "<|im_start|>" in source and "You may call one or more functions to assist" in source
    return QwenTemplateAdapter(source) if is_qwen else JsonTemplateAdapter(source)


def _markers(template: str, added_tokens: Collection[str]) -> OutputFormat:
    return OutputFormat(
        before_think_end="\n", after_think_end="\n\n", call_start="<tool_call>", call_end="</tool_call>"
    )


FORMAT = FormatSpec(
    name="json",
    in_template=lambda template: _IN_TEMPLATE.search(template) is not None,
    markers=_markers,
    parser=parser_for(HermesCallReader),
    grammar=JsonCallGrammar,
    template_adapter=_template_adapter,
    mlx_lm_parsers=("json_tools",),
)

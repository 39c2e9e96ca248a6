"""GLM's calls. GLM-4.5 and 4.6 put a newline between the tags, and later models none.

<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>
"""

from collections.abc import Collection

import regex

from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.formats.template_adapter import TemplateAdapter
from qmlxd.core.request import Sampling
from qmlxd.reply.arguments.writer import Spelling
from qmlxd.reply.calls.matching import GAP, Match
from qmlxd.reply.calls.reader import Steps
from qmlxd.reply.calls.tag_reader import TagCallReader
from qmlxd.reply.formats.base import FormatSpec, parser_for
from qmlxd.reply.grammar.call_grammar import SPACE, literal
from qmlxd.reply.grammar.tag_calls import NEWLINE, TagCallGrammar

_JSON_CALL = regex.compile(rf"<tool_call>(?={GAP}\{{)")
_VALUE = regex.compile(f"{GAP}<arg_value>")


class GlmCallReader(TagCallReader):
    """Also reads a call that is written as JSON, as mlx-lm's parser does."""

    call = regex.compile(rf"<tool_call>{GAP}(?P<name>[^\s<>{{]{{1,256}})(?={GAP}[<{{])")
    call_end = regex.compile("</tool_call>")
    parameter = regex.compile(rf"<arg_key>{GAP}(?P<key>[^<]{{1,256}}?){GAP}</arg_key>")
    value_end = regex.compile("</arg_value>")

    def read(self) -> Steps[None]:
        if (yield from self.match(_JSON_CALL)):
            yield from self.read_json_calls()
        else:
            yield from super().read()

    def open_value(self, parameter: Match) -> Steps[Spelling]:
        yield from self.match(_VALUE)  # GLM-5.2 sometimes leaves it out (vLLM issue 49248)
        return Spelling.BARE


class GlmCallGrammar(TagCallGrammar):
    """Allows the newlines, and does not demand them."""

    separator = NEWLINE
    value_end = "</arg_value>"
    tag_start = "<arg_key"
    arguments_end = "</tool_call>"

    def parameter(self, key: str) -> str:
        return f'"<arg_key>" {key} "</arg_key>" {NEWLINE} "<arg_value>"'

    def opening(self, name: str) -> str:
        return f"{literal(self.call_start)} {SPACE} {literal(name)}"

    def any_opening(self, names: list[str]) -> str:
        return rf"{literal(self.call_start)} {SPACE} ({' | '.join(map(literal, names))}) /[\s<{{]/"


class GlmTemplateAdapter(TemplateAdapter):
    """GLM's templates take OpenAI's shapes as they are."""

    sampling = Sampling(temperature=1.0, top_p=0.95)
    reserved = ("<tool_response>", "</tool_response>")
    drops_reasoning_option = "clear_thinking"


def _markers(template: str, added_tokens: Collection[str]) -> OutputFormat:
    return OutputFormat(
        turn_ends=("<|user|>", "<|observation|>"),
        call_start="<tool_call>",
        call_end="</tool_call>",
        other_markup=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    )


FORMAT = FormatSpec(
    name="glm",
    in_template=lambda template: "<tool_call>" in template and "<arg_key>" in template,
    markers=_markers,
    parser=parser_for(GlmCallReader),
    grammar=GlmCallGrammar,
    template_adapter=GlmTemplateAdapter,
    mlx_lm_parsers=("glm47", "laguna"),
)

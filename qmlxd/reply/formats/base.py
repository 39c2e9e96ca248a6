"""What an output format's module gives to the registry."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.formats.template_adapter import TemplateAdapter
from qmlxd.reply.calls.base import ToolParser
from qmlxd.reply.calls.reader import StreamingCallReader
from qmlxd.reply.calls.tool_parser import StreamingToolParser
from qmlxd.reply.grammar.call_grammar import CallGrammar


@dataclass(frozen=True)
class FormatSpec:
    """How one output format is recognised, read and enforced."""

    name: str
    in_template: Callable[[str], bool]  # whether a chat template writes this format
    markers: Callable[[str, Collection[str]], OutputFormat]  # from the template and the tokenizer's added tokens
    parser: Callable[..., ToolParser]
    grammar: type[CallGrammar]
    template_adapter: Callable[[str], TemplateAdapter]
    sign_token: str = ""  # an added token that shows the format, where the template shows none
    mlx_lm_parsers: tuple[str, ...] = ()  # the values of a tokenizer's `tool_parser_type` that mean this format


def parser_for(reader: type[StreamingCallReader]) -> Callable[..., ToolParser]:
    """Make the parser of a format that needs only a reader."""
    return partial(StreamingToolParser, reader=reader)

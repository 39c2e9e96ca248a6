"""Lists the output formats, and recognises a model's. It needs neither MLX nor transformers.

Only the template and the tokenizer count, because people distil one family into another's layers.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

from qmlxd.core.formats.output_format import NO_CALLS, OutputFormat
from qmlxd.reply.calls.base import ToolParser
from qmlxd.reply.formats import dsml, fallback, gemma4, glm, harmony, hermes, lfm, minimax, mistral
from qmlxd.reply.formats.base import parser_for
from qmlxd.reply.formats.qwen_xml import spec as qwen_xml
from qmlxd.reply.grammar.call_grammar import CallGrammar
from qmlxd.reply.grammar.json_calls import JsonCallGrammar

# The first that fits a template is taken. Several share <tool_call>, so the plainest of those comes last.
FORMATS = [
    harmony.FORMAT,
    gemma4.FORMAT,
    minimax.FORMAT,
    dsml.FORMAT,
    lfm.FORMAT,
    mistral.FORMAT,
    mistral.JSON_FORMAT,
    glm.FORMAT,
    qwen_xml.FORMAT,
    hermes.FORMAT,
]
_BY_NAME = {spec.name: spec for spec in FORMATS}


def detect(template: str, added_tokens: Collection[str], mlx_lm_parser: str | None = None) -> OutputFormat | None:
    """Recognise one of our formats: by the template, else by the parser that the tokenizer names, else by a token."""
    found = [spec for spec in FORMATS if spec.in_template(template)]
    found += [spec for spec in FORMATS if mlx_lm_parser in spec.mlx_lm_parsers]
    found += [spec for spec in FORMATS if spec.sign_token in added_tokens and not mlx_lm_parser]
    if not found:
        return None
    spec = found[0]
    output_format = with_think_tags(spec.markers(template, added_tokens), template, added_tokens)
    return replace(output_format, name=spec.name, template_adapter=spec.template_adapter(template))


def with_think_tags(output_format: OutputFormat, template: str, added_tokens: Collection[str]) -> OutputFormat:
    """Give <think> and </think> to a format with no such markers, if the tokenizer or the template has them."""
    if output_format.think_end or not ("</think>" in added_tokens or "</think>" in template):
        return output_format
    return replace(output_format, think_start="<think>", think_end="</think>")


def parser_of(name: str) -> Callable[..., ToolParser]:
    if name in _BY_NAME:
        return _BY_NAME[name].parser
    return parser_for(hermes.UnmarkedCallReader if name == NO_CALLS else fallback.LibraryCallReader)


def grammar_of(name: str, call_start: str, call_end: str) -> CallGrammar | None:
    """Make a format's grammar. One that a library parses has none: it can be made to start a call, and no more."""
    if name in _BY_NAME:
        return _BY_NAME[name].grammar(call_start, call_end)
    return JsonCallGrammar("", "") if name == NO_CALLS else None

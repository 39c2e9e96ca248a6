"""Works out a loaded tokenizer's output format: ours, else its `response_template`, else mlx-lm's parser."""

import inspect
from dataclasses import replace
from typing import Any

import regex
import structlog
from transformers.utils.chat_parsing.response_parser import parse_response
from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

from qmlxd.core.errors import one_line
from qmlxd.core.formats.output_format import LibraryParser, OutputFormat
from qmlxd.core.formats.template_adapter import TemplateAdapter
from qmlxd.core.request import Json
from qmlxd.reply.formats import registry

log = structlog.get_logger()
_REASONING_FIELDS = ("thinking", "reasoning", "reasoning_content")


def output_format_of(wrapper: Any) -> OutputFormat:
    """Describe the replies of the model whose tokenizer mlx-lm has wrapped. `eos` is left empty."""
    tokenizer = wrapper._tokenizer
    source = _template_source(wrapper)
    added = tokenizer.get_added_vocab()
    output_format = registry.detect(source, added, tokenizer.init_kwargs.get("tool_parser_type"))
    if not output_format:
        fallback = _from_response_template(tokenizer, _from_mlx_lm(wrapper))
        output_format = replace(fallback, template_adapter=TemplateAdapter(source))
    if not output_format.think_end and wrapper.think_end:
        return replace(output_format, think_start=wrapper.think_start, think_end=wrapper.think_end)
    return registry.with_think_tags(output_format, source, added)


def _template_source(wrapper: Any) -> str:
    """Return the text of the template in use, which is Jinja or one of mlx-lm's Python modules."""
    if module := wrapper._chat_template and inspect.getmodule(wrapper._chat_template):
        return inspect.getsource(module)
    template = wrapper._tokenizer.chat_template or ""
    return "\n".join(template.values()) if isinstance(template, dict) else str(template)


def _from_mlx_lm(wrapper: Any) -> OutputFormat:
    plain = OutputFormat(before_think_end="\n", after_think_end="\n\n")
    if not (wrapper.tool_parser and wrapper.tool_call_start):
        return plain
    start = wrapper.tool_call_start
    end = wrapper.tool_call_end or ""

    def parse(text: str, tools: list[Json]) -> Any:
        return wrapper.tool_parser(text.removeprefix(start).removesuffix(end), tools)

    parser = LibraryParser(regex.escape(start), regex.escape(end), parse)
    return replace(plain, name="mlx_lm", call_start=start, call_end=end, library_parser=parser)


def _from_response_template(tokenizer: Any, output_format: OutputFormat) -> OutputFormat:
    """Take what the tokenizer's `response_template` says of reasoning and of calls, over `output_format`."""
    if not getattr(tokenizer, "response_template", None):
        return output_format
    try:
        template = load_response_template(tokenizer.response_template)
    except (ValueError, TypeError) as error:
        log.warning("the tokenizer's response_template cannot be used", error=one_line(error))
        return output_format
    added = list(tokenizer.get_added_vocab())
    switches = []
    for name, field in template.fields.items():
        start = _marker(field.open_re, field.open_literals, added)
        end = _marker(field.close_re, field.close_literals, added)
        if name == "tool_calls" and field.open_re:
            parser = _library_parser(template)
            output_format = replace(
                output_format, name="response_template", call_start=start, call_end=end, library_parser=parser
            )
        elif name in (*_REASONING_FIELDS, "content"):
            switches += [(field.open_re.pattern, name != "content")] if field.open_re else []
            switches += [(field.close_re.pattern, False)] if field.close_re else []
        if name in _REASONING_FIELDS and _matches(field.open_re, start) and _matches(field.close_re, end):
            output_format = replace(output_format, think_start=start, think_end=end)
    return replace(output_format, switches=tuple(switches))


def _library_parser(template: ResponseTemplate) -> LibraryParser:
    field = template.fields["tool_calls"]
    only_calls = replace(template, fields={"tool_calls": field}, implicit=None)

    def parse(text: str, tools: list[Json]) -> Any:
        calls = parse_response(text, only_calls, prefix="")["tool_calls"]
        return [call.get("function", call) for call in (calls if isinstance(calls, list) else [calls])]

    return LibraryParser(field.open_re.pattern, field.close_re.pattern if field.close_re else "", parse)


def _marker(pattern: Any, literals: list[str] | None, added_tokens: list[str]) -> str:
    """Find the text with which a delimiter begins: its first literal, or the added token that starts its pattern."""
    if literals or not pattern:
        return literals[0] if literals else ""
    return next((token for token in added_tokens if token.strip() and pattern.fullmatch(token, partial=True)), "")


def _matches(pattern: Any, marker: str) -> bool:
    return bool(marker and pattern.fullmatch(marker))

"""Recognises Qwen's tags, which Qwen3-Coder, Qwen3.5 and later, and Nemotron 3 write."""

from collections.abc import Collection

import regex

from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.formats.template_adapter import TemplateAdapter
from qmlxd.core.request import Sampling
from qmlxd.reply.formats.base import FormatSpec
from qmlxd.reply.formats.qwen_xml.grammar import Qwen3XmlCallGrammar
from qmlxd.reply.formats.qwen_xml.parser import Qwen3XmlToolParser

_ONE_NEWLINE_AFTER_THINKING = regex.compile(r"""\\n</think>\\n["']""")  # as in Nemotron's template


class ToolResponseTemplateAdapter(TemplateAdapter):
    """Templates that descend from Qwen's or Hermes's look for a result's tags in a user's text."""

    reserved = ("<tool_response>", "</tool_response>")


class QwenTemplateAdapter(ToolResponseTemplateAdapter):
    """Qwen's templates take OpenAI's shapes as they are."""

    sampling = Sampling(temperature=0.6, top_p=0.95, top_k=20)


class NemotronTemplateAdapter(ToolResponseTemplateAdapter):
    """Nemotron 3 writes Qwen's tags. Its sampling is the one that NVIDIA recommends for tool calls."""

    sampling = Sampling(temperature=0.6, top_p=0.95)
    drops_reasoning_option = "truncate_history_thinking"


def _template_adapter(source: str) -> TemplateAdapter:
    """Other families write these tags too. Qwen is known by its name, its images' marker or its thinking switch."""
    if NemotronTemplateAdapter.drops_reasoning_option in source:
        return NemotronTemplateAdapter(source)
    is_qwen = "<|im_start|>" in source and any(
        sign in source for sign in ("Qwen", "<|vision_start|>", "enable_thinking")
    )
    return QwenTemplateAdapter(source) if is_qwen else ToolResponseTemplateAdapter(source)


def _markers(template: str, added_tokens: Collection[str]) -> OutputFormat:
    return OutputFormat(
        before_think_end="\n",
        after_think_end="\n" if _ONE_NEWLINE_AFTER_THINKING.search(template) else "\n\n",
        call_start="<tool_call>",
        call_end="</tool_call>",
    )


FORMAT = FormatSpec(
    name="qwen_xml",
    in_template=lambda template: "<tool_call>" in template and "<function=" in template,
    markers=_markers,
    parser=Qwen3XmlToolParser,
    grammar=Qwen3XmlCallGrammar,
    template_adapter=_template_adapter,
    mlx_lm_parsers=("qwen3_coder",),
)

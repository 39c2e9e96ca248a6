"""MiniMax's calls, of which one block may hold several.

<minimax:tool_call>
<invoke name="NAME">
<parameter name="KEY">VALUE</parameter>
</invoke>
</minimax:tool_call>
"""

from collections.abc import Collection

import regex

from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.formats.template_adapter import INVISIBLE, ApplyTemplate, TemplateAdapter
from qmlxd.core.request import Json, Sampling
from qmlxd.reply.calls.tag_reader import TagCallReader
from qmlxd.reply.formats.base import FormatSpec, parser_for
from qmlxd.reply.grammar.tag_calls import InvokeCallGrammar

_START = "<minimax:tool_call>"
_END = "</minimax:tool_call>"


class MiniMaxCallReader(TagCallReader):
    """Takes a name in either kind of quotes or in none, as MiniMax's own parser does."""

    block = regex.compile(_START)
    block_end = regex.compile(_END)
    call = regex.compile(r"""<invoke name=["']?(?P<name>[^"'<>\n]{1,256})["']?>""")
    call_end = regex.compile("</invoke>")
    parameter = regex.compile(r"""<parameter name=(["']?)(?P<key>[^<>\n]{1,256})\1>""")
    value_end = regex.compile("</parameter>")
    other_opener = regex.compile("<parameter(?: [^<>]{0,256})?(?<!/)>")


class MiniMaxTemplateAdapter(TemplateAdapter):
    """MiniMax's template always opens a think block, and shows none for a reply with no reasoning."""

    sampling = Sampling(temperature=1.0, top_p=0.95, top_k=40)

    def render(self, apply: ApplyTemplate, messages: list[Json], tools: list[Json] | None, options: Json) -> str:
        if options.get("enable_thinking") is False and options.get("preserve_thinking") is True:
            messages = [self._with_a_think_block(message) for message in messages]
        return apply(messages, tools)

    def _with_a_think_block(self, message: Json) -> Json:
        """Give a reply the empty think block that it was generated with."""
        if message["role"] == "assistant" and not message.get("reasoning_content"):
            return message | {"reasoning_content": INVISIBLE}
        return message


def _markers(template: str, added_tokens: Collection[str]) -> OutputFormat:
    return OutputFormat(before_think_end="\n", after_think_end="\n\n", call_start=_START, call_end=_END)


FORMAT = FormatSpec(
    name="minimax",
    in_template=lambda template: _START in template,
    markers=_markers,
    parser=parser_for(MiniMaxCallReader),
    grammar=InvokeCallGrammar,
    template_adapter=MiniMaxTemplateAdapter,
    mlx_lm_parsers=("minimax_m2",),
)

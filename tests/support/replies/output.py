"""Runs a reply's text through the output processor, with no model."""

from qmlxd.core.events import merged
from qmlxd.core.request import Tool
from qmlxd.reply.formats.registry import detect
from qmlxd.reply.parser import StreamParser
from qmlxd.reply.processor import OutputProcessor, SpecialTokens

QWEN, HERMES, MISTRAL = (detect("", ["</think>"], parser) for parser in ("qwen3_coder", "json_tools", "mistral"))
TYPES = {
    "text": {"type": "string"},
    "flag": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    "count": {"$ref": "#/$defs/count"},
    "items": {"type": ["array", "null"]},
    "maybe": {"type": ["string", "null"]},
    "loop": {"$ref": "#/$defs/loop"},
}
TOOLS = [
    Tool("read", "", {"properties": TYPES, "$defs": {"count": {"type": "integer"}, "loop": {"$ref": "#/$defs/loop"}}})
]


def bare(**values):
    return (
        "<function=read>\n"
        + "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
        + "</function>"
    )


def call(**values):
    return f"<tool_call>\n{bare(**values)}\n</tool_call>"


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=read>", "</function>", "</parameter>"),
    *("<parameter=text>", "<parameter=count>", "<parameter=maybe>", call(text="a"), bare(count=1)),
    "<tool_call>\n<function=read>\n<parameter=text>\n",
    "\n</parameter>\n</function>\n</tool_call>",
    '{"name": "read", "arguments": {}}',
    *("\n", "\n\n", " ", "<", ">", "```", "`", '"', "\\", "é🙂", "word", "12", "ST", "OP"),
]


def run_reply(pieces, output_format=QWEN, cut=False, **options):
    """Through the byte decoder too: each piece is one token."""
    special_tokens = SpecialTokens(output_format, pieces.__getitem__)
    parser = StreamParser(output_format, TOOLS, ["STOP", "d\n"], **options)
    reply = OutputProcessor(special_tokens, parser, 10**6, None, None, False, loop_guard=False)  # no token repeats
    events = []
    for token in range(len(pieces)):
        events += reply.add(token, False) if not reply.finish else []
    return merged(events + (reply._end(cut) if not reply.finish else [])), reply

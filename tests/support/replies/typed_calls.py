"""Tools with typed arguments, their calls in each syntax, and grammars over single bytes."""

import json

import llguidance

from qmlxd.core.events import merged
from qmlxd.core.request import Tool
from qmlxd.reply.formats.registry import detect
from qmlxd.reply.grammar.matcher import GrammarCompiler
from qmlxd.reply.parser import StreamParser
from tests.support.replies.output import QWEN
from tests.support.replies.qwen_calls import spelt

GLM, MINIMAX = (detect("", [], parser) for parser in ("glm47", "minimax_m2"))
TEXT, WHOLE, FLAG, NULL, OBJECT = ({"type": kind} for kind in ("string", "integer", "boolean", "null", "object"))


def branch(kind, value):
    return {"type": "object", "properties": {"kind": {"const": kind}, "value": value}, "required": ["kind", "value"]}


WAIT, SAY = branch("wait", WHOLE), branch("say", TEXT)


def in_glm(arguments):
    pairs = [f"<arg_key>{key}</arg_key>\n<arg_value>{spelt(value)}</arg_value>" for key, value in arguments.items()]
    return f"<tool_call>read{''.join(pairs)}</tool_call>"


def in_json(arguments):
    return f"<tool_call>\n{json.dumps({'name': 'read', 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def arguments_text(schema, pieces, output_format=QWEN, strict=False):
    parser = StreamParser(output_format, [Tool("read", "", schema, strict=strict)], [])
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish(cut=False)
    _, arguments = merged(events)
    return arguments.text


def shuffled(arguments, rng):
    return dict(rng.sample(list(arguments.items()), len(arguments)))


class ByteGrammarCompiler(GrammarCompiler):
    """Each byte is a token."""

    def __init__(self):
        super().__init__(None, None, 0, None)
        self._tokenizer = llguidance.LLTokenizer("byte")
        self.eos = self._tokenizer.eos_token

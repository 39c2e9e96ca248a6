"""Writes replies as each family's template does, and runs them through the parser and the grammars with no model."""

import json
import random
from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import pytest

from qmlxd.core.events import Arguments, CallStart, Reasoning, Text, merged
from qmlxd.core.request import Request, Tool, ToolChoice
from qmlxd.prompt.tokenizer import Tokenizer
from qmlxd.reply.grammar.constraint import constraint_of
from qmlxd.reply.grammar.matcher import GrammarCompiler
from qmlxd.reply.grammar.strict import StrictCalls
from qmlxd.reply.parser import StreamParser
from qmlxd.reply.processor import OutputProcessor, SpecialTokens
from tests.support.replies import parrots
from tests.support.replies.judge import write_cached

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
EDIT = Tool("edit", "", {"properties": {"path": TEXT, "old": TEXT, "line": WHOLE}, "required": ["path"]})
NOW = Tool("now", "", {"type": "object", "properties": {}})
TOOLS = [EDIT, NOW]
DSML = "\uff5cDSML\uff5c"
NEXT_MESSAGE = "<|end|><|start|>assistant"


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def bare(value):
    return value if isinstance(value, str) else dumps(value)


def in_hermes(calls):
    return "\n".join(f"<tool_call>\n{dumps({'name': name, 'arguments': each})}\n</tool_call>" for name, each in calls)


def in_qwen_xml(calls):
    text = ""
    for name, arguments in calls:
        tags = "".join(f"<parameter={key}>\n{bare(value)}\n</parameter>\n" for key, value in arguments.items())
        text += f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>\n"
    return text


def in_harmony(calls):
    header = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"
    return NEXT_MESSAGE.join(header.format(name) + dumps(arguments) for name, arguments in calls)


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumps(value)


def in_gemma(calls):
    return "".join(f"<|tool_call>call:{name}{gemma_value(arguments)}<tool_call|>" for name, arguments in calls)


def in_glm(calls, gap=""):
    blocks = []
    for name, arguments in calls:
        tags = [f"<arg_key>{k}</arg_key>{gap}<arg_value>{bare(v)}</arg_value>{gap}" for k, v in arguments.items()]
        blocks.append(f"<tool_call>{name}{gap}{''.join(tags)}</tool_call>")
    return gap.join(blocks)


def invokes(calls, prefix="", attribute=lambda value: ""):
    text = ""
    for name, arguments in calls:
        text += f'<{prefix}invoke name="{name}">\n'
        for key, value in arguments.items():
            text += f'<{prefix}parameter name="{key}"{attribute(value)}>{bare(value)}</{prefix}parameter>\n'
        text += f"</{prefix}invoke>\n"
    return text


def in_minimax(calls):
    return f"<minimax:tool_call>\n{invokes(calls)}</minimax:tool_call>"


def in_dsml(calls, block="tool_calls", prefix=DSML):
    body = invokes(calls, prefix, lambda value: f' string="{dumps(isinstance(value, str))}"')
    return f"<{prefix}{block}>\n{body}</{prefix}{block}>"


def in_mistral(calls):
    return "".join(f"[TOOL_CALLS]{name}[ARGS]{dumps(arguments)}" for name, arguments in calls)


def in_lfm(calls, spell=repr):
    listed = [f"{name}({', '.join(f'{k}={spell(v)}' for k, v in arguments.items())})" for name, arguments in calls]
    return f"<|tool_call_start|>[{', '.join(listed)}]<|tool_call_end|>"


# By family: its calls, its thought as the reply has it, and what precedes its text.
REPLIES = {
    "qwen3": (in_hermes, "<think>\n{}\n</think>\n\n", ""),
    "gpt-oss": (in_harmony, "<|channel|>analysis<|message|>{}" + NEXT_MESSAGE, "<|channel|>final<|message|>"),
    "gemma4": (in_gemma, "<|channel>thought\n{}\n<channel|>", ""),
    "glm4.6": (lambda calls: in_glm(calls, "\n"), "\n<think>{}</think>\n", ""),
    "glm4.7": (in_glm, "{}</think>", ""),
    "glm5.2": (in_glm, "{}</think>", ""),
    "minimax-m2": (in_minimax, "{}\n</think>\n\n", ""),
    "nemotron3": (in_qwen_xml, "{}\n</think>\n", ""),
    "deepseek3.2": (lambda calls: "\n\n" + in_dsml(calls, "function_calls"), "{}</think>", ""),
    "deepseek4": (lambda calls: "\n\n" + in_dsml(calls), "{}</think>", ""),
    "devstral": (in_mistral, "", ""),
    "ministral-reasoning": (in_mistral, "[THINK]{}[/THINK]", ""),
    "lfm2.5": (in_lfm, "", ""),
}
# One family for each reader and grammar.
DISTINCT = ["qwen3", "gpt-oss", "gemma4", "glm4.6", "minimax-m2", "deepseek4", "ministral-reasoning", "lfm2.5"]


class Family:
    """One family's tokenizer and output format, with the means to write its replies."""

    def __init__(self, name, bundle=None):
        self.name = name
        bundle = bundle or parrots.bundle(name)
        self.output_format = bundle.output_format
        self.calls, self._thought, self._before_text = REPLIES[name]
        self.thinks = bool(self._thought)
        self.in_reasoning = self._thought.startswith("{")
        self.tokenizer = Tokenizer(bundle.tokenizer, self.output_format)
        self._grammars = GrammarCompiler(
            bundle.tokenizer, self.tokenizer.token_bytes, len(bundle.tokenizer), self.output_format
        )
        self._special_tokens = SpecialTokens.of(self.output_format, self.encode, self.tokenizer.token_bytes)
        self.eos = parrots.FAMILIES[name]["eos"][0]

    def encode(self, text):
        return self.tokenizer.encode(text).tolist()

    def thought(self, text="Hm."):
        return self._thought.format(text)

    def open_thought(self, text):
        return self._thought.partition("{}")[0] + text

    def answer(self, text):
        return self._before_text + text

    def parser(self, tools=TOOLS, **options):
        may_think = bool(self.output_format.think_start) and not self.in_reasoning
        options = {"in_reasoning": self.in_reasoning, "may_think": may_think} | options
        return StreamParser(self.output_format, tools, [], **options)

    def read(self, text, cut=False, **options):
        """Parse a reply whole, by characters and at random cuts, which must all agree."""
        edges = sorted(random.Random(text).choices(range(len(text) + 1), k=len(text) // 6))
        ways = [[text], text, [text[start:end] for start, end in pairwise([0, *edges, len(text)])]]
        first, *others = [self.read_pieces(pieces, cut, **options) for pieces in ways]
        assert others == [first, first], text
        return first

    def read_pieces(self, pieces, cut=False, **options):
        parser = self.parser(**options)
        result = summary([event for piece in pieces for event in parser.feed(piece)] + parser.finish(cut))
        result.is_unfinished = parser.unfinished_call
        return result

    def start(self, budget=None, limit=10**6, **fields):
        """Make the output processor of a request, as the scheduler does."""
        request = Request(**{"tools": TOOLS} | fields)
        choice = request.tool_choice
        constraint = constraint_of(request, self.output_format)
        grammar = self._grammars.compile(write_cached(constraint)) if constraint else None
        strict_calls = StrictCalls(grammar, self.output_format) if grammar and not request.constrained else None
        tools = [] if choice.mode == "none" else request.tools
        parser = self.parser(tools, one_call=not choice.parallel, constrained=request.constrained)
        whole = grammar if request.constrained else None
        no_calls = choice.mode == "none"
        options = {"strict_calls": strict_calls, "allowed_tools": frozenset(choice.names)}
        options |= {"min_tokens": request.min_tokens, "ignore_eos": request.ignore_eos}
        return OutputProcessor(self._special_tokens, parser, limit, whole, budget, no_calls, **options)

    def say(self, text, **fields):
        """Offer a text's tokens and then the end of the turn. `said` stops at the first that is not allowed."""
        reply = self.start(**fields)
        return self.go_on(reply, text + self.eos)

    def go_on(self, reply, text):
        said = b""
        events = []
        for token in self.encode(text):
            if reply.finish or not allows(reply.next_constraint(), token):
                break
            events += reply.add(token, swapped=False)
            said += self.tokenizer.token_bytes(token)
        result = summary(events)
        result.said = said.decode(errors="replace")
        result.finish = reply.finish
        result.reply = reply
        return result

    def take_forced(self, reply):
        """Generate for as long as the reply forces its tokens, and return their text."""
        text = b""
        while (token := reply.next_constraint().forced) is not None:
            reply.add(token, swapped=False)
            text += self.tokenizer.token_bytes(token)
        return text.decode()


family = cache(Family)


def allows(constraint, token):
    if constraint.forced is not None:
        return token == constraint.forced
    is_masked = constraint.mask is not None and not constraint.mask[token // 8] >> token % 8 & 1
    return not is_masked and token not in constraint.banned and token not in constraint.unwanted


def summary(events):
    """Gather events. `calls` has each call's name and arguments, which stay text if they are not whole JSON."""
    result = SimpleNamespace(reasoning="", text="", calls=[])
    for event in merged(events):
        if isinstance(event, Reasoning):
            result.reasoning += event.text
        elif isinstance(event, Text):
            result.text += event.text
        elif isinstance(event, CallStart):
            name = event.name
        elif isinstance(event, Arguments):
            try:
                result.calls.append((name, json.loads(event.text)))
            except ValueError:
                result.calls.append((name, event.text))
    return result


REQUIRED = ToolChoice("required")

SAMPLE = ("edit", {"path": "a.py", "old": "    if x:\n        return 1\n", "line": 3})
SHORT = ("edit", {"path": "b"})
NO_ARGUMENTS = ("now", {})
every_family = pytest.mark.parametrize("name", REPLIES)
every_reader = pytest.mark.parametrize("name", DISTINCT)

"""Writes Qwen's calls, well-formed or not, and reads them back. It shares no code with the reader."""

import json
import random
import re
from dataclasses import dataclass, field
from itertools import pairwise

from qmlxd.core.events import Arguments, CallStart, Reasoning, Text, merged
from qmlxd.core.request import Tool
from qmlxd.reply.parser import StreamParser
from tests.support.replies.output import QWEN

PARAMETERS = {
    "cmd": {"type": "string"},
    "why": {"type": "string"},
    "steps": {"type": "array"},
    "env": {"type": "object"},
    "wait": {"type": "integer"},
}
SH = Tool("sh", "", {"type": "object", "properties": PARAMETERS})
FILLER = "Some words that go on. "
_FILLER_OR_CHARACTER = re.compile(rf"(?s){re.escape(FILLER)}|(?:word ){{5}}|.")


@dataclass
class Reading:
    calls: list = field(default_factory=list)  # (name, JSON text)
    text: str = ""
    reasoning: str = ""
    unfinished: bool = False

    @property
    def arguments(self):
        return [json.loads(text, object_pairs_hook=_without_repeats) for _, text in self.calls]


def _without_repeats(pairs):
    assert len(dict(pairs)) == len(pairs), f"a key comes twice in {pairs}"
    return dict(pairs)


def read(pieces, cut=False, **options):
    parser = StreamParser(QWEN, [SH], [], **options)
    events = [event for piece in pieces for event in parser.feed(piece)]
    events += parser.finish(cut)
    reading = Reading(unfinished=parser.unfinished_call)
    for event in merged(events):
        match event:
            case CallStart(name):
                reading.calls.append((name, ""))
            case Arguments(text):
                reading.calls[-1] = (reading.calls[-1][0], text)
            case Text(text):
                reading.text += text
            case Reasoning(text):
                reading.reasoning += text
    return reading


def read_every_way(text, seed=0, **options):
    """Read text whole, at random cuts, and a character at a time but for runs of filler. All must agree."""
    rng = random.Random(seed)
    cuts = sorted(rng.choices(range(len(text) + 1), k=min(len(text) // 6, 100)))
    pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    whole = read([text], **options)
    assert read(pieces, **options) == whole, text
    assert read(_FILLER_OR_CHARACTER.findall(text), **options) == whole, text
    return whole


def spelt(value):
    return value if isinstance(value, str) else json.dumps(value)


def sound_function(arguments):
    blocks = [f"<parameter={key}>\n{spelt(value)}\n</parameter>\n" for key, value in arguments.items()]
    return f"<function=sh>\n{''.join(blocks)}</function>"


def sound_call(arguments):
    return f"<tool_call>\n{sound_function(arguments)}\n</tool_call>"


# Values

PLAIN_TEXTS = [
    *("ls", "", "007", "null", "    if x:\n", "\n\n", 'say "hi" \\ é🙂', "a < b > c", "{}", '"[\\"a\\"]"'),
    *("<div>\n<p>x</p>\n</div>", "one\ntwo\n", "word " * 120),
]
MENTIONS = [
    *("a</parameter>b", "say </tool_call> to end", "an inline <parameter=why> tag", "a </function> b"),
    *("x\n</parameter>\ny", "x\n</tool_call>\ny", "x\n</function>\ny", "x\n</parameter>\n</function>\ny"),
    *("the <tool_call> tag", "a</parameter><parameter=zzz>b", "  <parameter=why>\nis indented"),
    '<parameter name="why">\n  <value>1</value>\n</parameter>\n<other/>',
]
EXAMPLES = [
    sound_call({"cmd": "inner"}),
    sound_call({"why": "inner", "steps": [1], "cmd": "x"}),
    sound_function({"cmd": "inner", "why": "bare"}),
    sound_call({"cmd": sound_call({"why": "twice over"})}),
    '<tool_call>\n{"name": "sh", "arguments": {"cmd": "inner"}}\n</tool_call>',
    "<function=sh>\n<parameter=cmd>\nls\n<parameter=why>\na quoted slip\n</parameter>\n</function>",
]
OTHER_VALUES = {
    "steps": [["a"], [], ["</parameter>", {"b": None}], ['"q"', "</tool_call>"]],
    "env": [{}, {"A": "1"}, {"deep": {"tag": "</function>"}}],
    "wait": [0, 12, -3],
}


def plain_text(rng):
    return rng.choice(PLAIN_TEXTS)


def quoting_text(rng):
    """Prose that mentions tags and shows whole calls."""
    lines = rng.choices([*MENTIONS, *EXAMPLES, "and so on", "word " * 90], k=rng.randint(1, 4))
    return "\n".join(lines)


def some_arguments(rng, text):
    keys = rng.sample(list(PARAMETERS), rng.randint(0, 4))
    return {key: rng.choice(OTHER_VALUES[key]) if key in OTHER_VALUES else text(rng) for key in keys}


# Mistakes

OPENING_TAGS = ["<{}={}", '<{}="{}">', "<{}='{}'>", "<{} = {} >", '<{}="{}"', "< {}={}>", "<{}={}> "]
PARAMETER_ENDS = [
    *("", "\n</parameter>\n</parameter>", "\n</parameter></parameter>", "\n</parameter>\n</parameter>\n</parameter>"),
    *("\n</parameter", "\n</ parameter >", "\n</parameter>\n</stray>", "\n</param>"),
]
CALL_ENDS = [
    *("</tool_call>", "</function>", "</function>\n</function>\n</function_invocation>\n</tool_call>"),
    *("</function>\n</tool_call>\n</tool_call>", "</function>\n</tool_call>\n</function>", "</function\n</tool_call>"),
    *("</function>\n</invoke>\n</stray>\n</tool_call>", "</function></tool_call>", "</function_call>\n</tool_call>"),
]
CALL_STARTS = ["<tool_call>", "<tool_call>\n<tool_call>\n", "<tool_call>\n\n"]


class Damage:
    """Makes each mistake that it can with some chance, and counts them."""

    def __init__(self, rng, chance):
        self.mistakes = 0
        self._rng = rng
        self._chance = chance

    def call(self, arguments):
        start = self._either("<tool_call>\n", CALL_STARTS)
        if self._errs(rarer=2):
            return f"{start}{self._json(arguments)}\n</tool_call>"
        head = self._opening_tag("function", "sh")
        blocks = self._parameters(arguments)
        end = self._either("</function>\n</tool_call>", CALL_ENDS)
        text = "\n".join([start + head, *blocks, end])
        has_lines = any("\n" in spelt(value) for value in arguments.values())
        if not has_lines and self._errs(rarer=2):
            return text.replace("\n", "\r\n")
        return text

    def _parameters(self, arguments):
        blocks = []
        given = []
        for key, value in arguments.items():
            text = spelt(value)
            if not isinstance(value, str) and self._errs():
                text = json.dumps(text)
            given.append((key, text))
            end = self._either("\n</parameter>", PARAMETER_ENDS)
            blocks.append(f"{self._opening_tag('parameter', key)}\n{text}{end}")
            if end and self._errs():  # with no closing tag before it, a repeat is text
                key, text = self._rng.choice(given)
                end = self._either("\n</parameter>", PARAMETER_ENDS)
                blocks.append(f"{self._opening_tag('parameter', key)}\n{text}{end}")
        return blocks

    def _json(self, arguments):
        key = self._rng.choice(["arguments", "parameters"])
        inner = self._rng.choice([arguments, json.dumps(arguments)])
        call = json.dumps({"name": "sh", key: inner}, indent=self._rng.choice([None, 2]))
        forms = [call, call, f"<function=sh>\n{call}\n</function>", f"<function=sh>{json.dumps(arguments)}</function>"]
        return self._rng.choice(forms)

    def _opening_tag(self, tag, name):
        return self._either("<{}={}>", OPENING_TAGS).format(tag, name)

    def _either(self, sound, mistakes):
        return self._rng.choice(mistakes) if self._errs() else sound

    def _errs(self, rarer=1):
        mistakes = self._rng.random() < self._chance / rarer
        self.mistakes += mistakes
        return mistakes

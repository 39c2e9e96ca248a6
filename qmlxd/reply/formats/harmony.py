"""Harmony, gpt-oss's format. A reply is a row of messages, and each one's header says what it is.

    <|channel|>analysis<|message|>REASONING<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{"KEY": "VALUE"}<|call|>
    <|start|>assistant<|channel|>final<|message|>ANSWER<|return|>

The recipient may stand before the channel. It makes a call on any channel, because gpt-oss sends many of its calls on
`analysis` (Dynamo pull request 10366). Commentary with no recipient is meant for the user.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import regex

from qmlxd.core.events import Part
from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.formats.template_adapter import ApplyTemplate, TemplateAdapter, without
from qmlxd.core.request import Json
from qmlxd.reply.calls.base import CallReader, NoOpening, SkipResult
from qmlxd.reply.calls.literal_reader import OPEN_BRACE, LiteralCallReader
from qmlxd.reply.calls.matching import GAP, Pattern, is_cut_in, match_start
from qmlxd.reply.calls.reader import ReaderOptions, Steps
from qmlxd.reply.calls.tool_parser import StreamingToolParser
from qmlxd.reply.formats.base import FormatSpec
from qmlxd.reply.grammar.call_grammar import literal
from qmlxd.reply.grammar.json_calls import JsonArgumentsGrammar
from qmlxd.reply.text_buffer import CUT, END, TextBuffer
from qmlxd.util.basic_schema import basic_tool

_NEXT_MESSAGE = "<|end|><|start|>assistant"
# A header may hold junk or a second channel, and may end with no message (llama.cpp issue 27720).
_HEADER = regex.compile(r"(?s)(?:<\|start\|>|<\|channel\|>| to=).{0,256}?(?:<\|message\|>|(?=<\|end\|>))")
_LONE_TOKEN = regex.compile(
    r"<\|(?:end|message|constrain)\|>|<\|start\|>(?:assistant)?|<\|channel\|>(?:analysis|commentary|final)?"
)
_CHANNEL = regex.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = regex.compile(r"\sto=(?!assistant\b)(?:functions\.)?([^\s<]+)")
_ARGUMENTS = regex.compile(rf"{GAP}(?=[{{{END}{CUT}])")
_CONTENT_TYPE = r'(" "? "<|constrain|>json" | " json" | " code")?'


class _Recipient(NamedTuple):
    name: str
    position: int  # of its message in the reply


class HarmonyCallReader(LiteralCallReader):
    """Reads the body of a message to a tool."""

    def __init__(self, buffer: TextBuffer, options: ReaderOptions, name: str) -> None:
        super().__init__(buffer, options)
        self._name = name

    @classmethod
    def opener(cls, output_format: OutputFormat) -> Pattern:
        return _HEADER

    def read(self) -> Steps[None]:
        if (yield from self.accept(OPEN_BRACE)):
            yield from self.read_call(self._name)
        else:  # the message is empty
            self.start_call(self._name)
            self.end_call()


@dataclass
class HarmonyToolParser(StreamingToolParser):
    """Reads each header, and opens a call after one that names a recipient. A body that is no JSON stays text."""

    reader: type[HarmonyCallReader] = HarmonyCallReader
    _in_header: bool = False
    _call: _Recipient | None = None

    @property
    def may_open_call(self) -> bool:
        return self._in_header

    def skip_markup(self, text: str, out: list[Part]) -> SkipResult:
        if self._is_call_due:
            return SkipResult.NO_MORE
        in_body = self.emitter.in_reasoning or self.emitter.has_text
        if not text.startswith("<") and in_body:
            return SkipResult.NO_MORE
        header = match_start(_HEADER, text)
        self._in_header = header is NoOpening.NOT_YET
        if header is NoOpening.NOT_YET:
            return SkipResult.NOT_YET
        if header is NoOpening.NOT_HERE:
            return self._skip_lone_token(text)
        return self._skip_header(header[0], text[header.end() :], out)

    def _skip_header(self, header: str, rest: str, out: list[Part]) -> SkipResult:
        recipient = _RECIPIENT.search(header) if self.tools else None
        arguments = match_start(_ARGUMENTS, rest) if recipient else NoOpening.NOT_HERE
        if arguments is NoOpening.NOT_YET:
            self._in_header = True
            return SkipResult.NOT_YET
        self.buffer.take(len(header))
        if recipient and arguments is not NoOpening.NOT_HERE:
            self._call = _Recipient(recipient[1], self.buffer.position)
            self.emitter.switch(False, out)
        else:
            channel = _CHANNEL.search(header)
            if not self.emitter.in_reasoning:
                self.emitter.end_block(out)
            self.emitter.switch(bool(channel and channel[1] == "analysis"), out)
        return SkipResult.SKIPPED_ONE

    def _skip_lone_token(self, text: str) -> SkipResult:
        if is_cut_in(_HEADER, text):
            self.buffer.take(len(text) - 1)
            return SkipResult.SKIPPED_ONE
        token = match_start(_LONE_TOKEN, text)
        if isinstance(token, NoOpening):
            return SkipResult.NOT_YET if token is NoOpening.NOT_YET else SkipResult.NO_MORE
        self.buffer.take(token.end())
        return SkipResult.SKIPPED_ONE

    @property
    def _is_call_due(self) -> bool:
        return self._call is not None and self._call.position == self.buffer.position

    def open_call(self, text: str) -> CallReader | NoOpening:
        if not (self._call and self._is_call_due):
            return NoOpening.NOT_HERE
        name = self._call.name
        self._call = None
        return self.reader(self.buffer, self.reader_options(), name)


class HarmonyCallGrammar(JsonArgumentsGrammar):
    """Writes each message from its header on. `<|call|>` ends the turn, so only `<|end|>` can part two calls."""

    answer_start = '"<|channel|>final" (" "? "<|constrain|>" /json|JSON/)? "<|message|>"'
    separator = literal(_NEXT_MESSAGE)

    def call_opening(self, name: str) -> str:
        recipient = literal(f" to=functions.{name}")
        channel = '("<|channel|>commentary" | "<|channel|>analysis")'
        return f'({recipient} {channel} | {channel} {recipient}) {_CONTENT_TYPE} "<|message|>"'

    def opening(self, name: str) -> str:
        rest = r"/(( |<\|channel\|>|<\|constrain\|>)[a-zA-Z]{0,16}){0,6}/"
        return f'{literal(f"to=functions.{name}")} {rest} "<|message|>"'

    def any_opening(self, names: list[str]) -> str:
        return rf'"to=functions." ({" | ".join(map(literal, names))}) /[\s<]/'

    def call_sign(self) -> str:
        return '"to="'

    def trigger(self) -> str:
        return "to="


class HarmonyTemplateAdapter(TemplateAdapter):
    """gpt-oss's template reads `thinking`, takes no text beside it in a call, and writes schemas as TypeScript."""

    renders_by_reply = True
    markers_stay_tokens = False
    _PREAMBLE = "<|end|><|start|>assistant<|channel|>commentary<|message|>"

    def render(self, apply: ApplyTemplate, messages: list[Json], tools: list[Json] | None, options: Json) -> str:
        basic_tools = [basic_tool(tool, nests=False) for tool in tools or []]
        return apply([self._message(message) for message in messages], basic_tools)

    def _message(self, message: Json) -> Json:
        """Keep reasoning only beside a call.

        An answer is computed again in any case, since its `<|return|>` comes back as `<|end|>`.
        """
        reasoning = message.get("reasoning_content")
        message = without(message, "reasoning_content")
        if not reasoning or "tool_calls" not in message:
            return message
        if message["content"]:  # Harmony has that text in a message of its own
            return message | {"thinking": reasoning + self._PREAMBLE + message["content"], "content": ""}
        return message | {"thinking": reasoning}


def _markers(template: str, added_tokens: Collection[str]) -> OutputFormat:
    return OutputFormat(
        turn_ends=("<|call|>", "<|return|>"),
        think_start="<|channel|>analysis<|message|>",
        think_end=_NEXT_MESSAGE,
        answer_start="<|channel|>final<|message|>",
        call_signs=("<|channel|>commentary to", "<|channel|>analysis to", "<|start|>assistant to"),
        other_markup=("<|constrain|>",),
    )


FORMAT = FormatSpec(
    name="harmony",
    in_template=lambda template: "<|channel|>" in template and "<|message|>" in template,
    markers=_markers,
    parser=HarmonyToolParser,
    grammar=HarmonyCallGrammar,
    template_adapter=HarmonyTemplateAdapter,
)

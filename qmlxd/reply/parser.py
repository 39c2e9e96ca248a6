"""Splits generated text into reasoning, answer and tool-call events. The worker's thread runs it.

However the text is cut into pieces, the events are the same. What a call looks like is left to `formats/`.

In every format:

- A value may quote tags or whole calls. The stream pauses while the reading is in doubt.
- A call in the reasoning or in a code fence counts only if it names a declared tool, and nothing but calls follows it.
- Long strings within an array or an object stream too, unless their typing is in doubt. If that value then proves
  malformed, its key comes a second time, and the last value counts.
- Unreadable arguments arrive as `{}`, or fail the request if the tool would run on its defaults.
- A newline parts the texts before and after a call, where their words would touch.
"""

from enum import Enum, auto

import regex

from qmlxd.core.events import Part
from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.request import Tool
from qmlxd.reply.calls.base import CallReader, NoOpening, ParseOutcome, SkipResult
from qmlxd.reply.formats.registry import parser_of
from qmlxd.reply.text_buffer import CUT, END, TextBuffer
from qmlxd.reply.text_emitter import TextEmitter


class ParserState(Enum):
    """What the parser is reading."""

    MAY_THINK = auto()  # the model may still open a think block
    TEXT = auto()
    CALL = auto()
    AFTER_CALL = auto()


class StreamParser:
    """Reads one reply incrementally, and holds back only text that may yet become a marker or a stop string."""

    _reader: CallReader  # in CALL

    def __init__(
        self,
        output_format: OutputFormat,
        tools: list[Tool],
        stops: list[str],
        *,
        in_reasoning: bool = False,
        may_think: bool = False,
        continued: bool = False,
        raw: bool = False,
        one_call: bool = False,
        constrained: bool = False,
    ) -> None:
        """`continued` means that the prompt ends inside the text, and `constrained` that a grammar holds the answer.

        A `raw` completion keeps its markup.
        """
        self.num_calls = 0
        self.unfinished_call = False
        self._dropped_a_call = False
        self.may_call = bool(tools)
        self._output_format = output_format
        self._raw = raw
        self._constrained = constrained
        self._one_call = one_call
        self._state = ParserState.MAY_THINK if may_think else ParserState.TEXT
        self._buffer = TextBuffer()
        self._emitter = TextEmitter(stops, in_reasoning, continued)
        self._leading_space: list[str] = []  # before a think block that may never come
        by_name = {tool.name: tool for tool in tools}
        self._tool_parser = parser_of(output_format.name)(
            output_format, by_name, self._buffer, self._emitter, one_call, constrained
        )
        first_characters = regex.escape(self._tool_parser.first_characters + output_format.think_end[:1])
        self._marker_start = regex.compile(f"[{first_characters}{END}{CUT}]")

    @property
    def in_reasoning(self) -> bool:
        return self._emitter.in_reasoning

    @property
    def may_think(self) -> bool:
        return self._state is ParserState.MAY_THINK

    @property
    def in_call(self) -> bool:
        return self._state is ParserState.CALL and not self._reader.is_tentative

    @property
    def may_open_call(self) -> bool:
        """Whether a call that opened here could be a real one: it is not quoted, nor inside another call."""
        if self._state is ParserState.AFTER_CALL:
            return True
        return self._reader.may_have_ended if self.in_call else self._tool_parser.may_open_call

    @property
    def stop(self) -> str | None:
        """The stop string that has matched, if any has."""
        return self._emitter.stops.matched

    @property
    def done(self) -> bool:
        """Whether the reply should end: a stop string matched, or more follows the one call that was allowed.

        Until then the model may end its turn itself, so that the next prompt can hold the same tokens.
        """
        return self.stop is not None or self._dropped_a_call or bool(self._after_the_one_call())

    @property
    def dropped_text(self) -> bool:
        """Whether the model wrote more after the one call that was allowed."""
        return self._dropped_a_call or bool(self._after_the_one_call().rstrip(END + CUT))

    def _after_the_one_call(self) -> str:
        return self._buffer.peek().strip() if self._one_call and self.num_calls else ""

    def watch_for_stops(self, is_active: bool) -> None:
        """Say whether stop strings count in the text that follows."""
        self._emitter.stops.is_active = is_active

    def forbid_thinking(self) -> None:
        """Drop any thought that the model opens from now on."""
        self._emitter.may_think = False

    def would_end_in_calls(self) -> bool:
        """Whether ending the turn here would make real calls of tentative ones."""
        return self._state is ParserState.CALL and self._reader.would_end_in_calls()

    def feed(self, text: str) -> list[Part]:
        """Add text, and return the events that it settles."""
        out: list[Part] = []
        self._buffer.add(text)
        progress = True
        while progress and self._buffer.peek() and not self.done:
            progress = self._step(out)
        return out

    def finish(self, cut: bool) -> list[Part]:
        """End the reply, and return what was held back. `cut` means that a limit ended it."""
        return self.feed(CUT if cut else END)

    def _step(self, out: list[Part]) -> bool:
        """Read a little. Like each of the methods that it calls, return False when more text is needed."""
        match self._state:
            case ParserState.MAY_THINK:
                return self._look_for_think_block()
            case ParserState.TEXT:
                return self._in_text(out)
            case ParserState.CALL:
                return self._in_call(out)
            case ParserState.AFTER_CALL:
                return self._after_call()

    def _look_for_think_block(self) -> bool:
        text = self._buffer.peek()
        think_start = self._output_format.think_start
        space = len(text) - len(text.lstrip())
        if space:
            self._leading_space.append(self._buffer.take(space))
            return True
        if text.startswith(think_start):
            self._buffer.take(len(think_start))
            self._emitter.in_reasoning = True
        elif think_start.startswith(text):
            return False
        else:
            self._buffer.put_back("".join(self._leading_space))
        self._state = ParserState.TEXT
        return True

    def _in_text(self, out: list[Part]) -> bool:
        text = self._buffer.peek()
        think_end = self._output_format.think_end
        if self.in_reasoning and think_end and text.startswith(think_end):
            self._buffer.take(len(think_end))
            self._end_text(out)
            return True
        if self.in_reasoning and think_end.startswith(text):
            return False
        half_marker = text.removesuffix(CUT)
        if self.in_reasoning and len(half_marker) > 1 and think_end.startswith(half_marker):
            self._buffer.take(len(half_marker))
            return True

        # A grammar starts only after the think block's own end, and its JSON may hold any marker in a string.
        is_plain = self._constrained and (self.in_reasoning or self._emitter.has_text)
        if not (is_plain or self._raw or text[0] in (END, CUT)):
            markup = self._tool_parser.skip_markup(text, out)
            if markup is not SkipResult.NO_MORE:
                return markup is SkipResult.SKIPPED_ONE

        opened = self._tool_parser.open_call(text) if self.may_call and not is_plain else NoOpening.NOT_HERE
        if opened is NoOpening.NOT_YET:
            return False
        if opened is NoOpening.NOT_HERE and text[0] in (END, CUT):
            self._buffer.take(1)
            self._emitter.end_reply(out)
        elif opened is NoOpening.NOT_HERE:
            marker = self._marker_start.search(text)
            self._add_text(max(marker.start(), 1) if marker else len(text), out)
        else:
            self._reader = opened
            self._state = ParserState.CALL
            self._send_call(out)
        return True

    def _end_text(self, out: list[Part]) -> None:
        """End the think block, or the answer's text before a call."""
        self._emitter.end_block(out)
        self._emitter.in_reasoning = False

    def _in_call(self, out: list[Part]) -> bool:
        reader = self._reader
        progress = reader.step()
        self._send_call(out)
        if reader.outcome is ParseOutcome.NO_CALL:
            self._add_text(1, out)
            self._state = ParserState.TEXT
        elif reader.outcome is not ParseOutcome.READING:
            if reader.outcome is ParseOutcome.WHOLE:
                self.num_calls += reader.num_calls
            self._dropped_a_call = reader.dropped_text
            self.unfinished_call = reader.outcome is ParseOutcome.CUT_SHORT
            self._state = ParserState.AFTER_CALL
        return progress

    def _send_call(self, out: list[Part]) -> None:
        if self._reader.parts:
            self._end_text(out)
            out += self._reader.parts
            self._reader.parts.clear()

    def _after_call(self) -> bool:
        skipped = self._tool_parser.skip_leftover(self._buffer)
        if skipped is SkipResult.NO_MORE:
            self._state = ParserState.TEXT
        return skipped is not SkipResult.NOT_YET

    def _add_text(self, length: int, out: list[Part]) -> None:
        self._emitter.add(self._buffer.take(length), out)

"""Finds the calls and the other markup in a reply, for the formats whose readers build on `reader.py`."""

from dataclasses import dataclass
from functools import cached_property

import regex

from qmlxd.core.events import Part
from qmlxd.reply.calls.base import CallReader, NoOpening, SkipResult, ToolParser
from qmlxd.reply.calls.matching import GAP, Pattern, exactly, first_characters_of, is_cut_in, match_start
from qmlxd.reply.calls.reader import ReaderOptions, StreamingCallReader
from qmlxd.reply.calls.tentative import TentativeParse
from qmlxd.reply.text_buffer import CUT, END, TextBuffer


@dataclass
class StreamingToolParser(ToolParser):
    """Opens a reader wherever its opener stands. In the think block or in quotes, it reads tentatively."""

    reader: type[StreamingCallReader]
    _last_tentative: TentativeParse | None = None

    @cached_property
    def _opener(self) -> Pattern:
        return self.reader.opener(self.output_format)

    @cached_property
    def _switches(self) -> list[tuple[Pattern, bool]]:
        return [(regex.compile(text, regex.DOTALL), thinks) for text, thinks in self.output_format.switches]

    @cached_property
    def _think_start(self) -> Pattern:
        return exactly(self.output_format.think_start)

    @cached_property
    def _leftover(self) -> Pattern:
        """White space, a closing tag too many, or a start marker that ends the turn."""
        start = regex.escape(self.output_format.call_start)
        end = exactly(self.output_format.call_end).pattern
        return regex.compile(rf"\s|{end}|</[^<>\n]{{1,64}}>|{start}{GAP}(?={END})")

    @property
    def first_characters(self) -> str:
        patterns = (self._opener, *(pattern for pattern, _ in self._switches), self._think_start)
        return first_characters_of(patterns, tuple(self.output_format.markers))

    @property
    def may_open_call(self) -> bool:
        """Whether a strict tool's grammar may start here: in the think block, where a tentative call may have ended."""
        tentative = self._last_tentative
        return self.emitter.in_reasoning and tentative is not None and tentative.may_have_ended

    def skip_markup(self, text: str, out: list[Part]) -> SkipResult:
        for pattern, is_reasoning in self._switches_here():
            found = match_start(pattern, text)
            if found is NoOpening.NOT_YET:
                return SkipResult.NOT_YET
            if is_cut_in(pattern, text):
                self.buffer.take(len(text) - 1)
                return SkipResult.SKIPPED_ONE
            if found is not NoOpening.NOT_HERE and found[0]:
                self.buffer.take(found.end())
                self.emitter.switch(is_reasoning, out)
                return SkipResult.SKIPPED_ONE
        return SkipResult.NO_MORE

    def _switches_here(self) -> list[tuple[Pattern, bool]]:
        """List the markup that counts here. Within text a think marker is a word, but before it a thought may open."""
        if self.emitter.is_dropping:
            return [*self._switches, (exactly(self.output_format.think_end), False)]
        if self.emitter.in_reasoning or self.emitter.has_text:
            return self._switches
        return [*self._switches, (self._think_start, True)]

    def open_call(self, text: str) -> CallReader | NoOpening:
        found = match_start(self._opener, text)
        if isinstance(found, NoOpening) and (text == CUT or not is_cut_in(self._opener, text)):
            return found
        if not (self.emitter.in_reasoning or self.emitter.in_example):
            return self.reader(self.buffer, self.reader_options())
        if self._last_tentative and self.buffer.position < self._last_tentative.rejected_until:
            return NoOpening.NOT_HERE  # trying the same text again would take quadratic time
        self._last_tentative = TentativeParse(self, self._tentative_reader)
        return self._last_tentative

    def reader_options(self) -> ReaderOptions:
        return ReaderOptions(self.output_format, self.tools, self.one_call, self.constrained)

    def _tentative_reader(self, buffer: TextBuffer) -> CallReader | NoOpening:
        found = match_start(self._opener, buffer.peek())
        if isinstance(found, NoOpening):
            return found
        return self.reader(buffer, ReaderOptions(self.output_format, self.tools, declared_only=True))

    def skip_leftover(self, buffer: TextBuffer) -> SkipResult:
        found = match_start(self._leftover, buffer.peek())
        if found is NoOpening.NOT_YET:
            return SkipResult.NOT_YET
        if found is NoOpening.NOT_HERE or not found[0]:
            return SkipResult.NO_MORE
        buffer.take(found.end())
        return SkipResult.SKIPPED_ONE

"""Finds Qwen's calls in a reply, and tells a real call from one that may be an example."""

from qmlxd.core.events import Part
from qmlxd.reply.calls.base import CallReader, NoOpening, SkipResult, ToolParser
from qmlxd.reply.calls.tentative import TentativeParse
from qmlxd.reply.formats.qwen_xml.call import Qwen3XmlCallReader
from qmlxd.reply.formats.qwen_xml.openings import opening_of, skip_leftover
from qmlxd.reply.text_buffer import CUT, TextBuffer


class Qwen3XmlToolParser(ToolParser):
    """Streams a call that opens with <tool_call> in the answer, outside quotes, and reads any other tentatively."""

    _last_tentative: TentativeParse | None = None

    @property
    def first_characters(self) -> str:
        return "<"

    @property
    def may_open_call(self) -> bool:
        return not self.emitter.quoting

    def skip_markup(self, text: str, out: list[Part]) -> SkipResult:
        """Drop a call's opening that the output limit has cut."""
        may_be_call = self.tools and text.startswith(self.output_format.call_start) and not self.emitter.quoting
        if not (may_be_call and text.endswith(CUT) and opening_of(text[:-1]) is NoOpening.NOT_YET):
            return SkipResult.NO_MORE
        self.buffer.take(len(text) - 1)
        return SkipResult.SKIPPED_ONE

    def open_call(self, text: str) -> CallReader | NoOpening:
        in_reasoning = self.emitter.in_reasoning
        if not text.startswith("<"):
            return NoOpening.NOT_HERE
        opening = opening_of(text)
        if isinstance(opening, NoOpening):
            return opening
        if opening.wrapped and not in_reasoning and not self.emitter.quoting:
            return Qwen3XmlCallReader(opening, self.buffer, self.tools)

        if not opening.wrapped and not self.emitter.at_line_start:
            if len(text) == opening.length:
                return NoOpening.NOT_YET
            if text[opening.length] not in "\r\n":  # a tag in the middle of a sentence
                return NoOpening.NOT_HERE
        if self._last_tentative and self.buffer.position < self._last_tentative.rejected_until:
            return NoOpening.NOT_HERE  # trying the same text again would take quadratic time
        self._last_tentative = TentativeParse(self, self._tentative_reader)
        return self._last_tentative

    def _tentative_reader(self, buffer: TextBuffer) -> CallReader | NoOpening:
        opening = opening_of(buffer.peek())
        return opening if isinstance(opening, NoOpening) else Qwen3XmlCallReader(opening, buffer, self.tools)

    def skip_leftover(self, buffer: TextBuffer) -> SkipResult:
        return skip_leftover(buffer)

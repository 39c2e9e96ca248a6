"""Reads a call that stands where an example could, such as in the think block or in a code fence."""

from collections.abc import Callable

from qmlxd.core.events import CallStart, Part
from qmlxd.reply.arguments.writer import InvalidCallError
from qmlxd.reply.calls.base import CallReader, NoOpening, ParseOutcome, SkipResult, ToolParser
from qmlxd.reply.stopping import partial_marker_start
from qmlxd.reply.text_buffer import CUT, END, TextBuffer


class TentativeParse(CallReader):
    """Reads calls from a copy of the text, and sends them only when the reply ends.

    They count only if each names a declared tool and nothing but such calls follows to the end. A call to a strict tool
    must also fit its schema. Otherwise all the text goes back into the buffer.
    """

    is_tentative = True

    def __init__(self, parser: ToolParser, open_reader: Callable[[TextBuffer], CallReader | NoOpening]) -> None:
        """`open_reader` starts the format's reader on a buffer, if a call opens there."""
        super().__init__()
        self.rejected_until = 0  # the position in the reply up to which the text proved to be no call
        self._calls: list[Part] = []
        self._parser = parser
        self._open_reader = open_reader
        self._passed = False  # whole calls ended the think block or the turn, and count unless an answer follows
        self._buffer = parser.buffer
        self._think_end = parser.output_format.think_end if parser.emitter.in_reasoning else ""
        self._taken: list[str] = []
        self._scratch = TextBuffer()
        self._reader: CallReader | None = None

    @property
    def may_have_ended(self) -> bool:
        return self.outcome is ParseOutcome.READING and self._reader is not None and self._reader.may_have_ended

    def would_end_in_calls(self) -> bool:
        if self._passed:
            return True
        if self._buffer.peek() or self._scratch.peek():  # half a tag
            return False
        return self._reader.is_closed if self._reader else bool(self._calls)

    def step(self) -> bool:
        """Read a little. Return False when more text is needed."""
        text = self._buffer.peek()
        if not text:
            return False
        if self._passed:
            self._after_think_block(text)
        elif text in (CUT, END):
            self._read(text)
        elif self._think_end and text.startswith(self._think_end):
            self._take(len(self._think_end))
            self._read(END)
        else:
            length = _length_before(text, self._think_end)
            self._read(self._take(length))
            return length > 0
        return True

    def _take(self, length: int) -> str:
        self._taken.append(self._buffer.take(length))
        return self._taken[-1]

    def _after_think_block(self, text: str) -> None:
        space = len(text) - len(text.lstrip())
        if space:
            self._take(space)
        elif text == END:
            self._accept()
        else:
            self._fail()

    def _accept(self) -> None:
        starts = [index for index, part in enumerate(self._calls) if isinstance(part, CallStart)]
        self.dropped_text = self._parser.one_call and len(starts) > 1
        self.parts += self._calls[: starts[1]] if self.dropped_text else self._calls
        self.num_calls = 1 if self.dropped_text else len(starts)
        self.outcome = ParseOutcome.WHOLE

    def _read(self, text: str) -> None:
        self._scratch.add(text)
        progress = True
        while progress and not self._passed and self.outcome is ParseOutcome.READING:
            progress = self._in_call(self._reader) if self._reader else self._between_calls()

    def _between_calls(self) -> bool:
        if self._calls:
            skipped = self._parser.skip_leftover(self._scratch)
            if skipped is not SkipResult.NO_MORE:
                return skipped is SkipResult.SKIPPED_ONE
        if self._scratch.peek() == END and self._calls:
            self._passed = True
            return True
        opened = self._open_reader(self._scratch)
        if opened is NoOpening.NOT_HERE:
            self._fail()
        elif opened is NoOpening.NOT_YET:
            return False
        else:
            self._reader = opened
        return True

    def _in_call(self, reader: CallReader) -> bool:
        if reader.is_doubtful:
            self._fail()
        elif reader.outcome is ParseOutcome.READING:
            try:
                return reader.step()
            except InvalidCallError:
                self._fail()
        elif reader.outcome is ParseOutcome.WHOLE and reader.is_closed:
            self._calls += reader.parts
            self._reader = None
        else:
            self._fail()
        return True

    def _fail(self) -> None:
        self._buffer.put_back("".join(self._taken))
        self.rejected_until = self._buffer.position + self._scratch.position
        self.outcome = ParseOutcome.NO_CALL


def _length_before(text: str, marker: str) -> int:
    """Count the characters that surely come before both the marker, if there is one, and the end of the reply."""
    if marker and marker in text:
        return text.index(marker)
    if text.endswith((END, CUT)):
        return len(text) - 1
    return partial_marker_start(text, marker) if marker else len(text)

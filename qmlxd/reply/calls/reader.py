"""Reads calls as they are generated. A format writes its syntax as a generator, which yields when it needs more text.

A call's events are held until it is whole or has some length. Until then, one that proves malformed goes back to
being text. Later it fails the request, since what was sent cannot be taken back.
"""

from abc import abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TypeVar

from qmlxd.core.events import CallStart, Part
from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.request import Tool
from qmlxd.reply.arguments.writer import ArgumentWriter, InvalidCallError
from qmlxd.reply.calls.base import CallReader, NoOpening, ParseOutcome
from qmlxd.reply.calls.matching import Match, Pattern, exactly, is_cut_in, match_start
from qmlxd.reply.text_buffer import CUT, END, WINDOW, TextBuffer

T = TypeVar("T")
Steps = Generator[None, None, T]

_TURN_END = exactly(END)
_HELD_CHARACTERS = 32  # after a call's name


class MalformedError(Exception):
    """The text does not go on as the format's syntax says."""


class OutputLimitError(Exception):
    """The output limit fell before the reader could tell what comes next."""


class _SecondCallError(Exception):
    """Another call opens after the only one that is allowed."""


@dataclass(frozen=True)
class ReaderOptions:
    """What a reader knows of its request."""

    output_format: OutputFormat
    tools: dict[str, Tool]
    one_call: bool = False
    constrained: bool = False
    declared_only: bool = False  # a call to any other tool is malformed


class StreamingCallReader(CallReader):
    """Runs a format's `read`, and gives it the means to take text and to send calls."""

    arguments: ArgumentWriter  # of the newest call

    def __init__(self, buffer: TextBuffer, options: ReaderOptions) -> None:
        super().__init__()
        self.options = options
        self.num_calls = 0
        self.between_calls = True  # or past the tags that may have ended one
        self.after_closer = False  # and nothing else has followed
        self._buffer = buffer
        self._taken: list[str] = []  # since the last whole call
        self._tool: Tool | None = None  # while its call is open
        self._unsent: list[Part] = []
        self._held_until = 0  # a position in the reply
        self._is_held = True
        self._steps = self._run()

    @classmethod
    def opener(cls, output_format: OutputFormat) -> Pattern:
        """Build the pattern of the text at which `read` begins."""
        return exactly(output_format.call_start)

    @abstractmethod
    def read(self) -> Steps[None]:
        """Read from the opener to the end of the calls that it opens. Raises MalformedError."""

    @property
    def may_have_ended(self) -> bool:
        return self.between_calls

    @property
    def is_closed(self) -> bool:
        return self.after_closer

    @property
    def follows_grammar(self) -> bool:
        """Whether a grammar holds the open call. Its strings then end where the grammar's do."""
        return self.options.constrained or bool(self._tool and self._tool.strict)

    def step(self) -> bool:
        next(self._steps, None)
        if not self._is_held:
            self._send()
        return self.outcome is not ParseOutcome.READING

    def _run(self) -> Steps[None]:
        try:
            yield from self.read()
            if not self.num_calls:
                raise MalformedError
            self.outcome = ParseOutcome.WHOLE
        except _SecondCallError:
            self.dropped_text = True
            self.outcome = ParseOutcome.WHOLE
        except OutputLimitError:
            self.take(len(self._buffer.peek()) - 1)
            self._send()
            self.outcome = ParseOutcome.WHOLE if self.num_calls and not self._tool else ParseOutcome.CUT_SHORT
        except MalformedError:
            self.outcome = self._give_up()

    def _give_up(self) -> ParseOutcome:
        if self._tool and not self._is_held:
            if self._buffer.peek() == END:
                return ParseOutcome.CUT_SHORT
            raise InvalidCallError(self._tool.name, "has arguments that cannot be read")
        self.rewind(0)
        self._unsent.clear()
        self.after_closer = bool(self.num_calls)
        return ParseOutcome.WHOLE if self.num_calls else ParseOutcome.NO_CALL

    # Calls

    def start_call(self, name: str) -> None:
        if self.options.one_call and self.num_calls:
            raise _SecondCallError
        if self.options.declared_only and name not in self.options.tools:
            raise MalformedError
        self._tool = self.options.tools.get(name) or Tool(name)
        self._is_held = True
        self._held_until = self._buffer.position + _HELD_CHARACTERS
        self.between_calls = False
        self.after_closer = False
        self._unsent.append(CallStart(name))
        self.arguments = ArgumentWriter(self._tool, self._unsent)

    def end_call(self) -> None:
        self.arguments.close()
        self._send()
        self._tool = None
        self._taken.clear()
        self.num_calls += 1
        self.between_calls = True
        self.after_closer = True

    def _send(self) -> None:
        self.parts += self._unsent
        self._unsent.clear()

    # Text

    def take(self, length: int) -> str:
        text = self._buffer.take(length)
        if text:
            self._taken.append(text)
        if self._tool and self._buffer.position >= self._held_until:
            self._is_held = False
        return text

    @property
    def position(self) -> int:
        return self._buffer.position

    def mark(self) -> int:
        """Name this place within a call, for `rewind` and `text_since`."""
        return len(self._taken)

    def text_since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        self._buffer.put_back(self.text_since(mark))
        del self._taken[mark:]

    def look(self, pattern: Pattern) -> Steps[Match | None]:
        """Match the text that comes next, and leave it there."""
        while (found := match_start(pattern, self._buffer.peek())) is NoOpening.NOT_YET:
            yield
        if is_cut_in(pattern, self._buffer.peek()):
            raise OutputLimitError
        return None if found is NoOpening.NOT_HERE else found

    def match(self, pattern: Pattern) -> Steps[Match | None]:
        """Take the text that comes next, if it matches."""
        found = yield from self.look(pattern)
        if found:
            self.take(found.end())
        return found

    def skip_space(self) -> Steps[None]:
        while not (text := self._buffer.peek()) or text[0].isspace():
            if not self.take(len(text) - len(text.lstrip())):
                yield

    def accept(self, pattern: Pattern) -> Steps[Match | None]:
        """Skip white space, and then take the text that comes next if it matches."""
        yield from self.skip_space()
        return (yield from self.match(pattern))

    def expect(self, pattern: Pattern) -> Steps[Match]:
        """Do as `accept` does, but raise MalformedError if the text does not match."""
        found = yield from self.accept(pattern)
        if not found:
            raise MalformedError
        return found

    def at_turn_end(self) -> Steps[bool]:
        """Skip white space, and tell whether the model ends its turn there."""
        yield from self.skip_space()
        return (yield from self.look(_TURN_END)) is not None

    def take_until(
        self, pattern: Pattern, on_text: Callable[[str], None] | None = None, max_length: float = float("inf")
    ) -> Steps[Match | None]:
        """Take text up to the next match, and leave that there. Return None if the turn ends or `max_length` passes."""
        while True:
            text = self._buffer.peek()
            body = text.rstrip(END + CUT)
            found = pattern.search(body, partial=True)
            is_whole = bool(found and not found.partial)
            length = found.start() if found else len(body)
            if not is_whole and (text.endswith(END) or (not length and len(text) >= WINDOW)):
                length = len(body)
            taken = self.take(length)
            if on_text and taken:
                on_text(taken)
            max_length -= length
            if is_whole or max_length < 0 or text.endswith(END):
                return found if is_whole and max_length >= 0 else None
            if text.endswith(CUT):
                raise OutputLimitError
            if not length:
                yield

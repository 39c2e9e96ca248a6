"""What the stream parser asks of an output format: a parser that finds its calls, and a reader of them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto

from qmlxd.core.events import Part
from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.request import Tool
from qmlxd.reply.text_buffer import TextBuffer
from qmlxd.reply.text_emitter import TextEmitter


class ParseOutcome(Enum):
    """How far a CallReader has come."""

    READING = auto()
    WHOLE = auto()
    CUT_SHORT = auto()  # the reply ended inside a call
    NO_CALL = auto()  # it did not parse, and its text is back in the buffer


class NoOpening(Enum):
    """Why no call or other markup opens at some place."""

    NOT_YET = auto()  # more text is needed to tell
    NOT_HERE = auto()


class SkipResult(Enum):
    """The result of trying to skip one piece of markup, or of junk after a call."""

    SKIPPED_ONE = auto()
    NOT_YET = auto()  # more text is needed to tell
    NO_MORE = auto()


class CallReader(ABC):
    """Takes one call, or one block of calls, from the text buffer, and turns it into events."""

    is_tentative = False  # the text may yet prove to be an example, and nothing is sent until that is known

    def __init__(self) -> None:
        self.outcome = ParseOutcome.READING
        self.parts: list[Part] = []  # whoever sends them empties the list
        self.num_calls = 1  # once the outcome is WHOLE
        self.dropped_text = False  # one call was allowed, and it took another too

    @abstractmethod
    def step(self) -> bool:
        """Read a little. Return False when more text is needed."""

    @property
    def may_have_ended(self) -> bool:
        """Whether a call that opened here would be the next one, and not an example inside this one."""
        return False

    @property
    def is_closed(self) -> bool:
        """Whether the text so far ends with a whole call."""
        return False

    @property
    def is_doubtful(self) -> bool:
        """Whether the text so far is too unlike a call to count where an example could stand."""
        return False

    def would_end_in_calls(self) -> bool:
        """Whether tentative calls would count as real if the turn ended here."""
        return False


@dataclass
class ToolParser(ABC):
    """Finds where calls open in one reply. It shares the buffer and the emitter with its StreamParser."""

    output_format: OutputFormat
    tools: dict[str, Tool]
    buffer: TextBuffer
    emitter: TextEmitter
    one_call: bool
    constrained: bool  # a grammar holds the whole answer

    @property
    @abstractmethod
    def first_characters(self) -> str:
        """The characters with which a call or other markup may open. Text streams freely up to the next of them."""

    @property
    @abstractmethod
    def may_open_call(self) -> bool:
        """Whether a strict tool's grammar may start at this point of the text."""

    @abstractmethod
    def open_call(self, text: str) -> CallReader | NoOpening:
        """Start a reader if a call opens at the start of `text`, which is what the buffer shows."""

    @abstractmethod
    def skip_leftover(self, buffer: TextBuffer) -> SkipResult:
        """Drop one piece of junk after a call."""

    def skip_markup(self, text: str, out: list[Part]) -> SkipResult:
        """Drop one piece of markup that opens no call, and switch between reasoning and the answer as it says."""
        return SkipResult.NO_MORE

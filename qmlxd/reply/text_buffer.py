"""Holds the text of a reply that has been generated and not yet parsed.

The end of the reply is a character, END or CUT, so that it is read like any other. Decoded text never holds them.
"""

from collections import deque

END = "\udc10"  # the model ended its turn
CUT = "\udc11"  # the output limit fell here
WINDOW = 2048  # more than any reader needs to see at once


class TextBuffer:
    """A queue of text that shows only a short window, so that a step costs the same however much is waiting."""

    def __init__(self) -> None:
        self.position = 0  # in the whole text
        self.at_line_start = True
        self._window = ""
        self._later: deque[str] = deque()

    def add(self, text: str) -> None:
        self._later.extend(_pieces(text))

    def peek(self) -> str:
        """Return at least the next WINDOW characters, or all that there are."""
        while self._later and len(self._window) < WINDOW:
            self._window += self._later.popleft()
        return self._window

    def take(self, length: int) -> str:
        """Remove and return the start of what `peek` shows."""
        text = self.peek()[:length]
        self._window = self._window[length:]
        self.position += len(text)
        if text:
            self.at_line_start = text.endswith("\n")
        return text

    def put_back(self, text: str, starts_line: bool = False) -> None:
        """Return text to the front, to be read again."""
        self._later.extendleft(reversed(_pieces(text + self._window)))
        self._window = ""
        self.position -= len(text)
        self.at_line_start = starts_line


def _pieces(text: str) -> list[str]:
    return [text[start : start + WINDOW] for start in range(0, len(text), WINDOW)]

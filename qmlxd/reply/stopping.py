"""Detects when a reply should stop early: at a stop string, or in a loop. Pure.

A loop is an exact cycle of up to 1,024 tokens. In the reasoning it closes the think block, and elsewhere it ends the
reply with `length`. Raw completions and constrained output are left alone, as is a reply under `min_tokens` or
`ignore_eos`.
"""

from typing import Literal

import numpy as np

ReplySection = Literal["reasoning", "answer", "call"]
MAX_CYCLE_TOKENS = 1024
# A loop is at least this many repeats, which together are at least this many tokens.
LOOP_THRESHOLDS: dict[ReplySection, tuple[int, int]] = {"reasoning": (4, 256), "answer": (6, 768), "call": (12, 2048)}
_PERIODS = np.arange(1, MAX_CYCLE_TOKENS + 1)
# By period. The first time round repeats nothing, so it is not part of the run.
_RUNS_NEEDED = {
    section: np.maximum(repeats * _PERIODS, tokens) - _PERIODS for section, (repeats, tokens) in LOOP_THRESHOLDS.items()
}


class StopMatcher:
    """Finds stop strings, in the same way however the text is cut."""

    def __init__(self, strings: list[str]) -> None:
        self._strings = [string for string in strings if string]
        self._held = ""
        self.matched: str | None = None
        self.is_active = True  # while it is not, text passes unread

    def feed(self, text: str) -> str:
        """Add text, and return as much as can no longer be part of a stop string."""
        if self.matched is not None:
            return ""
        if not self.is_active:
            return text
        text = self._held + text
        found = [stop for stop in self._strings if stop in text]
        if found:
            self.matched = _first_to_end(found, text)
            self._held = ""
            return text[: text.index(self.matched)]
        safe = min((partial_marker_start(text, stop) for stop in self._strings), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Release the text that was held back."""
        held = self._held
        self._held = ""
        return held


def _first_to_end(stops: list[str], text: str) -> str:
    """Pick the stop string that ends first in the text, and the longest of those that end together."""
    longest_first = sorted(stops, key=len, reverse=True)
    return min(longest_first, key=lambda stop: text.index(stop) + len(stop))


def partial_marker_start(text: str, marker: str) -> int:
    """Find where the end of `text` begins to spell `marker`. Return the text's length if it does not."""
    at = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at


class LoopDetector:
    """Notices when generation has fallen into an exact cycle of tokens.

    Similar lines are no cycle: one token that differs starts the count again. The answer may repeat for longer than the
    reasoning, and a tool's argument for longer still, because identical rows do occur there.
    """

    def __init__(self) -> None:
        self._recent = np.full(MAX_CYCLE_TOKENS, -1)  # the newest first
        self._runs = np.zeros(MAX_CYCLE_TOKENS, int)  # by period: tokens in a row that equal the one a period before

    def add(self, token: int, section: ReplySection) -> bool:
        """Take the next token, and return whether generation is now in a loop."""
        self._runs += 1
        self._runs *= self._recent == token  # a token that differs ends that period's run
        self._recent[1:] = self._recent[:-1]
        self._recent[0] = token
        return bool((self._runs >= _RUNS_NEEDED[section]).any())

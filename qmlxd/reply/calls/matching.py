"""Matches patterns against a reply that is still being generated. Pure."""

from functools import cache, lru_cache

import regex

from qmlxd.reply.calls.base import NoOpening
from qmlxd.reply.text_buffer import CUT, END, WINDOW

Pattern = regex.Pattern[str]
Match = regex.Match[str]

GAP = r"\s{0,64}"  # a pattern must fit in the buffer's window, so each of its repeats has a bound
NEVER = regex.compile("(?!)")
_ASCII = [chr(code) for code in range(128)]


@cache
def exactly(marker: str) -> Pattern:
    """Compile the pattern of a marker. That of an empty one, which a format lacks, never matches."""
    return regex.compile(regex.escape(marker)) if marker else NEVER


def match_start(pattern: Pattern, text: str) -> Match | NoOpening:
    """Match the start of what a buffer shows.

    The answer is the same however the reply is cut, if no match of the pattern is the start of a longer one.
    """
    found = pattern.match(text, partial=True)
    if found and not found.partial:
        return found
    may_grow = len(text) < WINDOW and not text.endswith((END, CUT))
    return NoOpening.NOT_YET if found and may_grow else NoOpening.NOT_HERE


def is_cut_in(pattern: Pattern, text: str) -> bool:
    """Whether the output limit fell where the text could still have matched."""
    if not text.endswith(CUT) or pattern.match(text):
        return False
    return pattern.match(text[:-1], partial=True) is not None


@lru_cache(maxsize=64)  # bounded, since a pattern that is compiled again is a new key
def first_characters_of(patterns: tuple[Pattern, ...], markers: tuple[str, ...]) -> str:
    """Find the characters, of ASCII or of these markers, with which one of the patterns may match."""
    candidates = _ASCII + [marker[0] for marker in markers]
    return "".join(each for each in candidates if any(pattern.match(each, partial=True) for pattern in patterns))

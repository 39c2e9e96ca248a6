"""Runs a client's regular expressions within a budget of time and memory.

A pattern that is malformed or huge is ignored, and so are all of a call's patterns once they have spent the budget.
"""

import math
import time
from contextlib import suppress

import regex

_MAX_SECONDS = 0.25  # of CPU time, for one call
_MAX_LENGTH = 4096
_MAX_UNROLLED_LENGTH = 100_000
_REPEAT = regex.compile(r"(\)?)(?:\+|\{([0-9]+))")
_VERBOSE_FLAG = regex.compile(r"\(\?[\w-]*x")  # its white space could hide a repeat


class Patterns:
    """Compiles and runs the patterns of one schema, which share one budget."""

    def __init__(self) -> None:
        self._seconds_left = _MAX_SECONDS
        self._compiled: dict[str, list[regex.Pattern[str]]] = {}

    def search(self, pattern: str, text: str) -> bool | None:
        """Whether the pattern is found in the text. None if it is malformed or too costly to tell."""
        is_ignored = self._compiled.get(pattern) == []
        if is_ignored or self._seconds_left <= 0:
            return None
        started = time.thread_time()
        try:
            if pattern not in self._compiled:
                self._compiled[pattern] = _compile(pattern)
            variants = self._compiled[pattern]
            return any(each.search(text, timeout=self._seconds_left) for each in variants) if variants else None
        except (TimeoutError, MemoryError):
            return None
        finally:
            self._seconds_left -= time.thread_time() - started


def _compile(pattern: str) -> list[regex.Pattern[str]]:
    """Compile a pattern for ASCII's character classes and for Unicode's, since validators differ. Or for neither."""
    if len(pattern) > _MAX_LENGTH or _VERBOSE_FLAG.search(pattern) or _unrolled_length(pattern) > _MAX_UNROLLED_LENGTH:
        return []
    with suppress(Exception):  # a malformed pattern raises errors of many kinds
        return [regex.compile(pattern, flags, cache_pattern=False) for flags in (regex.ASCII, regex.UNICODE)]
    return []


def _unrolled_length(pattern: str) -> int:
    """Bound a pattern's compiled size from above. Compiling has no timeout, and copies what a repeat must match."""
    repeats = [(bool(group), int(least or 1) + 1) for group, least in _REPEAT.findall(pattern)]
    of_groups = math.prod(copies for is_group, copies in repeats if is_group)
    return len(pattern) * of_groups * max((copies for is_group, copies in repeats if not is_group), default=1)

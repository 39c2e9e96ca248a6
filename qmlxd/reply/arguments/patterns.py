"""Runs a client's regular expressions within a budget of time and memory.

A pattern that is malformed or huge is ignored, and so are all of a call's patterns once they have spent the budget.
"""

import math
import time

import regex

_MAX_SECONDS = 0.25  # of CPU time, for one call
_MAX_LENGTH = 4096
_MAX_UNROLLED_LENGTH = 100_000
_REPEAT = regex.compile(r"(\)?)(?:\+|\{([0-9]+))")
_VERBOSE_FLAG = regex.compile(r"\(\?[\w-]*x")  # its white space could hide a repeat


class _UnusablePatternError(Exception):
    """A pattern is malformed, or too large to compile."""


class Patterns:
    """Compiles and runs the patterns of one schema, which share one budget."""

    def __init__(self) -> None:
        self._seconds_left = _MAX_SECONDS
        self._compiled: dict[str, list[regex.Pattern[str]]] = {}
        self._ignored: set[str] = set()

    def search(self, pattern: str, text: str) -> bool | None:
        """Whether the pattern is found in the text. None if it is malformed or too costly to tell."""
        if pattern in self._ignored or self._seconds_left <= 0:
            return None
        started = time.thread_time()
        try:
            if pattern not in self._compiled:
                self._compiled[pattern] = _compile(pattern)
            return any(each.search(text, timeout=self._seconds_left) for each in self._compiled[pattern])
        except _UnusablePatternError:
            self._ignored.add(pattern)
            return None
        except (TimeoutError, MemoryError):
            return None
        finally:
            self._seconds_left -= time.thread_time() - started


def _compile(pattern: str) -> list[regex.Pattern[str]]:
    """Compile a pattern for ASCII's character classes and for Unicode's, since validators differ."""
    if len(pattern) > _MAX_LENGTH or _VERBOSE_FLAG.search(pattern) or _unrolled_length(pattern) > _MAX_UNROLLED_LENGTH:
        raise _UnusablePatternError
    try:
        return [regex.compile(pattern, flags, cache_pattern=False) for flags in (regex.ASCII, regex.UNICODE)]
    except Exception as error:  # a malformed pattern raises errors of many kinds
        raise _UnusablePatternError from error


def _unrolled_length(pattern: str) -> int:
    """Bound a pattern's compiled size from above. Compiling has no timeout, and copies what a repeat must match."""
    repeats = [(bool(group), int(least or 1) + 1) for group, least in _REPEAT.findall(pattern)]
    of_groups = math.prod(copies for is_group, copies in repeats if is_group)
    return len(pattern) * of_groups * max((copies for is_group, copies in repeats if not is_group), default=1)

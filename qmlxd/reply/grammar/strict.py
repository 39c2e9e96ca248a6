"""Holds calls to the allowed names and to strict tools' schemas, in an otherwise free reply.

The worker's thread runs it.

Where a format has no grammar, a strict call is checked at its end and fails the request if it does not fit. The model
is then told the allowed names, and a call to another arrives as the text `[tool NAME is no longer available]`. The
arguments of a tool whose root union has over 128 branches are not enforced.

Where a format escapes nothing, a string's `format` is not enforced, and the string cannot hold what looks like its end:

- Qwen's tags: `</parameter>` at the start of a line.
- Other tags: its closing tag before the call's or before a parameter that is still due; one that it never opened,
  before a parameter's tag or a tag that starts the next line; or any, if it has a `pattern` or a `maxLength`.
- Gemma 4: its quote before a comma or a closing bracket.
"""

import regex

from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.reply.formats.registry import grammar_of
from qmlxd.reply.grammar.matcher import Grammar

_MAX_OPENING_CHARACTERS = 64


class StrictCalls:
    """Starts the grammar where a call opens, and leaves it once the rest of that call is free."""

    def __init__(self, grammar: Grammar, output_format: OutputFormat) -> None:
        self._grammar = grammar
        self._is_active = False
        self._recent = "\n"
        call_grammar = grammar_of(output_format.name, output_format.call_start, output_format.call_end)
        assert call_grammar
        self._opening = regex.compile(call_grammar.trigger())

    @property
    def grammar(self) -> Grammar | None:
        """The grammar that constrains the next token, if any does."""
        return self._grammar if self._is_active else None

    def add(self, token: int, text: str, may_open_call: bool) -> None:
        """Follow the reply by one token. A forced one, such as the end of a think block, may break off the grammar."""
        recent = self._recent + text
        if self._is_active:
            self._is_active = self._grammar.try_advance([token]) and not self._grammar.is_complete()
        if may_open_call and not self._is_active:
            new = (found for found in self._opening.finditer(recent) if found.end() > len(self._recent))
            self._is_active = any(self._start(recent[found.start() :]) for found in new)
        self._recent = recent[-_MAX_OPENING_CHARACTERS:]

    def _start(self, text: str) -> bool:
        return self._grammar.restart(text) and not self._grammar.is_complete()

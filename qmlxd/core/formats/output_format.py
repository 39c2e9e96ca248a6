"""Describes how a model family marks reasoning, tool calls and the end of a turn. `reply/formats/` has each one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from qmlxd.core.formats.template_adapter import TemplateAdapter
from qmlxd.core.request import Json

NO_CALLS = "none"  # the format of a model that has none for tools, and can only be made to call by a grammar


@dataclass(frozen=True)
class LibraryParser:
    """Another library's parser of whole calls, for a family that has no format of ours."""

    opener: str  # a regular expression
    closer: str  # another; empty when calls run to the end of the reply
    parse: Callable[[str, list[Json]], Any]  # takes the text with its markers, and the tools; returns a call or a list


@dataclass(frozen=True)
class OutputFormat:
    """One model's markers. Each is text, which may be any number of tokens."""

    name: str = NO_CALLS  # picks the parser and the grammar in `reply/formats/registry.py`
    eos: frozenset[int] = frozenset()
    turn_ends: tuple[str, ...] = ()  # tokens that belong in `eos`, even if the model's configs leave them out
    think_start: str = ""  # empty for a model that does not think
    think_end: str = ""
    before_think_end: str = ""  # white space, as the template has it
    after_think_end: str = ""
    answer_start: str = ""  # after `think_end`, it rules out both a call and more reasoning
    # Regular expressions for markup that may stand anywhere in the text, each with whether reasoning follows it.
    switches: tuple[tuple[str, bool], ...] = ()
    call_start: str = ""
    call_end: str = ""  # empty when a call has no closing marker
    call_signs: tuple[str, ...] = ()  # what `tool_choice: none` bans, if that is not `call_start`
    other_markup: tuple[str, ...] = ()  # the other special tokens that a reply needs, so that a grammar allows them
    library_parser: LibraryParser | None = None
    template_adapter: TemplateAdapter = field(default_factory=TemplateAdapter)

    @property
    def has_calls(self) -> bool:
        return self.name != NO_CALLS

    @property
    def markers(self) -> list[str]:
        """The markers that a model writes itself, which may stand as tokens in an assistant message."""
        return [marker for marker in (self.think_start, self.think_end, self.call_start, self.call_end) if marker]

"""Compares a request's preamble with the one that the model was told of, and writes the update message. Pure."""

from collections import Counter
from collections.abc import Callable, Set
from dataclasses import replace
from datetime import date
from typing import NamedTuple

from qmlxd.core.monitoring.progress import Changed, NotKept
from qmlxd.core.turns import Preamble
from qmlxd.prompt.continuation.outline import Line
from qmlxd.prompt.continuation.text_diff import TextDiff, diff

# Of the system text. Each holds for the old lines, and for the new.
MAX_LINES = 20
MAX_CHARACTERS = 2000
_QUOTED_CHARACTERS = 160  # of an old line, which the model can find by its start
_QUOTED_ANCESTORS = 3


class PreambleDiff(NamedTuple):
    """What has changed in the system text, in the template's own text, and in the tools."""

    system: TextDiff
    frame: TextDiff
    added_tools: list[str]
    changed_tools: list[str]
    withdrawn_tools: list[str]
    had_system: bool
    had_tools: bool

    @staticmethod
    def between(old: Preamble, new: Preamble, effort: str, today: Set[date]) -> "PreambleDiff":
        frame = diff([old.frame], [new.frame], today)
        if frame.removed and not frame.added:  # a template may write nothing for its usual effort
            frame = replace(frame, added=[Line(f"Reasoning effort: {effort}.", ())])
        return PreambleDiff(
            system=diff(old.parts, new.parts, today),
            frame=frame,
            added_tools=[name for name in new.tools if name not in old.tools],
            changed_tools=[name for name, meaning in new.tools.items() if old.tools.get(name, meaning) != meaning],
            withdrawn_tools=[name for name in old.tools if name not in new.tools],
            had_system=bool(old.system),
            had_tools=bool(old.tools),
        )

    @property
    def parts(self) -> list[Changed]:
        """What the update tells of. Empty if no update is needed."""
        found: dict[Changed, object] = {
            "system text": self.system.has_lines or self.frame.redated,
            "effort": self.frame.added,
            "tools": self.new_tools or self.withdrawn_tools,
        }
        return [part for part, change in found.items() if change]

    @property
    def new_tools(self) -> list[str]:
        return self.added_tools + self.changed_tools

    @property
    def size(self) -> int:
        """How many lines and tools differ, for choosing the nearest of several preambles."""
        num_lines = len(self._removed) + len(self._added) + len(self._redated) + self.system.rearranged
        return num_lines + len(self.new_tools) + len(self.withdrawn_tools)

    def why_unsafe(self) -> NotKept | None:
        """Return why the old preamble and an update would show the model other text than the request's, if so."""
        if self.withdrawn_tools:
            return "a tool was withdrawn"
        if self.changed_tools:
            return "a tool was changed"
        if self.frame.added or self.frame.rearranged:
            return "the effort was changed"
        gone = Counter(line.text for line in self.system.removed) - Counter(line.text for line in self.system.added)
        if gone:
            return "system text was rewritten" if self.system.added else "system text was only removed"
        if self.system.removed or self.system.rearranged:
            return "system text was rearranged"
        if self.system.added and not self.had_system:  # the template may have written one of its own
            return "system text was rewritten"
        if self._redated and (self.system.added or self.added_tools):
            return "more than the date has changed"
        return None

    def why_no_update(self) -> NotKept | None:
        """Return why no update should tell of this change under any setting, if so."""
        if self.system.rearranged or self.frame.rearranged:
            return "system text was rearranged"
        if self.system.removed and not self.system.added:
            return "system text was only removed"
        for lines in (self._removed, self._added + self._redated):
            if len(lines) > MAX_LINES or sum(len(line.text) for line in lines) > MAX_CHARACTERS:
                return "the change is large"
        if self.system.is_ambiguous:
            return "a note could not say which line has changed"
        return None

    def update_message(self, escape: Callable[[str], str], new_tools: str) -> str:
        """Write the update message. `new_tools` is their text, as the template writes it."""
        quotes = [Line(_start_of(line.text), line.below) for line in self._removed]
        sections = [
            *_quoted("These system instructions no longer hold", quotes),
            *_quoted("These system instructions hold from now on", self._added),
            *_quoted("The date has changed. These system instructions hold from now on", self._redated),
        ]
        if self.withdrawn_tools:
            sections.append(f"These tools can no longer be called: {', '.join(self.withdrawn_tools)}")
        sections = list(map(escape, sections))
        if new_tools:
            sections.append(f"These tools are new or have changed:\n{new_tools}")
        return "\n\n".join(sections)

    @property
    def _removed(self) -> list[Line]:
        return self.frame.removed + self.system.removed

    @property
    def _added(self) -> list[Line]:
        return self.frame.added + self.system.added

    @property
    def _redated(self) -> list[Line]:
        return self.frame.redated + self.system.redated


def _quoted(introduction: str, lines: list[Line]) -> list[str]:
    """Quote lines in a section for each place in the text. A line whose parent is quoted too stays with it."""
    sections: list[list[str]] = []
    places: set[tuple[str, ...]] = set()  # that the last section covers
    for text, below in lines:
        if below not in places:
            place = " > ".join(f'"{_start_of(ancestor)}"' for ancestor in below[-_QUOTED_ANCESTORS:])
            sections.append([f"{introduction}, below {place}:" if below else f"{introduction}:"])
            places = {below}
        sections[-1].append(text)
        places.add((*below, text.strip()))
    return ["\n".join(section) for section in sections]


def _start_of(line: str) -> str:
    return line if len(line) <= _QUOTED_CHARACTERS else f"{line[:_QUOTED_CHARACTERS]}..."

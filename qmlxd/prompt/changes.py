"""How a request's head differs from the one that the model was told of, and the note that says so. Pure."""

from collections import Counter
from collections.abc import Callable, Set
from typing import NamedTuple

from qmlxd.core.memo import Head
from qmlxd.core.progress import Changed, NotKept
from qmlxd.prompt.history import Paragraphs

# Of the system text. Each holds for the old lines, and for the new.
MOST_LINES = 20
MOST_CHARACTERS = 2000
_QUOTED_CHARACTERS = 160  # of an old line, which the model can find by its start


class Lines(NamedTuple):
    removed: list[str]
    added: list[str]

    def __bool__(self) -> bool:
        return bool(self.removed or self.added)

    @staticmethod
    def between(old: str, new: str) -> "Lines":
        """Paragraphs may have moved. A line that moves to another paragraph has changed."""
        old_paragraphs = Paragraphs.of(old).in_order()
        new_paragraphs = Paragraphs.of(new).in_order()
        old_lines = "\n".join(_lacking(old_paragraphs, new_paragraphs)).splitlines()
        new_lines = "\n".join(_lacking(new_paragraphs, old_paragraphs)).splitlines()
        lines = Lines(_lacking(old_lines, new_lines), _lacking(new_lines, old_lines))
        if _lacking(old_lines, lines.removed) != _lacking(new_lines, lines.added):  # the others have moved
            return Lines(old_lines, new_lines)
        return lines or Lines(old_lines, new_lines)


class Change(NamedTuple):
    system: Lines
    frame: Lines
    new_tools: list[str]  # or changed ones
    withdrawn_tools: list[str]
    had_tools: bool
    has_tools: bool

    @staticmethod
    def between(old: Head, new: Head, callable_tools: Set[str], effort: str) -> "Change":
        """A tool that leaves the head is not withdrawn while it can be called."""
        frame = Lines.between(old.frame, new.frame)
        if frame.removed and not frame.added:  # a template may write nothing for its usual effort
            frame = Lines(frame.removed, [f"Reasoning effort: {effort}."])
        return Change(
            system=Lines.between(old.system, new.system),
            frame=frame,
            new_tools=[name for name, meaning in new.tools.items() if old.tools.get(name) != meaning],
            withdrawn_tools=[name for name in old.tools if name not in callable_tools],
            had_tools=bool(old.tools),
            has_tools=bool(callable_tools),
        )

    @property
    def parts(self) -> list[Changed]:
        """Empty if there is nothing to tell."""
        found: dict[Changed, object] = {
            "system text": self.system,
            "effort": self.frame,
            "tools": self.new_tools or self.withdrawn_tools,
        }
        return [part for part, change in found.items() if change]

    @property
    def size(self) -> int:
        """For choosing the nearest of several heads."""
        return len(self._removed) + len(self._added) + len(self.new_tools) + len(self.withdrawn_tools)

    def objection(self) -> NotKept | None:
        if self.system.removed and not self.system.added:
            return "system text was only removed"
        for lines in (self._removed, self._added):
            if len(lines) > MOST_LINES or sum(map(len, lines)) > MOST_CHARACTERS:
                return "the change is large"
        return None

    def note(self, escape: Callable[[str], str], new_tools: str) -> str:
        """`new_tools` is their text, as the template writes it."""
        sections = []
        if self._removed:
            quotes = [_start_of(line) for line in self._removed]
            sections.append("\n".join(["These system instructions no longer hold:", *quotes]))
        if self._added:
            sections.append("\n".join(["These system instructions hold from now on:", *self._added]))
        if self.withdrawn_tools and self.has_tools:
            sections.append(f"These tools can no longer be called: {', '.join(self.withdrawn_tools)}")
        elif self.withdrawn_tools:
            sections.append("No tool can be called now. Answer in text.")
        sections = list(map(escape, sections))
        if new_tools:
            sections.append(f"These tools are new or have changed:\n{new_tools}")
        return "\n\n".join(sections)

    @property
    def _removed(self) -> list[str]:
        return self.frame.removed + self.system.removed

    @property
    def _added(self) -> list[str]:
        return self.frame.added + self.system.added


def _lacking(texts: list[str], others: list[str]) -> list[str]:
    """Those of the texts that the others lack, in order. Each of the others stands for one."""
    left = Counter(others)
    lacking = []
    for text in texts:
        if left[text]:
            left[text] -= 1
        else:
            lacking.append(text)
    return lacking


def _start_of(line: str) -> str:
    return line if len(line) <= _QUOTED_CHARACTERS else f"{line[:_QUOTED_CHARACTERS]}..."

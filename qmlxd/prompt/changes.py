"""How a request's head differs from the one that the model was told of, and the note that says so. Pure."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Set
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple, TypeVar

from qmlxd.core.memo import Head
from qmlxd.core.progress import Changed, NotKept
from qmlxd.prompt.history import Paragraphs
from qmlxd.prompt.outline import Line, outline

T = TypeVar("T", bound=Hashable)

# Of the system text. Each holds for the old lines, and for the new.
MOST_LINES = 20
MOST_CHARACTERS = 2000
_QUOTED_CHARACTERS = 160  # of an old line, which the model can find by its start


class Lines(NamedTuple):
    removed: list[Line]
    added: list[Line]
    is_ambiguous: bool = False  # a line has gone, and its twin has stayed below the same lines

    def __bool__(self) -> bool:
        return bool(self.removed or self.added)

    @staticmethod
    def between(old: str, new: str) -> "Lines":
        """Paragraphs may have moved. A line that moves to another paragraph has changed."""
        old_paragraphs = list(map(tuple, outline(Paragraphs.of(old).in_order())))
        new_paragraphs = list(map(tuple, outline(Paragraphs.of(new).in_order())))
        old_lines = list(chain.from_iterable(_unmatched(old_paragraphs, new_paragraphs, _texts)))
        new_lines = list(chain.from_iterable(_unmatched(new_paragraphs, old_paragraphs, _texts)))
        removed = _unmatched(old_lines, new_lines, attrgetter("text"))
        added = _unmatched(new_lines, old_lines, attrgetter("text"))
        others_have_moved = _texts(_lacking(old_lines, removed)) != _texts(_lacking(new_lines, added))
        if others_have_moved or not (removed or added):
            return Lines(old_lines, new_lines)
        return Lines(removed, added, is_ambiguous=not set(removed).isdisjoint(chain.from_iterable(new_paragraphs)))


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
            frame = Lines(frame.removed, [Line(f"Reasoning effort: {effort}.", ())])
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
            if len(lines) > MOST_LINES or sum(map(len, _texts(lines))) > MOST_CHARACTERS:
                return "the change is large"
        if self.system.is_ambiguous:
            return "a note could not say which line has changed"
        return None

    def note(self, escape: Callable[[str], str], new_tools: str) -> str:
        """`new_tools` is their text, as the template writes it."""
        sections = []
        if self._removed:
            quotes = [Line(_start_of(line.text), line.below) for line in self._removed]
            sections += _quoted("These system instructions no longer hold", quotes)
        if self._added:
            sections += _quoted("These system instructions hold from now on", self._added)
        if self.withdrawn_tools and self.has_tools:
            sections.append(f"These tools can no longer be called: {', '.join(self.withdrawn_tools)}")
        elif self.withdrawn_tools:
            sections.append("No tool can be called now. Answer in text.")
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


def _quoted(introduction: str, lines: list[Line]) -> list[str]:
    """A section for each place in the text."""
    sections = []
    for below, group in groupby(lines, attrgetter("below")):
        place = " > ".join(f'"{_start_of(text)}"' for text in below)
        first = f"{introduction}, below {place}:" if below else f"{introduction}:"
        sections.append("\n".join([first, *_texts(group)]))
    return sections


def _texts(lines: Iterable[Line]) -> tuple[str, ...]:
    return tuple(line.text for line in lines)


def _unmatched(ours: list[T], others: list[T], text_of: Callable[[T], Hashable]) -> list[T]:
    """Those whose text the others lack. Of equal texts, those in the same place are paired first."""
    return _lacking(_lacking(ours, others), _lacking(others, ours), text_of)


def _lacking(ours: list[T], others: list[T], key: Callable[[T], Hashable] = lambda each: each) -> list[T]:
    """Those of ours that the others lack, in order. Each of the others stands for one."""
    left = Counter(map(key, others))
    lacking = []
    for each in ours:
        if left[key(each)]:
            left[key(each)] -= 1
        else:
            lacking.append(each)
    return lacking


def _start_of(line: str) -> str:
    return line if len(line) <= _QUOTED_CHARACTERS else f"{line[:_QUOTED_CHARACTERS]}..."

"""Compares two versions of a system text, line by line and block by block. Pure.

A block is a system message or part, a top-level Markdown section, or a top-level tagged element. A new heading or label
above old lines changes their meaning, so it does not count as an addition.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field
from datetime import date

from qmlxd.prompt.continuation import dates, outline
from qmlxd.prompt.continuation.outline import Line, LineKind, Node

_MAX_DATED_LINES = 4
_Trees = tuple[list[Node], list[Node]]  # the old text's and the new one's


@dataclass(frozen=True)
class TextDiff:
    """How a text has changed."""

    removed: list[Line] = field(default_factory=list)  # a line that moved below another is removed and added
    added: list[Line] = field(default_factory=list)
    redated: list[Line] = field(default_factory=list)  # they now hold today's date; then no other line has changed
    blocks_moved: bool = False
    rearranged: bool = False  # in a way that neither the lines above nor an order of blocks can tell
    is_ambiguous: bool = False  # a line has gone, and its twin has stayed below the same lines

    @property
    def has_lines(self) -> bool:
        return bool(self.removed or self.added or self.redated)


def diff(old_parts: list[str], new_parts: list[str], today: Set[date]) -> TextDiff:
    """Compare two texts, each given as its messages or parts.

    The first of these that explains the change is taken: added lines, a new date, either of them with blocks in
    another order, and replaced lines. Any other change counts as `rearranged`.
    """
    old_text = "\n\n".join(old_parts)
    new_text = "\n\n".join(new_parts)
    if old_text == new_text:
        return TextDiff()

    as_sent = outline.parse(old_text), outline.parse(new_text)
    if _is_subsequence(_texts(as_sent[0]), _texts(as_sent[1])):
        added = _additions(*as_sent)
        if added:
            return TextDiff(added=added)
        return _replacements(as_sent) or TextDiff(rearranged=True)
    if redated := _redated(as_sent, today):
        return TextDiff(redated=redated)

    by_block = outline.sorted_blocks(old_parts), outline.sorted_blocks(new_parts)
    added = _additions(*by_block)
    if added is not None:
        return TextDiff(added=added, blocks_moved=True)
    if redated := _redated(by_block, today):
        return TextDiff(redated=redated, blocks_moved=True)
    return _replacements(as_sent) or _replacements(by_block, blocks_moved=True) or TextDiff(rearranged=True)


def _additions(old: list[Node], new: list[Node]) -> list[Line] | None:
    """List the lines that `new` adds. None if it lacks an old line, or puts one below a new heading, label or tag."""
    outermost = _added_nodes(old, new)
    if outermost is None:
        return None
    within = {inner for node in outermost if node.has_exact_end for inner, _ in outline.walk(node.children)}
    added = {*outermost, *within}
    lines = list(outline.walk(new))
    run: list[Node] = []  # of added lines
    for node, _ in lines:
        if node in added:
            run.append(node)
        elif run:
            labels = [each for each in run if each.kind in (LineKind.LABEL, LineKind.ITEM) and each not in within]
            if _reaches(labels, run[-1], node):
                return None
            run = []
    return [line for node, line in lines if node in added]


def _added_nodes(old: list[Node], new: list[Node]) -> list[Node] | None:
    """Match the old lines to the new, in order and in the same sections, elements and fences. Return the rest."""
    wanted = list(_siblings(old))
    added: list[Node] = []
    num_found = 0
    for node in _siblings(new):
        within: list[Node] | None = None
        if num_found < len(wanted) and wanted[num_found].text == node.text:
            within = _added_nodes(_contents(wanted[num_found]), _contents(node))
        if within is None:
            added.append(node)
        else:
            added += within
            num_found += 1
    return added if num_found == len(wanted) else None


def _siblings(nodes: list[Node]) -> Iterator[Node]:
    """Yield the nodes, and as their siblings the lines below a label or a list item, whose reach is a guess."""
    for node in nodes:
        yield node
        if not node.has_exact_end:
            yield from _siblings(node.children)


def _contents(node: Node) -> list[Node]:
    return node.children if node.has_exact_end else []


def _reaches(labels: list[Node], last_added: Node, old_line: Node) -> bool:
    """Whether some added lines may be about the old line that follows them. `labels` has their list items too."""
    if old_line.kind is LineKind.CLOSER:
        return False
    if last_added.kind in (LineKind.HEADING, LineKind.LABEL):  # it has nothing of its own below it
        return True
    for label in labels:
        ends_with_its_list = last_added.rank > label.rank + 1 and old_line.rank <= label.rank + 1
        if old_line.rank > label.rank and not ends_with_its_list:
            return True
    return False


def _redated(trees: _Trees, today: Set[date]) -> list[Line]:
    """List the lines that now hold today's date. Empty if anything else has changed."""
    old, new = (outline.lines_of(tree) for tree in trees)
    if [len(line.below) for line in old] != [len(line.below) for line in new]:
        return []
    changed = [(before, after) for before, after in zip(old, new, strict=True) if before.text != after.text]
    if len(changed) > _MAX_DATED_LINES:
        return []
    if not all(dates.is_new_day(before.text, after.text, today) for before, after in changed):
        return []
    return [after for _, after in changed]


def _replacements(trees: _Trees, blocks_moved: bool = False) -> TextDiff | None:
    """Find the removed lines and the added ones. None if none is removed, or if the others have changed order."""
    old, new = (outline.lines_of(tree) for tree in trees)
    removed = _lacking(old, new)
    added = _lacking(new, old)
    others_have_moved = _lacking(old, removed) != _lacking(new, added)
    is_ambiguous = not set(removed).isdisjoint(new)
    if not removed or (others_have_moved and not is_ambiguous):
        return None
    return TextDiff(removed, added, blocks_moved=blocks_moved, is_ambiguous=is_ambiguous)


def _lacking(ours: list[Line], others: list[Line]) -> list[Line]:
    """Subtract `others` from `ours` as multisets, keeping the order."""
    left = Counter(others)
    lacking = []
    for line in ours:
        if left[line]:
            left[line] -= 1
        else:
            lacking.append(line)
    return lacking


def _texts(nodes: list[Node]) -> Iterable[str]:
    return (line.text for line in outline.lines_of(nodes))


def _is_subsequence(short: Iterable[str], long: Iterable[str]) -> bool:
    rest = iter(long)
    return all(text in rest for text in short)

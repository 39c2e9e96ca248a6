"""Parses a system text into a tree of lines, and finds its blocks. Pure.

`- git push` means one thing below "You may run:" and the opposite below "Never run:". So a line's parent is the
heading, tag, code fence, label or list item that it stands below. The first three have an exact end; how far
the others reach is a guess.
"""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

_HEADING = re.compile(r"(#{1,6})[ \t]")
_OPENING_TAG = re.compile(r"<([^\W\d][\w:.-]*)(?:\s[^<>]*)?(?<!/)>")
_CLOSING_TAG = re.compile(r"</[^<>]+>")
_FENCE = re.compile(r"(`{3,})[^`]*|(~{3,}).*")
_LIST_MARKER = re.compile(r"([-*+\u2022]|\d+[.)]) +")
# Such as `Rules:`, `**Rules**`, `[Rules]`, `---`, `<!-- Rules -->`, or `# rules` in a fence.
_LABEL = re.compile(r".*[:\uff1a][*_]*|(\*\*|__)[^.]+\1|\[[^\]]+\]|[-=]{3}.*|<!--.*|#+ .*")
_POINTS_BELOW = re.compile(r"\b(the following|these|below)\b", re.IGNORECASE)
_MAX_LABEL_WORDS = 10
_MAX_DEPTH = 32

# A line stands below the earlier ones of a lower rank. Indented lines and list items rank above plain ones.
_ROOT_RANK = -20
_HEADING_RANK = -10  # plus its level
_ELEMENT_RANK = -2
_RANKS_AN_INDENT = 3  # for a label, a plain line and a list item


class LineKind(Enum):
    HEADING = auto()
    ELEMENT = auto()
    FENCE = auto()
    CLOSER = auto()  # of an element or a fence
    LABEL = auto()
    ITEM = auto()
    TEXT = auto()


@dataclass(eq=False)
class Node:
    """A line that is not blank, and those that stand below it."""

    text: str
    kind: LineKind = LineKind.TEXT
    rank: int = _ROOT_RANK
    closer: str = ""  # what ends it on a later line
    children: list["Node"] = field(default_factory=list)

    @property
    def has_exact_end(self) -> bool:
        return not self.text or self.kind in (LineKind.HEADING, LineKind.ELEMENT, LineKind.FENCE)

    @property
    def last_line(self) -> "Node":
        return self.children[-1].last_line if self.children else self


class Line(NamedTuple):
    text: str
    below: tuple[str, ...]  # its ancestors, the outermost first


def parse(text: str) -> list[Node]:
    """Parse a text into trees, and return their roots, which are its top-level lines."""
    root = Node("")
    path = [root]
    closing_tags = set(_CLOSING_TAG.findall(text))
    opens_paragraph = True
    for line in text.splitlines():
        if line.strip():
            _attach(line, path, opens_paragraph, closing_tags)
        opens_paragraph = not line.strip()
    return root.children


def walk(nodes: list[Node], below: tuple[str, ...] = ()) -> Iterator[tuple[Node, Line]]:
    """Yield every line of these trees with its node, in the order of the text."""
    for node in nodes:
        if node.text:
            yield node, Line(node.text, below)
            yield from walk(node.children, (*below, node.text.strip()))
        else:
            yield from walk(node.children, below)


def lines_of(nodes: list[Node]) -> list[Line]:
    return [line for _, line in walk(nodes)]


def sorted_blocks(parts: list[str]) -> list[Node]:
    """Build trees that are the same for any order of the text's blocks. Each part is a node with no text.

    A block is a system message or part, a top-level Markdown section, or a top-level tagged element.
    Bare text stays where it is in its part, and no block passes it.
    """
    trees = list(map(parse, parts))
    if any(nodes and _introduces_next_part(nodes[-1].last_line) for nodes in trees[:-1]):
        trees = [parse("\n\n".join(parts))]
    return sorted((Node("", children=_with_blocks_sorted(nodes)) for nodes in trees), key=_texts)


def _introduces_next_part(last: Node) -> bool:
    return last.kind is LineKind.HEADING or bool(last.closer) or last.text.rstrip().endswith(":")


def _with_blocks_sorted(nodes: list[Node]) -> list[Node]:
    result: list[Node] = []
    for are_blocks, run in groupby(nodes, lambda node: node.kind in (LineKind.HEADING, LineKind.ELEMENT)):
        neighbours = list(run)
        result += sorted(neighbours, key=_texts) if are_blocks else neighbours
    return result


def _texts(node: Node) -> list[str]:
    return [line.text for line in lines_of([node])]


def _attach(line: str, path: list[Node], opens_paragraph: bool, closing_tags: Set[str]) -> None:
    """Add a line to the tree. `path` leads from the root to the last line, and is updated."""
    closed = _depth_closed_by(line.strip(), path)
    if closed:
        path[closed].children.append(Node(line, LineKind.CLOSER))
        del path[closed:]
        return

    is_fenced = any(node.kind is LineKind.FENCE for node in path)
    node = (None if is_fenced else _markup(line, closing_tags)) or _prose(line)
    follows_a_list = path[-1].rank > node.rank
    follows_a_paragraph = opens_paragraph and path[-1].rank == node.rank
    ends_a_label = node.kind is LineKind.TEXT and (follows_a_list or follows_a_paragraph)
    while path[-1].rank >= node.rank - ends_a_label and not path[-1].closer:
        path.pop()
    path[-1].children.append(node)
    is_closed_element = node.kind is LineKind.ELEMENT and not node.closer
    if len(path) < _MAX_DEPTH and not is_closed_element:
        path.append(node)


def _depth_closed_by(words: str, path: list[Node]) -> int:
    """Return the place in `path` of the element or fence that this line closes, or 0."""
    for depth in reversed(range(len(path))):
        closer = path[depth].closer
        if path[depth].kind is LineKind.FENCE:
            return depth if words.startswith(closer) and len(set(words)) == 1 else 0
        if closer and (words.startswith(closer) or words.endswith(closer)):
            return depth
    return 0


def _markup(line: str, closing_tags: Set[str]) -> Node | None:
    """Read a line as a heading, or as the start of an element, a comment or a fence. Return None if it is prose."""
    words = line.strip()
    if heading := _HEADING.match(words):
        return Node(line, LineKind.HEADING, _HEADING_RANK + len(heading[1]))
    if fence := _FENCE.fullmatch(words):
        return Node(line, LineKind.FENCE, _plain_rank(line) + 1, fence[1] or fence[2])
    if words.startswith("<!--") and "-->" not in words:
        return Node(line, LineKind.ELEMENT, _ELEMENT_RANK, "-->")
    if tag := _OPENING_TAG.match(words):
        closer = f"</{tag[1]}>"
        if words.endswith(closer):
            return Node(line, LineKind.ELEMENT, _ELEMENT_RANK)
        if tag[0] == words or (closer in closing_tags and closer not in words):
            return Node(line, LineKind.ELEMENT, _ELEMENT_RANK, closer)
    return None


def _prose(line: str) -> Node:
    words = line.strip()
    rank = _plain_rank(line)
    if marker := _LIST_MARKER.match(words):
        return Node(line, LineKind.LABEL if _LABEL.fullmatch(words[marker.end() :]) else LineKind.ITEM, rank + 1)
    if _LABEL.fullmatch(words) or _reads_as_a_label(words):
        return Node(line, LineKind.LABEL, rank - 1)
    return Node(line, LineKind.TEXT, rank)


def _plain_rank(line: str) -> int:
    return _RANKS_AN_INDENT * (len(line) - len(line.lstrip()))


def _reads_as_a_label(words: str) -> bool:
    """Whether plain words introduce the lines below, as `Not allowed`, `FORBIDDEN (NEVER)` and `Run these.` do."""
    num_words = len(words.split())
    if num_words > _MAX_LABEL_WORDS:
        return False
    is_bare = words[0].isupper() and not re.search(r"[.:_\d]", words)
    is_a_title = is_bare and (num_words <= 2 or words.istitle() or words.isupper())
    return is_a_title or bool(_POINTS_BELOW.search(words))

"""The lines of a system text, each with those that it stands below. Pure.

`- git push` means one thing below "You may run:" and the opposite below "Never run:", so a note must say which.
"""

import re
from typing import NamedTuple

_HEADING = re.compile(r"(#{1,6}) ")
_TAG = re.compile(r"</?\w[^<>]*>\s*")
_LIST_ITEM = re.compile(r"[-*+\u2022] |\d+[.)] ")
_MOST_ABOVE = 3
_MOST_TITLE_WORDS = 4  # of one with no colon

# A line stands below the earlier ones of a lower rank. Indented lines and list items rank above plain ones.
_HEADING_RANK = -10  # plus its level
_TAG_RANK = -2
_TITLE_RANK = -1
_PLAIN_RANK = 0


class Line(NamedTuple):
    text: str
    below: tuple[str, ...]  # the outermost first


class _Open(NamedTuple):
    text: str
    rank: int


def outline(paragraphs: list[str]) -> list[list[Line]]:
    """Each paragraph's lines."""
    above: list[_Open] = []
    return [
        [_place(text, above, opens_paragraph=number == 0) for number, text in enumerate(paragraph.splitlines())]
        for paragraph in paragraphs
    ]


def _place(text: str, above: list[_Open], opens_paragraph: bool) -> Line:
    """Leaves in `above` what the next line may stand below."""
    rank = _rank(text, opens_paragraph)
    previous_rank = above[-1].rank if above else _TITLE_RANK
    follows_a_list = previous_rank > _PLAIN_RANK
    follows_a_paragraph = opens_paragraph and previous_rank == _PLAIN_RANK
    ends_a_title = rank == _PLAIN_RANK and (follows_a_list or follows_a_paragraph)
    closes = _TITLE_RANK if ends_a_title else rank
    while above and above[-1].rank >= closes:
        above.pop()
    line = Line(text, tuple(each.text for each in above[-_MOST_ABOVE:]))
    if not text.startswith("</"):
        above.append(_Open(text.strip(), rank))
    return line


def _rank(text: str, opens_paragraph: bool) -> int:
    if heading := _HEADING.match(text):
        return _HEADING_RANK + len(heading[1])
    if _TAG.fullmatch(text):
        return _TAG_RANK
    words = text.lstrip()
    depth = 2 * (len(text) - len(words)) + bool(_LIST_ITEM.match(words))
    if depth:
        return _PLAIN_RANK + depth
    is_a_bare_title = (
        opens_paragraph and words[-1:].isalpha() and len(words.split()) <= _MOST_TITLE_WORDS and ":" not in words
    )
    return _TITLE_RANK if words.rstrip("* ").endswith(":") or is_a_bare_title else _PLAIN_RANK

"""Recognises a line in which an earlier day's date became today's. Pure, but for `today`."""

import re
from collections.abc import Iterable
from datetime import UTC, date, datetime
from functools import lru_cache
from itertools import product
from typing import NamedTuple

_DAYS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%Y\u5e74%m\u6708%d\u65e5"),
    *("%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%m/%d/%y", "%d/%m/%y", "%d.%m.%y"),
    *("%b %d %Y", "%b %d, %Y", "%B %d %Y", "%B %d, %Y", "%b. %d, %Y"),
    *("%d %b %Y", "%d %b, %Y", "%d %B %Y", "%d %B, %Y", "%d of %B %Y", "%d-%b-%Y"),
)
_WEEKDAYS = ("{}", "%a {}", "%a, {}", "%A {}", "%A, {}", "{} (%a)", "{} (%A)", "{}, %A", "{} %A")
_FORMATS = [weekday.format(day) for weekday, day in product(_WEEKDAYS, _DAYS)]
_ORDINAL_SUFFIX = re.compile(r"(?<=\d)(st|nd|rd|th)\b")


class _Spelling(NamedTuple):
    text: str
    written_with: str
    read_with: str  # strptime has no code for a number without padding


def today() -> set[date]:
    """Return the local date and the one in UTC, since a client may write either."""
    return {date.today(), datetime.now(UTC).date()}


def is_new_day(old: str, new: str, days: Iterable[date]) -> bool:
    """Whether the lines differ only in that an earlier date became one of `days`, spelled the same way."""
    old = _ORDINAL_SUFFIX.sub("", old)
    new = _ORDINAL_SUFFIX.sub("", new)
    for day in days:
        for spelling in _spellings(day):
            old_date = _replaced_by(spelling.text, old, new) if spelling.text in new else ""
            earlier = _parsed(old_date, spelling.read_with) if old_date else None
            if earlier and earlier < day and earlier.strftime(spelling.written_with) == old_date:
                return True
    return False


@lru_cache(maxsize=2)
def _spellings(day: date) -> list[_Spelling]:
    spellings = []
    for padded in _FORMATS:
        unpadded = padded.replace("%d", "%-d").replace("%m", "%-m")
        spellings += [_Spelling(day.strftime(each), each, padded) for each in (padded, unpadded)]
    return spellings


def _replaced_by(text: str, old: str, new: str) -> str:
    """Return what `old` holds where `new` holds `text`. Empty if they differ elsewhere too."""
    around = re.split(rf"(?<!\d){re.escape(text)}(?!\d)", new)
    if len(around) == 1:
        return ""
    length = (len(old) - sum(map(len, around))) // (len(around) - 1)
    replaced = old[len(around[0]) :][:length]
    return replaced if replaced.join(around) == old else ""


def _parsed(text: str, date_format: str) -> date | None:
    try:
        return datetime.strptime(text, date_format).date()
    except ValueError:
        return None

"""Sums up the recent warnings and errors of the log, and the last error of the service's stderr."""

import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from qmlxd.core.request import Json
from qmlxd.ctl.report import known_text

_MAX_LINES = 2000
_MAX_KINDS = 20
_MAX_FRAMES = 4
_LEVEL = re.compile(rb'"level": ?"(?:warning|error|critical)"')
_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d")
_FRAME = re.compile(r"^  File .*\n(?:    .*\n)*", re.MULTILINE)
_PLACE = re.compile(r'  File ".*/(qmlxd|mlx|mlx_lm|mlx_vlm)/([\w/]{1,100}\.py)", line (\d{1,5}),')


def recent(log_file: Path) -> list[Json]:
    """List the kinds of warning, each with its count and its last time. The newest comes last.

    Errors are the last to be left out, so that a flood of refusals does not hide a crash.
    """
    kinds: dict[str, Json] = {}
    for line in _warnings_in(log_file):
        warning = _known_parts(line)
        kind = json.dumps({name: value for name, value in warning.items() if name == "status" or type(value) is str})
        count = kinds.pop(kind, {}).get("count", 0) + 1
        time = _TIME.match(str(line.get("timestamp")))
        kinds[kind] = {"last": time and f"{time[0]}Z", "count": count, "level": warning.pop("level", "")}
        kinds[kind] |= {"event": warning.pop("event", ""), "fields": warning}
    chosen = sorted(kinds, key=lambda kind: kinds[kind]["level"] != "warning")[-_MAX_KINDS:]
    return [warning for kind, warning in kinds.items() if kind in chosen]


def _warnings_in(log_file: Path) -> Iterator[Json]:
    lines = deque[bytes](maxlen=_MAX_LINES)
    for path in (log_file.with_name(f"{log_file.name}.1"), log_file):  # it may have just rotated
        with suppress(OSError), path.open("rb") as file:
            lines.extend(filter(_LEVEL.search, file))
    for line in lines:
        with suppress(ValueError, TypeError, RecursionError):
            yield dict(json.loads(line))


def _known_parts(line: Json) -> Json:
    warning = known_text.fields(line, words=("level", "code", "client"), messages=("event", "error", "reason", "why"))
    if "route" in line:
        warning["route"] = known_text.word(str(line["route"]).partition(" ")[2])
    if "exception" in line:
        traceback = str(line["exception"])
        warning["exception"] = known_text.message(_FRAME.split(traceback)[-1])
        warning["at"] = " < ".join(reversed(list(_places(traceback))[-_MAX_FRAMES:]))
    return warning


def _places(traceback: str) -> Iterator[str]:
    """Yield a traceback's lines in qmlxd and MLX's libraries, the outermost first, if such files are installed."""
    for frame in _FRAME.findall(traceback):
        if place := _PLACE.match(frame):
            package, file, line = place.groups()
            spec = find_spec(package)
            folders = spec and spec.submodule_search_locations
            if any(Path(f"{folder}/{file}").is_file() for folder in folders or ()):
                yield f"{package}/{file}:{line}"

"""Writes tool calls into an assistant message's text, for a template that has no place for them."""

import json
from collections.abc import Callable
from contextlib import suppress

from qmlxd.core.formats.output_format import LibraryParser, OutputFormat
from qmlxd.core.request import Json

CallWriter = Callable[[list[Json]], str]  # each call has a name and arguments
_PROBE: Json = {"name": "f", "arguments": {"x": "y"}}


def as_plain_json(calls: list[Json]) -> str:
    return "\n".join(json.dumps(call, ensure_ascii=False) for call in calls)


def writer_for(output_format: OutputFormat) -> CallWriter:
    """Choose a form of call that the model's own parser reads back, since a model imitates its history."""
    start = output_format.call_start
    end = output_format.call_end

    def marked_json(calls: list[Json]) -> str:
        return "\n".join(f"{start}\n{as_plain_json([call])}\n{end}" for call in calls)

    def marked_python(calls: list[Json]) -> str:
        return f"{start}[{', '.join(map(_as_python, calls))}]{end}"

    writers = {"json": marked_json, "python": marked_python}
    if syntax := output_format.template_adapter.call_syntax:
        return writers[syntax]
    for writer in writers.values():
        if _is_read_back(writer([_PROBE]), output_format.library_parser):
            return writer
    return as_plain_json


def _as_python(call: Json) -> str:
    arguments = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in call["arguments"].items()]
    return f"{call['name']}({', '.join(arguments)})"


def _is_read_back(text: str, parser: LibraryParser | None) -> bool:
    with suppress(Exception):  # mlx-lm's parsers raise all kinds
        return parser is not None and parser.parse(text, []) in (_PROBE, [_PROBE])
    return False

"""Reduces text to the parts that stand in qmlxd's source, whose string literals are the allowlist.

A message keeps its own wording, and each value that was put into it becomes an ellipsis.
"""

import ast
import builtins
import errno
import itertools
import os
import re
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import qmlxd
from qmlxd.core.request import Json

OMITTED = "…"
_MIN_PHRASE_LENGTH = 12  # a shorter one may well be part of a user's sentence
_MAX_TEXT_LENGTH = 2000
# What Metal, MLX, Python and msgspec say as they fail.
_LIBRARY_PHRASES = (
    *("[METAL]", "[metal::malloc]", "Command buffer execution failed", "Insufficient Memory", "GPU Timeout Error"),
    *("Impacting Interactivity", "Resource limit", "greater than the maximum allowed buffer size", "libc++abi"),
    *("Fatal Python error", "Segmentation fault", "No module named", "Library not loaded", "Symbol not found"),
    *("Invalid enum value", "Invalid value", "Object missing required field"),
)
_FIGURE = re.compile(r"(?<![\w/.])(?:\d[\d,.]* (?:[KMGT]iB|B|tokens)|(?:macOS|port|line|column) \d[\d.]*)\b")
_JSON_TYPES = r"`(?:str|int|float|bool|null|array|object| \| )+`"
_WRONG_TYPE = re.compile(rf"Expected {_JSON_TYPES}(?:, got {_JSON_TYPES})?")
_FIELD = re.compile(r"`[a-z_]+(?:\.[a-z_]+|\[\d{1,4}\])*`:? ?")  # with which a refusal begins
_SIZE = re.compile(r"\d{1,4}(?:\.\d)? (?:[KMGT]i)?B")
_SIZE_FIELDS = ("needs", "working_set", "kept", "cache_limit")  # of the log


class _Source(NamedTuple):
    words: set[str]  # every string literal, and the names of fields
    phrases: set[str]  # what may be recognised inside a longer text
    doctor_phrases: set[str]  # those, and the short pieces of doctor's findings and of the settings' errors


@cache
def _source() -> _Source:
    words: set[str] = set()
    phrases = {*_LIBRARY_PHRASES, *map(os.strerror, errno.errorcode)}
    phrases.update(name for name in dir(builtins) if name.endswith("Error"))
    pieces: set[str] = set()
    for file in Path(qmlxd.__file__).parent.rglob("[!.]*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            match node:
                case ast.Constant(str(text)):
                    words.add(text)
                    if " " in text.strip() and len(text) >= _MIN_PHRASE_LENGTH:
                        phrases.add(text)
                    elif " " in text and text.strip() and file.parent.name in ("doctor", "settings"):
                        pieces.add(text)
                case ast.keyword(str(name)) | ast.AnnAssign(ast.Name(name)):
                    words.add(name)
                case ast.ClassDef(name) if name.endswith("Error"):
                    phrases.add(name)
    return _Source(words, phrases, phrases | pieces)


def word(value: object) -> str:
    """Return a value if all of it is one of our literals, and else an ellipsis."""
    return value if isinstance(value, str) and value in _source().words else OMITTED


def message(value: object) -> str:
    """Keep only our own phrases of an error or a log event. Even its numbers go: they may be a request's."""
    text = str(value)[:_MAX_TEXT_LENGTH]
    if text in _source().words:
        return text
    spans = [found.span() for found in _WRONG_TYPE.finditer(text)]
    field = _FIELD.match(text)
    if field and _source().words.issuperset(re.findall("[a-z_]+", field[0])):
        spans.append(field.span())
    return _joined(piece if is_known else OMITTED for piece, is_known in _split(text, _source().phrases, spans))


def finding(detail: str) -> str:
    """Keep the wording and the figures of one of doctor's findings, which never quotes a request."""
    text = detail[:_MAX_TEXT_LENGTH]
    figures = [found.span() for found in _FIGURE.finditer(text)]
    pieces = _split(text, _source().doctor_phrases, figures)
    return _joined(piece if is_known else word(piece) for piece, is_known in pieces)


def fields(record: object, words: Collection[str] = (), messages: Collection[str] = ()) -> Json:
    """Keep a JSON object's numbers and sizes, and what is known of the fields named in `words` and `messages`."""
    kept: Json = {}
    for name, value in record.items() if isinstance(record, dict) else ():
        if word(name) != name or value is None:
            continue
        if name in words:
            kept[name] = word(value)
        elif name in messages:
            kept[name] = message(value)
        elif isinstance(value, int | float) or (name in _SIZE_FIELDS and _SIZE.fullmatch(str(value))):
            kept[name] = value
    return kept


def _split(text: str, phrases: set[str], spans: Iterable[tuple[int, int]]) -> list[tuple[str, bool]]:
    """Cut a text into pieces, each with whether the phrases or the spans cover it."""
    covered = {index for start, end in spans for index in range(start, end)}
    for phrase in phrases:
        if phrase in text:
            whole_words = rf"(?!\w(?<=[\w/]\w)){re.escape(phrase)}(?!(?<=\w)\w)"  # never a part of the user's name
            covered.update(index for found in re.finditer(whole_words, text) for index in range(*found.span()))
    runs = itertools.groupby(range(len(text)), covered.__contains__)
    return [("".join(text[index] for index in run), is_known) for is_known, run in runs]


def _joined(pieces: Iterable[str]) -> str:
    return " ".join("".join(pieces).split())

"""Reads JSON as clients and models write it: in odd encodings, deeply nested, or cut short. Pure.

One call into C holds the interpreter until it returns. So long text is scanned in slices, and its values are counted
before it is parsed.
"""

import codecs
import json
import math
import re
import string
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec

from qmlxd.core.request import Json

MAX_DEPTH = 256
MAX_VALUES = 1_000_000
MAX_DIGITS = 8_000_000
_SCAN_CHARACTERS = 2**16
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_BEFORE_KEY = re.compile(r'\s*[{,]\s*(?=")')
_BEFORE_VALUE = re.compile(r"\s*:\s*")


class TooManyValuesError(ValueError):
    """JSON that is too costly to parse: it would block other threads, and take 25 times its text in memory."""


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not a finite number")
    return number


class SpelledFloat(float):
    """A float that remembers its JSON text, such as `1.10`."""

    def __init__(self, text: str) -> None:
        _finite(text)
        self.text = text

    def exact(self) -> Decimal:
        """Return the value without rounding, or the float's if the exponent is too large for a Decimal."""
        try:
            return Decimal(self.text)
        except ArithmeticError:
            return Decimal(self)


_LENIENT = json.JSONDecoder(strict=False, parse_constant=_finite, parse_float=_finite)
_SPELLED = json.JSONDecoder(strict=False, parse_constant=_finite, parse_float=SpelledFloat)
_ENCODER = json.JSONEncoder(ensure_ascii=False)


def loads(data: bytes | bytearray | str, spelled: bool = False) -> Any:
    """Parse JSON, or raise ValueError. Lone surrogates become U+FFFD, so every string can be encoded.

    With `spelled`, each float is a SpelledFloat.
    """
    if len(data) > MAX_VALUES:
        check_values([data])
    try:
        value = _without_surrogates(_SPELLED.decode(_as_text(data))) if spelled else _decode(data)
        if _depth(value) <= MAX_DEPTH:
            return value
    except RecursionError:
        pass
    raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")


def _decode(data: bytes | bytearray | str) -> Any:
    """Parse with msgspec, which is fast and strict, and then leniently if that fails."""
    try:
        return msgspec.json.decode(data)
    except ValueError:
        return _without_surrogates(_LENIENT.decode(_as_text(data)))


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, str) and not value.isascii():
        starts = range(0, len(value), _SCAN_CHARACTERS)
        return "".join(_LONE_SURROGATE.sub("\ufffd", value[start : start + _SCAN_CHARACTERS]) for start in starts)
    if isinstance(value, dict):
        return {_without_surrogates(key): _without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_surrogates, value))
    return value


def _as_text(data: bytes | bytearray | str) -> str:
    return data if isinstance(data, str) else data.decode(json.detect_encoding(data), "surrogatepass")


def check_values(texts: Iterable[bytes | bytearray | str]) -> None:
    """Raise TooManyValuesError if these JSON texts together hold too many values or digits.

    Nothing is parsed: one value follows each comma and each opening bracket.
    """
    count = 0
    digits = 0
    for text in texts:
        for outside in _outside_strings(text):
            count += outside.count(",") + outside.count("[") + outside.count("{")
            count -= outside.count("[]") + outside.count("{}")
            if count >= MAX_VALUES:
                raise TooManyValuesError(f"more than {MAX_VALUES:,} JSON values")
            digits += sum(map(outside.count, string.digits))
            if digits > MAX_DIGITS:
                raise TooManyValuesError(f"numbers of more than {MAX_DIGITS:,} digits in all")


def _slices(data: bytes | bytearray | str) -> Iterator[str]:
    starts = range(0, len(data), _SCAN_CHARACTERS)
    if isinstance(data, str):
        return (data[start : start + _SCAN_CHARACTERS] for start in starts)
    view: Any = memoryview(data)
    slices = (view[start : start + _SCAN_CHARACTERS] for start in starts)
    return codecs.iterdecode(slices, json.detect_encoding(data), "surrogatepass")


def _outside_strings(data: bytes | bytearray | str) -> Iterator[str]:
    """Yield JSON text in slices, with each string shrunk to a quote."""
    in_string = False
    backslash = ""
    for text in _slices(data):
        piece = backslash + text
        if "\\" in piece:
            piece = piece.replace("\\\\", "").replace('\\"', "")
        backslash = "\\" if piece.endswith("\\") else ""
        parts = piece.split('"')
        first_outside = 1 if in_string else 0
        yield '"'.join(parts[first_outside::2])
        if len(parts) % 2 == 0:
            in_string = not in_string


def _depth(value: Any) -> int:
    depth = 0
    level = [value]
    while True:
        containers = [item for item in level if type(item) in (dict, list)]
        if not containers:
            return depth
        depth += 1
        level = []
        for container in containers:
            level.extend(container.values() if type(container) is dict else container)


def arguments(value: Any, spelled: bool = False) -> Json:
    """Read a call's arguments as an object. Of JSON that is cut short, only the finished members are kept."""
    if isinstance(value, str):
        try:
            value = loads(value, spelled)
        except TooManyValuesError:
            return {}
        except ValueError:
            value = _finished_members(value, spelled)
    return value if isinstance(value, dict) else {}


def raw_arguments(text: str) -> msgspec.Raw:
    """Prepare a call's arguments for a response that holds them as an object, with no number rounded."""
    return msgspec.Raw(dumps_as_spelled(arguments(text, spelled=True)))


def _finished_members(text: str, spelled: bool) -> Any:
    end = 0
    with suppress(ValueError, RecursionError):
        while True:
            end = _end_of_member(text, end)
    try:
        return loads(text[:end] + "}", spelled)
    except ValueError:
        return {}


def _end_of_member(text: str, start: int) -> int:
    """Find the end of the object member that follows `start`, or raise ValueError if it is not whole."""
    end = start
    for separator in (_BEFORE_KEY, _BEFORE_VALUE):
        found = separator.match(text, end)
        if not found:
            raise ValueError("no member follows")
        _, end = _LENIENT.raw_decode(text, found.end())
    return end


def dumps(value: Any) -> str:
    return _ENCODER.encode(value)


def dumps_as_spelled(value: Any) -> str:
    """Write a value from `loads` in the layout of `dumps`, with each SpelledFloat's own digits."""
    compact = msgspec.json.encode(value, enc_hook=lambda number: msgspec.Raw(number.text))
    return msgspec.json.format(compact, indent=0).decode()

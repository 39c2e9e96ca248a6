"""Tool calls, read from text as it is generated.

A reader is given the text from a call's opening on. The end of the reply is a character, END or
CUT, so that a pattern can ask for it like any other.
"""

from typing import Protocol

import regex

from qmlxd import jsontext
from qmlxd.dialect import Dialect
from qmlxd.events import Arguments, CallStart, Part, Text
from qmlxd.reply import values
from qmlxd.request import Json, Tool

END, CUT = "\udc10", "\udc11"  # the model ended its turn; the output limit fell here
NAME = r"[^<>\n\udc10\udc11]{1,200}"
OPENING = regex.compile(rf"(?P<wrapped><tool_call>\s*)?<function=(?P<name>{NAME})>")

_PARAMETER = rf"<parameter=(?P<key>{NAME})>"
# After </tool_call> and other text, one more </parameter> would show that all of it was inside the value.
_CLOSING = (
    rf"</function>(?P<closed>\s*</tool_call>|)"
    rf"(?:\s*(?:{END}|<tool_call>|<function=)"
    rf"|(?<=</tool_call>)(?:(?!</parameter>).)*?(?:[{END}{CUT}]|<tool_call>))"
)
_VALUE_END = regex.compile(
    rf"\n?</parameter>\s*(?:{_PARAMETER}|{_CLOSING}|(?P<closed>(?:</tool_call>)?)\s*{END}"
    rf"|(?P<cut>(?:</function>\s*)?(?:<[^<>\s]{{0,200}})?{CUT}))"
    rf"|\n</function>(?P<closed>\s*</tool_call>)\s*{END}",
    regex.DOTALL,
)
_MAY_END_VALUE = regex.compile(r"[\n<]")
_NEXT_TAG = regex.compile(rf"{_PARAMETER}|</tool_call>|</function>(?=\s*(?:[^\s<{CUT}]|<[^/{CUT}]))|[{END}{CUT}]")


class Reader(Protocol):
    finished: bool  # it wants no more text
    whole: bool  # the model finished the call

    def feed(self, text: str, out: list[Part]) -> str:
        """Read what can be read, and return the rest."""


class QwenReader:
    """Streams the JSON of one <function=...> call. A tag ends a value only when the right structure follows."""

    def __init__(self, name: str, schema: Json, out: list[Part]) -> None:
        self.finished = self.whole = False
        self._schema = schema
        self._keys: list[str] = []
        self._types: frozenset[str] | None = None  # of the open value
        self._value = ""  # held until it is known to be text
        self._streaming = self._fresh = False
        out += [CallStart(name), Arguments("{")]

    def feed(self, text: str, out: list[Part]) -> str:
        while text and not self.finished:
            rest = self._between(text, out) if self._types is None else self._in_value(text, out)
            if len(rest) == len(text):
                break
            text = rest
        return text

    def _between(self, text: str, out: list[Part]) -> str:
        if not (tag := _NEXT_TAG.search(text)):
            return text
        if tag["key"]:
            self._open(tag["key"], out)
        elif tag[0] == CUT:
            self.finished = True
        else:
            self._close(out)
        return text[tag.start() :] if tag[0] in (END, CUT) else text[tag.end() :]

    def _open(self, key: str, out: list[Part]) -> None:
        key = key.strip()
        out.append(Arguments(f"{', ' if self._keys else ''}{jsontext.dumps(key)}: "))
        self._keys.append(key)
        self._types, self._value, self._streaming, self._fresh = values.types_of(key, self._schema), "", False, True

    def _close(self, out: list[Part]) -> None:
        out.append(Arguments("}"))
        self.finished = self.whole = True

    def _in_value(self, text: str, out: list[Part]) -> str:
        if self._fresh:
            self._fresh = False
            if text[0] == "\n":
                return text[1:]
        for candidate in _MAY_END_VALUE.finditer(text):
            if not (end := _VALUE_END.match(text, candidate.start(), partial=True)):
                continue
            if end.partial and text[-1] in (END, CUT):
                continue
            if not end.partial and end["key"] and end["key"].strip() in self._keys:
                continue
            self._add(text[: end.start()], out)
            if end.partial:
                return text[end.start() :]
            self._end_value(out)
            if end["key"]:
                return text[end.start("key") - len("<parameter=") :]
            if end["cut"]:
                self.finished = True
                return CUT
            self._close(out)
            return text[end.end("closed") :]
        if text[-1] not in (END, CUT):
            self._add(text, out)
            return ""
        self._add(text[:-1], out)
        self.finished = True
        return text[-1]

    def _add(self, text: str, out: list[Part]) -> None:
        assert self._types
        if not self._streaming:
            self._value += text
            if not (self._value and values.surely_text(self._value, self._types)):
                return
            text, self._streaming = self._value, True
            out.append(Arguments('"'))
        if text:
            out.append(Arguments(jsontext.dumps(text)[1:-1]))

    def _end_value(self, out: list[Part]) -> None:
        assert self._types
        out.append(Arguments('"' if self._streaming else jsontext.dumps(values.convert(self._value, self._types))))
        self._types = None


class BlockReader:
    """Gathers another family's call and hands it to mlx-lm's parser. What does not parse is text."""

    def __init__(self, dialect: Dialect, tools: list[Tool]) -> None:
        self.finished = self.whole = False
        self._dialect, self._specs = dialect, [tool.spec() for tool in tools]
        self._tried = 0

    def feed(self, text: str, out: list[Part]) -> str:
        closer = self._dialect.call_end
        while closer and (at := text.find(closer, self._tried)) >= 0:
            self._tried = at + 1  # the marker may stand inside a string
            if self._parse(text[:at], out):
                return text[at + len(closer) :]
        if not text.endswith((END, CUT)):
            return text
        if text[-1] == CUT or not self._parse(text[:-1], out):
            out.append(Text(self._dialect.call_start + text[:-1]))
        self.finished = True
        return text[-1]

    def _parse(self, text: str, out: list[Part]) -> bool:
        parse = self._dialect.parse_call
        try:
            parsed = parse(text, self._specs) if parse else jsontext.loads(text)
            calls = [(call["name"], call.get("arguments")) for call in (parsed if type(parsed) is list else [parsed])]
            calls = jsontext.loads(jsontext.dumps(calls))
        except Exception:  # noqa: BLE001 - each family's parser raises its own kinds
            return False
        if not calls or not all(isinstance(name, str) for name, _ in calls):
            return False
        for name, arguments in calls:
            out += [CallStart(name), Arguments(jsontext.dumps(jsontext.arguments(arguments)))]
        self.finished = self.whole = True
        return True

"""Tool calls, read from text as it is generated.

A reader is given the text from a call's opening on. The end of the reply is a character, END or
CUT, so that a pattern can ask for it like any other.
"""

from typing import Any, Protocol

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
_VALUE_END = regex.compile(
    rf"\n?</parameter>\s*(?:{_PARAMETER}|(?P<closer></function>(?P<wrapped>\s*</tool_call>)?)"
    rf"|(?P<cut>(?:<[^<>\s]{{0,200}})?{CUT}))"
    # The model left a closing tag out.
    rf"|(?:\n?</parameter>(?:\s*</tool_call>)?|\n</function>\s*</tool_call>)\s*(?P<next>{END}|<tool_call>)"
)
# What follows a call's closing tags shows whether they were inside the value.
_SEQUEL = regex.compile(rf"(?P<inside></parameter>\s*(?:<parameter=|</function>))|<tool_call>|<function=|[{END}{CUT}]")
_SEQUEL_CHARACTERS = 400
_QUOTED_CALL = regex.compile(rf"<function={NAME}>\n<parameter=|</function>")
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
        self._schema, self._declared = schema, values.properties(schema)
        self._keys: list[str] = []
        self._types: frozenset[str] | None = None  # of the open value
        self._value = ""  # held until it is known to be text
        self._streaming = self._fresh = False
        self._quoting = False  # the value is in the middle of an example of a call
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
        self._types = values.types_of(self._declared.get(key), self._schema)
        self._value, self._streaming, self._fresh, self._quoting = "", False, True, False

    def _close(self, out: list[Part]) -> None:
        out.append(Arguments("}"))
        self.finished = self.whole = True

    def _in_value(self, text: str, out: list[Part]) -> str:
        if self._fresh:
            self._fresh = False
            if text[0] == "\n":
                return text[1:]
        for at in (candidate.start() for candidate in _MAY_END_VALUE.finditer(text)):
            end = _VALUE_END.match(text, at, partial=True)
            quoted = _QUOTED_CALL.match(text, at, partial=True)
            ends = None if (end and end.partial) or (quoted and quoted.partial) else bool(end) and self._ends(end, text)
            if ends is None and not text.endswith((END, CUT)):
                self._add(text[:at], out)
                return text[at:]
            if ends and end:
                self._add(text[:at], out)
                self._end_value(out)
                return self._after_value(end, text, out)
            if quoted and not quoted.partial:
                self._quoting = quoted[0] != "</function>"
        if text[-1] not in (END, CUT):
            self._add(text, out)
            return ""
        self._add(text[:-1], out)
        self.finished = True
        return text[-1]

    def _ends(self, tags: Any, text: str) -> bool | None:
        """Whether these tags end the value. None when more text is needed to tell."""
        if self._quoting and not text[tags.end() - bool(tags["next"]) :].lstrip().startswith(END):
            return False if tags["key"] or tags["next"] or text[tags.end() :].strip() not in "</tool_call>" else None
        if key := tags["key"] and tags["key"].strip():
            return key not in self._keys and (key in self._declared or tags[0].startswith("\n") or not self._declared)
        if not tags["closer"]:
            return True
        if sequel := _SEQUEL.search(text, tags.end(), tags.end() + _SEQUEL_CHARACTERS):
            return not sequel["inside"]
        return bool(tags["wrapped"]) if len(text) >= tags.end() + _SEQUEL_CHARACTERS else None

    def _after_value(self, tags: Any, text: str, out: list[Part]) -> str:
        if tags["key"]:
            return text[tags.start("key") - len("<parameter=") :]
        rest = text[tags.end() :].lstrip()
        cut_before_end = rest.endswith(CUT) and not (tags["wrapped"] or tags["next"]) and rest[:-1] in "</tool_call>"
        if tags["cut"] or cut_before_end:
            self.finished = True
            return CUT
        self._close(out)
        return text[tags.start("next") if tags["next"] else tags.end() :]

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
        opener, closer = self._dialect.call_start, self._dialect.call_end
        while closer and (at := text.find(closer, self._tried)) >= 0:
            self._tried = at + 1  # the marker may stand inside a string
            prose, again, call = text[:at].rpartition(opener)
            if self._parse(text[:at], out):
                return text[at + len(closer) :]
            if again and self._parse(call, calls := list[Part]()):  # the first opener was only mentioned
                out += [Text(opener + prose.rstrip("\n")), *calls]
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

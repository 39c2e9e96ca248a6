"""Reads arguments that are written as literals: in JSON, or in a notation like it. Strings stream."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import regex

from qmlxd.core.request import Json
from qmlxd.reply.arguments import literals
from qmlxd.reply.arguments.call_object import ARGUMENT_KEYS, name_and_arguments
from qmlxd.reply.arguments.writer import Spelling
from qmlxd.reply.calls.matching import GAP, NEVER, Pattern
from qmlxd.reply.calls.reader import MalformedError, Steps, StreamingCallReader
from qmlxd.reply.text_buffer import CUT, END
from qmlxd.util import jsontext

OnText = Callable[[str], None]

OPEN_BRACE = regex.compile(r"\{")
CLOSE_BRACE = regex.compile(r"\}")
OPEN_BRACKET = regex.compile(r"\[")
CLOSE_BRACKET = regex.compile(r"\]")
COMMA = regex.compile(",")
_MAX_DEPTH = 128  # each level takes three frames of Python's stack
_CALL_OBJECT_END = regex.compile(r"\}|(?=</)")  # Qwen may forget the last brace before its closing tag
_OPEN_SEQUENCE = regex.compile(r"[\[(]")
_CLOSE_SEQUENCE = regex.compile(r"[\])]")
_SCALAR = regex.compile(rf"[\w.+-]{{1,1000}}(?={GAP}[,\])}}])")
_BACKSLASH = regex.compile(r"\\")
_ESCAPE = regex.compile(rf"\\(?:u[0-9a-fA-F]{{4}}|[^u{END}{CUT}])")
_HIGH_SURROGATE = regex.compile(r"\\u[dD][89abAB]")
_LOW_SURROGATE = regex.compile(r"\\u[dD][c-fC-F][0-9a-fA-F]{2}")


class LiteralCallReader(StreamingCallReader):
    """Reads JSON. Another notation overrides the patterns, and how a string is escaped and ended."""

    quote = regex.compile("[\"']")
    bare_key = NEVER
    after_key = regex.compile(":")
    # Under a grammar, what must follow a quote for it to end its string. With None, any quote does.
    after_string_in_grammar: Pattern | None = None

    def read_json_calls(self) -> Steps[None]:
        """Read an object with a call's name and arguments, or a list of them."""
        if (yield from self.accept(OPEN_BRACKET)):
            yield from self.read_items(CLOSE_BRACKET, self._read_json_call)
        else:
            yield from self._read_json_call()

    def _read_json_call(self) -> Steps[None]:
        """Stream the arguments if the name comes before them, and otherwise send the call whole."""
        members: Json = {}

        def read_member() -> Steps[None]:
            key = yield from self.read_key()
            may_stream = key in ARGUMENT_KEYS and self.between_calls and isinstance(members.get("name"), str)
            if may_stream and (yield from self.accept(OPEN_BRACE)):
                self.start_call(members["name"])
                yield from self.read_items(CLOSE_BRACE, self.read_argument)
            else:
                members[key] = yield from self._read_value(0, on_json=lambda _: None)

        yield from self.expect(OPEN_BRACE)
        yield from self.read_items(_CALL_OBJECT_END, read_member)
        if self.between_calls:
            try:
                name, arguments = name_and_arguments(members)
            except ValueError as error:
                raise MalformedError from error
            self.start_call(name)
            self.arguments.add_object(arguments)
        self.end_call()

    def read_call(self, name: str, closer: Pattern = CLOSE_BRACE) -> Steps[None]:
        """Read a call from just inside the bracket that opens its arguments."""
        self.start_call(name)
        yield from self.read_items(closer, self.read_argument)
        self.end_call()

    def read_items(self, closer: Pattern, read_item: Callable[[], Steps[None]]) -> Steps[None]:
        """Read items with commas between them, and their closing bracket."""
        while not (yield from self.accept(closer)):
            yield from read_item()
            if not (yield from self.accept(COMMA)):
                yield from self.expect(closer)
                return

    def read_argument(self) -> Steps[None]:
        key = yield from self.read_key()
        quote = yield from self.open_string()
        if quote:
            self.arguments.open_text(key, Spelling.QUOTED)
            yield from self._read_string(quote, self.arguments.add_text, is_argument=True)
            self.arguments.end_text()
        else:
            self.arguments.open_nested(key)
            value = yield from self._read_value(1, self.arguments.add_nested)
            self.arguments.add_object({key: value})

    def read_key(self) -> Steps[str]:
        quote = yield from self.open_string()
        if quote:
            key = yield from self._whole_string(quote)
        else:
            key = (yield from self.expect(self.bare_key))[0].rstrip()
        yield from self.expect(self.after_key)
        return key

    def _read_value(self, depth: int, on_json: OnText) -> Steps[Any]:
        """Read any value, and meanwhile pass it on as JSON."""
        if depth > _MAX_DEPTH:
            raise MalformedError
        members: Json = {}
        items: list[Any] = []

        def read_member() -> Steps[None]:
            key = yield from self.read_key()
            on_json(f"{',' if members else ''}{jsontext.dumps(key)}:")
            members[key] = yield from self._read_value(depth + 1, on_json)

        def read_item() -> Steps[None]:
            on_json("," if items else "")
            items.append((yield from self._read_value(depth + 1, on_json)))

        if quote := (yield from self.open_string()):
            return (yield from self._whole_string(quote, on_json))
        if (yield from self.match(OPEN_BRACE)):
            on_json("{")
            yield from self.read_items(CLOSE_BRACE, read_member)
            on_json("}")
            return members
        if (yield from self.match(_OPEN_SEQUENCE)):
            on_json("[")
            yield from self.read_items(_CLOSE_SEQUENCE, read_item)
            on_json("]")
            return items
        value = yield from self._read_scalar()
        on_json(jsontext.dumps_as_spelled(value))
        return value

    def _read_scalar(self) -> Steps[Any]:
        if scalar := (yield from self.look(_SCALAR)):
            with suppress(ValueError):
                value = literals.parse(scalar[0])
                self.take(scalar.end())
                return value
        return (yield from self.read_other_value())

    def read_other_value(self) -> Steps[Any]:
        """Read what is no string, container, number, boolean or null."""
        yield from self.expect(NEVER)

    # Strings

    def open_string(self) -> Steps[str]:
        """Take the quote that opens a string, if one comes next, and return it."""
        found = yield from self.accept(self.quote)
        return found[0] if found else ""

    def has_escapes(self, quote: str) -> bool:
        return True

    def after_string(self, is_argument: bool, holds_quote: bool) -> Pattern | None:
        """Choose what must follow a quote for it to end its string. With None, any quote does."""
        return None

    def _whole_string(self, quote: str, on_json: OnText = lambda _: None) -> Steps[str]:
        texts: list[str] = []

        def on_text(text: str) -> None:
            texts.append(text)
            on_json(jsontext.dumps(text)[1:-1])

        on_json('"')
        yield from self._read_string(quote, on_text, is_argument=False)
        on_json('"')
        return "".join(texts)

    def _read_string(self, quote: str, on_text: OnText, is_argument: bool) -> Steps[None]:
        stop = regex.compile(regex.escape(quote) + (r"|\\" if self.has_escapes(quote) else ""))
        holds_quote = False
        while found := (yield from self.take_until(stop, on_text)):
            if found[0] != quote:
                on_text((yield from self.read_escape()))
                continue
            self.take(len(quote))
            follower = self.after_string_in_grammar
            if not self.follows_grammar:
                follower = self.after_string(is_argument, holds_quote)
            if follower is None or (yield from self.look(follower)):
                return
            holds_quote = True
            on_text(quote)
        raise MalformedError

    def read_escape(self) -> Steps[str]:
        """Read the text that starts at a backslash. One that escapes nothing, as in a regular expression, is kept."""
        found = (yield from self.match(_ESCAPE)) or (yield from self.expect(_BACKSLASH))
        escape = found[0]
        if _HIGH_SURROGATE.match(escape) and (low := (yield from self.match(_LOW_SURROGATE))):
            escape += low[0]
        try:
            return str(jsontext.loads(f'"{escape}"'))
        except ValueError:
            return "'" if escape == r"\'" else escape

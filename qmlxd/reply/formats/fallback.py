"""Reads the calls of a family that has no format of ours, with transformers' parser or mlx-lm's. They arrive whole."""

from typing import Any

import regex

from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.request import Json
from qmlxd.reply.arguments.values import Unquoted
from qmlxd.reply.calls.matching import Pattern
from qmlxd.reply.calls.reader import Steps, StreamingCallReader
from qmlxd.util import jsontext

_TAGGED_VALUE = regex.compile(
    r"<(?P<prefix>\w*)arg_key>(?P<key>[^<]*)</\w*arg_key>\s*<\w*arg_value>(?P<text>.*?)</(?P=prefix)arg_value>"
    r"|<(?P<tag>(?:\w+:)?param(?:eter)?) name=(?P<key>[^<>]*)>(?P<text>.*?)</(?P=tag)>",
    regex.DOTALL,
)
_QUOTING_FORMAT = regex.compile(r"[^<]*[{(\[]|<\|")  # JSON or Python, where such tags can only be in a string


class LibraryCallReader(StreamingCallReader):
    """Gathers text up to the first closing marker at which it parses, since an earlier one may stand in a string."""

    @classmethod
    def opener(cls, output_format: OutputFormat) -> Pattern:
        assert output_format.library_parser
        return regex.compile(output_format.library_parser.opener, regex.DOTALL)

    def read(self) -> Steps[None]:
        output_format = self.options.output_format
        assert output_format.library_parser
        closer = regex.compile(output_format.library_parser.closer or "(?!)", regex.DOTALL)
        opener = yield from self.expect(self.opener(output_format))
        calls: list[tuple[str, Json]] = []
        while not calls:
            found = yield from self.take_until(closer)
            has_closer = bool(found and self.take(len(found[0])))
            calls = self._parse(self.text_since(0))
            name = self.text_since(0).removeprefix(opener[0]).removesuffix(found[0] if found else "").strip()
            if not calls and has_closer and name in self.options.tools:  # some parsers demand an argument
                calls = [(name, {})]
            if not has_closer:
                break
        _restore_unquoted(self.text_since(0).removeprefix(opener[0]), [arguments for _, arguments in calls])
        for name, arguments in calls:
            self.start_call(name)
            self.arguments.add_object(arguments)
            self.end_call()

    def _parse(self, text: str) -> list[tuple[str, Json]]:
        """Return the name and the arguments of each call in the text, or none if it does not parse."""
        parser = self.options.output_format.library_parser
        assert parser
        specs = [tool.spec() for tool in self.options.tools.values()]
        try:
            parsed: Any = jsontext.loads(jsontext.dumps(parser.parse(text, specs)))  # it may hold what JSON cannot
            listed = parsed if isinstance(parsed, list) else [parsed]
            calls = [(call["name"], jsontext.arguments(call.get("arguments"), spelled=True)) for call in listed]
        except Exception:  # noqa: BLE001 - each family's parser raises its own kinds
            return []
        return calls if all(isinstance(name, str) for name, _ in calls) else []


def _restore_unquoted(text: str, calls: list[Json]) -> None:
    """Put back the text of values that stood between tags. The libraries' parsers strip it, and guess its type."""
    if _QUOTING_FORMAT.match(text):
        return
    tagged = list(_TAGGED_VALUE.finditer(text))
    members = [(arguments, key) for arguments in calls for key in arguments]
    if [found["key"].strip("\"' \n") for found in tagged] != [key for _, key in members]:
        return
    for found, (arguments, key) in zip(tagged, members, strict=True):
        if not found["text"].lstrip().startswith("<![CDATA["):
            arguments[key] = Unquoted(found["text"])

"""Splits text into Qwen's tags, however they are misspelt. It says what a lexeme looks like, never what it does."""

from enum import Enum, auto

import regex
from msgspec import Struct
from msgspec.structs import replace

from qmlxd.reply.text_buffer import CUT, END, TextBuffer


class LexemeKind(Enum):
    CALL = auto()  # <tool_call>
    FUNCTION = auto()  # <function=name>
    PARAMETER = auto()  # <parameter=name>, and the newline after it
    PARAMETER_END = auto()
    FUNCTION_END = auto()
    CALL_END = auto()
    OTHER_END = auto()  # a closing tag of any other name
    SPACE = auto()
    TEXT = auto()  # starts with something other than white space; a brace always starts a new lexeme
    TURN_END = auto()
    LIMIT = auto()  # the output limit, and the half of a tag that it cut


class Form(Enum):
    """How a tag is spelt."""

    WELL_FORMED = auto()
    MALFORMED = auto()  # a closing tag that is misspelt, or any tag with no `>`
    XML = auto()  # <parameter name="x">: a mistake, but more often a line of a real XML file


class Lexeme(Struct, frozen=True):
    """A tag, a run of white space or of text, or the end of the reply."""

    kind: LexemeKind
    text: str
    name: str = ""
    form: Form = Form.WELL_FORMED
    starts_line: bool = False


OPENERS = frozenset({LexemeKind.CALL, LexemeKind.FUNCTION, LexemeKind.PARAMETER})
OWN_CLOSERS = frozenset({LexemeKind.PARAMETER_END, LexemeKind.FUNCTION_END, LexemeKind.CALL_END})
CLOSERS = OWN_CLOSERS | {LexemeKind.OTHER_END}
CLOSERS_AND_SPACE = CLOSERS | {LexemeKind.SPACE}
REPLY_ENDS = frozenset({LexemeKind.TURN_END, LexemeKind.LIMIT})

_SPACE = regex.compile(r"\s+")
_TEXT = regex.compile(rf"(?s:.)[^<{{{END}{CUT}]*")
_TAG_START = regex.compile(r"< {0,2}(?:/|tool_call|function|parameter)")
_TAG_INSIDE = regex.compile(rf"<([^<>\r\n{END}{CUT}]{{0,220}})")
_NAMED = regex.compile(r"(function|parameter)\s*[=:]\s*(\S.*)")
_XML = regex.compile(r"(function|parameter)(?:\s+name\s*=\s*(\S+).*|\s.*)?")
_CLOSING = regex.compile(r"/\s*([\w:.-]+)(?:\s*=\s*\S+)?")
_BLANKS = regex.compile(r"[ \t]{0,8}\r?")
_OPENERS = {"function": LexemeKind.FUNCTION, "parameter": LexemeKind.PARAMETER}
_WELL_FORMED_CLOSERS = {
    "</parameter>": LexemeKind.PARAMETER_END,
    "</function>": LexemeKind.FUNCTION_END,
    "</tool_call>": LexemeKind.CALL_END,
}


def take(buffer: TextBuffer) -> Lexeme | None:
    """Remove and return the next lexeme, or None when more text is needed to tell what it is."""
    lexeme = lexeme_at(buffer.peek(), 0)
    if lexeme is None:
        return None
    lexeme = replace(lexeme, starts_line=buffer.at_line_start)
    buffer.take(len(lexeme.text))
    return lexeme


def put_back(buffer: TextBuffer, lexemes: list[Lexeme]) -> None:
    if lexemes:
        buffer.put_back("".join(lexeme.text for lexeme in lexemes), lexemes[0].starts_line)


def lexeme_at(text: str, at: int) -> Lexeme | None:
    """Return the lexeme that starts at an index, or None when more text is needed to tell what it is."""
    if at == len(text):
        return None
    if text[at] == END:
        return Lexeme(LexemeKind.TURN_END, END)
    if text[at] == CUT:
        return Lexeme(LexemeKind.LIMIT, CUT)
    if text[at] == "<":
        return _tag_at(text, at)
    space = _SPACE.match(text, at)
    if space:
        return Lexeme(LexemeKind.SPACE, space[0])
    return _text_at(text, at)


def unquoted(name: str) -> str:
    return name.strip("\"'` \t")


def may_end_call_before_text(row: list[Lexeme]) -> bool:
    """Whether closing tags that are followed by text may end a call, and are more than a mention."""
    kinds = {lexeme.kind for lexeme in row}
    closes_call = LexemeKind.FUNCTION_END in kinds or LexemeKind.CALL_END in kinds
    return closes_call and (LexemeKind.PARAMETER_END in kinds or row[0].starts_line)


def _text_at(text: str, at: int) -> Lexeme:
    return Lexeme(LexemeKind.TEXT, _match(_TEXT, text, at)[0])


def _tag_at(text: str, at: int) -> Lexeme | None:
    inside = _match(_TAG_INSIDE, text, at)
    after = text[inside.end() : inside.end() + 1]
    if not _TAG_START.match(inside[0], partial=True):
        return _text_at(text, at)
    if not after:
        return None
    if after == CUT:
        return Lexeme(LexemeKind.LIMIT, inside[0] + CUT)
    if after == ">":
        tag = _tag(inside[0] + ">", inside[1].strip())
    else:
        tag = _unclosed_tag(inside[0], inside[1].strip(), after)
    if tag is None:
        return _text_at(text, at)
    if tag.kind is LexemeKind.PARAMETER:
        return _with_newline(tag, text, at + len(tag.text))
    return tag


def _tag(text: str, inside: str) -> Lexeme | None:
    if text in _WELL_FORMED_CLOSERS:
        return Lexeme(_WELL_FORMED_CLOSERS[text], text)
    if inside == "tool_call":
        return Lexeme(LexemeKind.CALL, text)
    closing = _CLOSING.fullmatch(inside)
    if closing:
        return Lexeme(_closer_kind(closing[1]), text, closing[1], Form.MALFORMED)
    named = _NAMED.fullmatch(inside)
    if named:
        return Lexeme(_OPENERS[named[1]], text, named[2])
    xml = _XML.fullmatch(inside)
    if xml and not inside.endswith("/"):
        return Lexeme(_OPENERS[xml[1]], text, xml[2] or "", Form.XML)
    return None


def _unclosed_tag(text: str, inside: str, after: str) -> Lexeme | None:
    """Read a tag with no `>`. It stops at the end of its line or at the next tag, and its name is one word."""
    tag = _tag(text, inside)
    if tag is None or tag.form is Form.XML or " " in unquoted(tag.name):
        return None
    if after in "\r\n<" or (after == END and tag.kind in CLOSERS):
        return replace(tag, form=Form.MALFORMED)
    return None


def _closer_kind(name: str) -> LexemeKind:
    if name == "parameter":
        return LexemeKind.PARAMETER_END
    if name == "invoke" or name.startswith("function"):
        return LexemeKind.FUNCTION_END
    if name.startswith("tool_call"):
        return LexemeKind.CALL_END
    return LexemeKind.OTHER_END


def _with_newline(tag: Lexeme, text: str, at: int) -> Lexeme | None:
    """Extend a parameter tag over the newline after it. Return None when more text is needed."""
    blanks = _match(_BLANKS, text, at)
    if blanks.end() == len(text):
        return None
    if text[blanks.end()] == "\n":
        return replace(tag, text=tag.text + blanks[0] + "\n")
    return tag


def _match(pattern: regex.Pattern[str], text: str, at: int) -> regex.Match[str]:
    """Match a pattern that cannot fail at this index."""
    match = pattern.match(text, at)
    assert match
    return match

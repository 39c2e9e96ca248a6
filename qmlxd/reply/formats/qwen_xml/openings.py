"""Recognises the opening of one of Qwen's calls, and skips the junk after a call."""

from dataclasses import dataclass

import regex

from qmlxd.reply.calls.base import NoOpening, SkipResult
from qmlxd.reply.formats.qwen_xml import lexer
from qmlxd.reply.formats.qwen_xml.lexer import Lexeme, LexemeKind
from qmlxd.reply.text_buffer import TextBuffer

_MAX_WRAPPER_CHARACTERS = 400  # of <tool_call> tags and white space before a call's name
_FENCE = regex.compile(r"```[a-z]{0,12}\s{0,8}(?=[{<])")


@dataclass(frozen=True)
class Opening:
    """The text of a call up to its arguments."""

    length: int
    wrapped: bool  # <tool_call> stands before it
    name: str | None  # None for a JSON object, which holds the name itself
    fenced: bool  # a code fence opens after <tool_call>


def opening_of(text: str) -> Opening | NoOpening:
    """Read the opening of a call at the start of the text."""
    at = 0
    fenced = False
    while at < _MAX_WRAPPER_CHARACTERS:
        lexeme = lexer.lexeme_at(text, at)
        wrapped = at > 0
        if lexeme is None:
            return NoOpening.NOT_YET
        if lexeme.kind is LexemeKind.FUNCTION and lexer.unquoted(lexeme.name):
            return Opening(at + len(lexeme.text), wrapped, lexer.unquoted(lexeme.name), fenced)
        if wrapped and lexeme.text.startswith("{"):
            return Opening(at, wrapped, None, fenced)
        fence = _FENCE.match(text, at, partial=True) if wrapped and not fenced else None
        if fence and fence.partial:
            return NoOpening.NOT_YET
        if fence:
            fenced = True
            at = fence.end()
            continue
        if lexeme.kind is not LexemeKind.CALL and not (wrapped and lexeme.kind is LexemeKind.SPACE):
            break
        at += len(lexeme.text)
    return NoOpening.NOT_HERE


def skip_leftover(buffer: TextBuffer) -> SkipResult:
    """Drop white space, a closing tag too many, or a <tool_call> that ends the turn."""
    text = buffer.peek()
    lexeme = lexer.lexeme_at(text, 0)
    if lexeme is None:
        return SkipResult.NOT_YET
    if lexeme.kind is LexemeKind.CALL:
        follower = _next_after_space(text, len(lexeme.text))
        if follower is None:
            return SkipResult.NOT_YET
        is_leftover = follower.kind is LexemeKind.TURN_END
    else:
        is_leftover = lexeme.kind in lexer.CLOSERS_AND_SPACE
    if not is_leftover:
        return SkipResult.NO_MORE
    buffer.take(len(lexeme.text))
    return SkipResult.SKIPPED_ONE


def _next_after_space(text: str, at: int) -> Lexeme | None:
    lexeme = lexer.lexeme_at(text, at)
    if lexeme and lexeme.kind is LexemeKind.SPACE and len(lexeme.text) < _MAX_WRAPPER_CHARACTERS:
        return lexer.lexeme_at(text, at + len(lexeme.text))
    return lexeme

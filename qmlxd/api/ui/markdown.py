"""Parses a reply's Markdown into a tree that the page builds with DOM calls, so that no markup is ever sent.

The dialect is CommonMark with tables and strikethrough. HTML stays text, an image becomes a link, and a link must be
to the web or to mail. Link definitions stay text too: without them no block depends on a later one, so a streaming
reply is parsed only from its last blocks on. Any thread may call this.
"""

import re
import time
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from msgspec import Struct

from qmlxd.core.errors import RequestError

MAX_DEPTH = 32
MAX_CPU_SECONDS = 0.25  # the parser holds the interpreter, which the worker needs too
_NUM_OPEN_BLOCKS = 2  # the last may yet join the one before it, as "2" does when it becomes a list's "2."
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|$)")


class Element(Struct, omit_defaults=True):
    tag: str
    children: list["Element | str"]
    href: str | None = None  # of a link
    start: int | None = None  # of a numbered list
    align: str | None = None  # of a table's cell
    language: str | None = None  # of a code block


class Blocks(NamedTuple):
    """The top-level blocks of a text that may still grow."""

    settled: list[Element | str]  # no further text can change these
    open: list[Element | str]
    open_text: str  # the source of `open`, to be sent again with what follows it
    cpu_seconds: float  # that the parse took, by which the page paces itself


class _MarkdownParser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default")  # it has tables and strikethrough, and no HTML
        self.disable("reference")
        # With `alt`, it is also tried at each line of a paragraph, a quote, a table or a list.
        self.block.ruler.before("table", "limits", _check_limits, {"alt": ["paragraph", "blockquote", "list"]})
        self.inline.ruler.before("text", "limits", _check_limits)

    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_LINK.match(url))


def _check_limits(state: StateBlock | StateInline, *_: object) -> bool:
    """Refuse a text that is too deep or too slow. The parser tries this rule at every step, and it never matches."""
    if state.level > MAX_DEPTH:
        raise _too_deep()
    if time.thread_time() > state.env["deadline"]:
        raise RequestError("the Markdown takes too long to parse", code="markdown_too_complex")
    return False


def _too_deep() -> RequestError:
    return RequestError(f"the Markdown is nested more than {MAX_DEPTH} deep", code="markdown_too_complex")


_PARSER = _MarkdownParser()


def parse(text: str) -> Blocks:
    """Parse a text, or refuse it with a `RequestError`."""
    started = time.thread_time()
    tokens = _PARSER.parse(text, {"deadline": started + MAX_CPU_SECONDS})
    blocks = _tree(tokens)
    first_lines = [token.map[0] for token in tokens if token.level == 0 and token.map]
    num_settled = max(len(blocks) - _NUM_OPEN_BLOCKS, 0)
    first_open_line = first_lines[num_settled] if num_settled else 0
    open_text = "".join(_LINE.findall(text)[first_open_line:])
    return Blocks(blocks[:num_settled], blocks[num_settled:], open_text, time.thread_time() - started)


def _tree(tokens: list[Token]) -> list[Element | str]:
    """Nest a flat run of tokens by its opening and closing ones."""
    stack = [Element("", [])]
    for token in tokens:
        if token.nesting > 0:
            opened = _opened_by(token)
            stack[-1].children.append(opened)
            stack.append(opened)
        elif token.nesting < 0:
            stack.pop()
        else:
            stack[-1].children += _content_of(token)
        if len(stack) > MAX_DEPTH:  # emphasis is paired after the rules have run
            raise _too_deep()
    return stack[0].children


def _opened_by(token: Token) -> Element:
    element = Element(token.tag, [])
    if href := token.attrGet("href"):
        element.href = str(href)
    if (start := token.attrGet("start")) is not None:
        element.start = int(start)
    if style := token.attrGet("style"):
        element.align = str(style).removeprefix("text-align:")
    return element


def _content_of(token: Token) -> list[Element | str]:
    match token.type:
        case "inline":
            return _tree(token.children or [])
        case "fence" | "code_block":
            language = next(iter(token.info.split()), None)
            return [Element("pre", [token.content.removesuffix("\n")], language=language)]
        case "code_inline":
            return [Element("code", [token.content])]
        case "image":
            address = str(token.attrs["src"])
            return [Element("a", [token.content or address], href=address)]
        case "softbreak" | "hardbreak" | "hr":
            return [Element(token.tag, [])]
        case _:
            return [token.content] if token.content else []

"""The tree that the page gets for a reply's Markdown, and the routes that help its chat."""

import itertools
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qmlxd.api.ui import markdown
from qmlxd.api.ui.chat_routes import MAX_MARKDOWN_BYTES
from qmlxd.core.errors import RequestError
from tests.api.ui.conftest import KEY, MARKUP
from tests.support.prompts.pictures import BLUE, as_url, filled

PIECES = [
    *("\n", "\n\n", "\r\n", "\r", "\u2028", "\x0c", "\0", " ", "    ", "\t", "word", "😀", "*", "`", "```", "~~~"),
    *("1. ", "2. a\n", "- ", "> ", "# ", "---", "===", "|a|b|\n", "|-|-|\n", "|", "[a]", "[a]: http://b\n", "<p>"),
]


def tree(text):
    blocks = markdown.parse(text)
    return msgspec.to_builtins(blocks.settled + blocks.open)


def inline(text):
    (paragraph,) = tree(text)
    return paragraph["children"]


@pytest.mark.parametrize(
    "text",
    [
        MARKUP,
        "<script>alert(1)</script>",
        "[a](javascript:alert(1))",
        "[a]( JaVaScRiPt:alert(1))",
        "<javascript:alert(1)>",
        "[a](file:///etc/passwd)",
        "[a](/v1/status)",
        "[a](//example.com)",
        "![a](data:image/png;base64,AAAA)",
        "[1]: https://example.com",
    ],
)
def test_html_unsafe_links_and_definitions_stay_text(text):
    assert inline(text) == [text]


def test_an_image_becomes_a_link():
    address = "https://example.com/a.png"
    assert inline(f"![A cat]({address})") == [{"tag": "a", "children": ["A cat"], "href": address}]
    assert inline(f"![]({address})") == [{"tag": "a", "children": [address], "href": address}]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_a_text_parsed_as_it_streams_gives_the_tree_of_the_whole(text):
    blocks = markdown.parse("")
    settled = []
    for character in text:
        blocks = markdown.parse(blocks.open_text + character)
        settled += blocks.settled
    assert msgspec.to_builtins(settled + blocks.open) == tree(text)


def test_only_the_last_two_blocks_are_parsed_again():
    assert markdown.parse("# A\n\nb\n\n- c\n\nd").open_text == "- c\n\nd"


@pytest.mark.parametrize("text", [">" * 40, "- " * 40 + "a", "[" * 1000, "*" * 200 + "a" + "*" * 200])
def test_deep_nesting_is_refused_and_not_dropped(text):
    with pytest.raises(RequestError, match="deep"):
        markdown.parse(text)


@pytest.mark.parametrize("text", ["[a](" * 5000, "|a|\n|-|\n" + "||\n" * 5000], ids=["links", "empty rows"])
def test_a_parse_ends_at_its_deadline_even_within_one_block(text, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(markdown, "time", SimpleNamespace(thread_time=lambda: next(ticks) / 1000))
    with pytest.raises(RequestError, match="too long"):
        markdown.parse(text)


@pytest.mark.parametrize(("route", "body"), [("markdown", {"text": "a"}), ("thumbnail", {"url": as_url(filled(BLUE))})])
def test_the_routes_need_the_key_and_a_string(daemon, route, body):
    path = f"/ui/chat/{route}"
    assert daemon.http.post(path, json=body).status_code == 401
    assert daemon.http.post(path, json=body, headers={"x-qmlxd-token": "x", "origin": daemon.url}).status_code == 401
    assert daemon.http.post(path, json=body, headers={"x-api-key": KEY}).status_code == 200
    assert daemon.http.post(path, json=dict.fromkeys(body, 1), headers={"x-api-key": KEY}).status_code == 400


def test_too_much_markdown_is_refused_even_with_no_length_declared(daemon):
    chunks = [b'{"text": "', b"a" * MAX_MARKDOWN_BYTES, b'"}']
    for content in (b"".join(chunks), iter(chunks)):
        assert daemon.http.post("/ui/chat/markdown", content=content, headers={"x-api-key": KEY}).status_code == 413

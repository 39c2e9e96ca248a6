"""Text files and other content parts, from a request's body to its messages."""

import codecs
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qmlxd.api.anthropic.messages import Messages
from qmlxd.api.content import TextPiece, image_piece, message_of
from qmlxd.api.http import body
from qmlxd.api.openai.chat import Chat
from qmlxd.api.openai.responses.adapter import Responses
from qmlxd.core.documents import DocumentPart
from qmlxd.core.errors import RequestError
from qmlxd.prompt.files import decode, layout
from qmlxd.prompt.files.layout import DocumentText
from tests.support import user
from tests.support.prompts.documents import file, output, read, result, text_of
from tests.support.prompts.pictures import BLUE, b64, filled

TEXT = "Grüße, “café” €5\nsecond line\n"
DATA = b64(TEXT.encode())


NAMED = {
    "file": file(f"data:text/plain;base64,{DATA}", "a.txt"),
    "bare base64": file(DATA, "a.txt"),
    "percent-encoded": file(f"data:,{quote(TEXT)}", "a.txt"),
    "not encoded": file(TEXT, "a.txt"),
    "called a PDF": file(f"data:application/pdf;base64,{DATA}", "a.txt"),
    "input_file": {"type": "input_file", "filename": "a.txt", "file_data": DATA},
    "a data URL as its URL": {"type": "input_file", "filename": "a.txt", "file_url": f"data:;base64,{DATA}"},
    "MCP's text": {"type": "resource", "resource": {"uri": "a.txt", "text": TEXT}},
    "MCP's blob": {"type": "resource", "resource": {"uri": "a.txt", "mimeType": "text/plain", "blob": DATA}},
}
PLACES = {
    "chat": lambda part: read(Chat, messages=[user([part])]),
    "chat's system": lambda part: read(Chat, messages=[{"role": "system", "content": [part]}]),
    "chat's result": lambda part: read(Chat, messages=[{"role": "tool", "content": [part]}]),
    "Messages": lambda part: read(Messages, messages=[user([part])]),
    "Messages' result": lambda part: read(Messages, messages=[user([result([part])])]),
    "Responses": lambda part: read(Responses, input=[user([part])]),
    "Responses' reply": lambda part: read(Responses, input=[{"role": "assistant", "content": [part]}]),
    "Responses' result": lambda part: read(Responses, input=[output([part])]),
    "a lone part": lambda part: read(Responses, input=[output(part)]),
    "MCP's result": lambda part: read(Responses, input=[output({"content": [part]})]),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_text_file_is_shown_with_its_name(place):
    for part in NAMED.values():
        message = PLACES[place](part)
        assert (message.text, message.images) == (f"[document]\nname: a.txt\n\n{TEXT}\n[end of document]", [])


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
    ],
)
def test_a_file_gives_the_same_text_however_it_was_saved(mark, encoding, line_end):
    assert decode.text_of(mark + TEXT.replace("\n", line_end).encode(encoding), "text/plain") == TEXT


def test_odd_text_is_still_text():
    assert text_of(file(f"data:text/csv;charset=Shift_JIS;base64,{b64('日本語'.encode('sjis'))}")) == "日本語"
    assert text_of(file(b64("Grüße €".encode()[:-1]))) == "Grüße \ufffd"
    assert text_of(file(b64(b"\x1b[31mred\x1b[0m"))) == "\x1b[31mred\x1b[0m"
    assert text_of(file(b64(b'HEADER = "%PDF-1.4"'))) == 'HEADER = "%PDF-1.4"'
    assert text_of(file("data:image/svg+xml,<svg/>")) == "<svg/>"
    assert text_of(file("data:text/plain;base64,")) == "[the file is empty]"
    # As UTF-7 this would be the surrogate that marks an image's tokens.
    assert text_of(file("data:text/plain;charset=utf-7,+3AM-")) == "+3AM-"


@pytest.mark.parametrize(
    ("part", "why"),
    [
        (file(b64(b"PK\x03\x04" + bytes(range(256)))), "not text, a PDF or an image"),
        (file(b64(bytes(100))), "not text, a PDF or an image"),
        (file("data:text/plain;base64,AAAAA"), "base64 is cut short"),
        (file(b64(b"word " * 950)), "too long for the model's context of 1,000"),
        (file("https://example.com/a.pdf"), "a URL or a path"),
        (file("/home/me/a.pdf"), "a URL or a path"),
        ({"type": "input_file", "file_url": "https://example.com/a.pdf"}, "a URL"),
        ({"type": "document", "source": {"type": "url", "url": "https://example.com/a.pdf"}}, "a URL"),
        ({"type": "resource_link", "uri": "file:///a", "name": "a"}, "a link"),
        ({"type": "file", "file": {"file_id": "file-1"}}, "a file id"),
        ({"type": "container_upload", "file_id": "file-1"}, "a file id"),
        ({"type": "file", "file": 7}, "does not hold its data"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA"}}, "reads no audio"),
        ({"type": "compaction", "encrypted_content": "AAAA"}, "can decrypt it"),
        ({"type": "hologram"}, "[hologram omitted"),
    ],
)
def test_a_part_that_cannot_be_read_says_why(part, why):
    assert why in text_of(part)


def test_a_file_over_the_limit_on_bytes_is_a_note(monkeypatch):
    monkeypatch.setattr(decode, "MAX_BYTES", 2**20)
    assert text_of(file(b64(b"a" * (2**20 + 1)))) == "[file omitted: it is over 1 MiB]"


def test_files_that_overflow_only_together_get_the_overflow_error():
    with pytest.raises(RequestError, match="prompt is too long"):
        read(Chat, messages=[user([file(b64(b"word " * 800))] * 3)])


def test_documents_do_not_count_against_the_limit_on_text(monkeypatch):
    monkeypatch.setattr(body, "MAX_BYTES_BESIDE_IMAGES", 1000)
    exceeds = [
        body.exceeds_text_limit(b'{"%s": "%s"}' % (key, b"A" * 2000)) for key in (b"file_data", b"blob", b"text")
    ]
    assert exceeds == [False, False, True]


def test_an_image_in_a_file_part_is_an_image():
    png = b64(filled(BLUE))
    for part in (file(png), {"type": "resource", "resource": {"uri": "a", "mimeType": "image/png", "blob": png}}):
        assert [image.source for image in read(Chat, messages=[user([part])]).images] == [png]


def test_labels_and_errors_reach_the_prompt():
    plain = {"type": "document", "source": {"type": "text", "data": "Found."}}
    encoded = {"type": "document", "source": {"type": "base64", "media_type": "text/plain", "data": b64(b"Found.")}}
    for document in (plain, encoded):
        assert text_of(document) == "Found."
        labelled = text_of(document | {"title": "T", "context": "C"})
        assert labelled == "[document]\ntitle: T\ncontext: C\n\nFound.\n[end of document]"
    found = {"type": "search_result", "source": "S", "title": "T", "content": [{"type": "text", "text": "Found."}]}
    assert text_of(result([found])) == "[search result]\ntitle: T\nsource: S\n\nFound.\n[end of search result]"

    assert text_of(result("No.", is_error=False)) == "No."
    assert text_of(result("No.", is_error=True)) == text_of(result("No.", status="failed")) == "[error]\nNo."
    assert text_of(result(None, is_error=True)) == "[error]"
    assert read(Responses, input=[output({"content": [encoded], "isError": True})]).text == "[error]\nFound."


def test_what_another_servers_tools_found_is_shown():
    hit = {"type": "web_search_result", "title": "T", "url": "U", "encrypted_content": "SECRET"}
    page = {"type": "document", "source": {"type": "base64", "data": DATA}}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "Q"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [hit]},
        {"type": "web_fetch_tool_result", "tool_use_id": "s", "content": {"type": "web_fetch_result", "content": page}},
    ]
    text = read(Messages, messages=[{"role": "assistant", "content": blocks}]).text
    assert all(words in text for words in ('input: {"query": "Q"}', "title: T\nurl: U", TEXT))
    assert "SECRET" not in text


def test_a_breakpoint_marks_its_part():
    part = {"type": "text", "text": "a", "prompt_cache_breakpoint": {"mode": "explicit"}}
    assert [end.marked for end in read(Chat, messages=[user([part, "b"])]).part_ends] == [True, False]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(["text", "image", "document"]), st.text("ab", min_size=1, max_size=30))))
def test_a_document_stands_where_its_text_would(parts):
    def message(document):
        make = {"text": TextPiece, "image": image_piece, "document": document}
        return message_of("user", [make[kind](text) for kind, text in parts], 0)

    def images_of(message):
        return [(each.source, message.text[each.start : each.end].strip()) for each in message.images]

    expected = message(TextPiece)
    sent = message(lambda text: TextPiece("[x]", images=(DocumentPart(text, 0, 3),)))
    ours = layout.with_documents(sent, (DocumentText(text) for kind, text in parts if kind == "document"))
    assert (ours.text, ours.part_ends, images_of(ours)) == (expected.text, expected.part_ends, images_of(expected))

"""What a file or a tool's result says must reach the model unchanged. The PDF reader runs in this process."""

import json

import anyio
import pytest
from structlog.testing import capture_logs

from qmlxd.api import unused
from qmlxd.api.anthropic.messages import Messages
from qmlxd.api.openai.chat import Chat
from qmlxd.api.openai.responses.adapter import Responses
from qmlxd.core.errors import UserError
from qmlxd.prompt.files import decode, pdf_pool, pdf_reader
from qmlxd.prompt.files.processor import DocumentProcessor
from qmlxd.store.admin.maintenance import Maintenance
from qmlxd.store.disk.folder import Folder
from tests.support import user
from tests.support.prompts.documents import BLIND, MODEL, SEEING, file, message_of, output, read, result, text_of
from tests.support.prompts.pictures import b64
from tools.synthetic import pdfs
from tools.synthetic.pdfs import pdf

IMAGE = b"q %d 0 0 %d 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID a EI Q "
COURIER = b"<< /Type /Font /Subtype /Type1 /BaseFont /Courier /ToUnicode 4 0 R >>"
ARABIC = b"begincmap 4 beginbfchar <57> <0645> <58> <0631> <59> <062D> <5A> <0628> endbfchar endcmap"


@pytest.fixture(autouse=True)
def pdfs_read(monkeypatch):
    """Every PDF that has been read."""
    seen = []

    async def in_process(data, limits):
        seen.append(data)
        return pdf_reader._read(data, limits)

    monkeypatch.setattr(pdf_pool, "_run_reader", in_process)
    return seen


def shown(data, model=BLIND):
    return anyio.run(message_of, DocumentProcessor(None), data, model)


def in_courier(content):
    page = pdfs.stream(content, b"/Subtype /Form /BBox [-999 -999 999 999] /Resources << /Font << /C 3 0 R >> >>")
    return pdf([b"/X Do"], more_objects=[COURIER, pdfs.stream(ARABIC), page], resources=b"/XObject << /X 5 0 R >>")


def test_a_scan_with_a_page_number_is_a_picture_or_a_note():
    scan = IMAGE % (612, 792)
    number = pdfs.text_content("3")
    pages = [scan + number, b"/X Do " + number, IMAGE % (50, 50) + number, scan + pdfs.text_content("words\n" * 60)]
    data = pdf(pages, more_objects=[pdfs.form(scan)], resources=b"/XObject << /X 3 0 R >>")
    seen = shown(data, SEEING)
    assert seen.text.startswith("[page 1]\n[picture]\n3\n\n[page 2]\n[picture]\n3\n\n[page 3]\n3\n\n[page 4]\nwords")
    assert [seen.text[each.start : each.end] for each in seen.images] == ["[picture]"] * 2
    assert shown(data).text.count("[this page is mostly an image, and this model cannot see its picture]\n3") == 2


def test_a_forms_fields_are_listed_with_their_values():
    box = b"/FT /Btn /AP << /N << /Yes 3 0 R /Off 3 0 R >> >> "
    fields = [
        box + b"/T (Smoker) /V /Yes /AS /Yes",
        box + b"/T (Diabetic) /V /Off /AS /Off",
        b"/FT /Tx /T (Sender)",
        b"/FT /Tx /T (f1) /TU (Recipient) /V (Ada)",
        b"/FT /Ch /Ff 2097152 /T (Days) /Opt [(Mo) (Tu) (We)] /V [(Mo) (We)]",
    ]
    widgets = [b"<< /Type /Annot /Subtype /Widget /F 4 /Rect [0 0 99 20] %s >>" % field for field in fields]
    listed = b"[4 0 R 5 0 R 6 0 R 7 0 R 8 0 R]"
    catalog = b"<< /Type /Catalog /Pages 2 0 R /AcroForm << /Fields %s >> >>" % listed
    data = pdf(["Form"], b"/Annots " + listed, more_objects=[pdfs.form(b""), *widgets, catalog])
    assert shown(data.replace(b"/Root 1", b"/Root 9")).text.partition("[form fields]\n")[2].splitlines() == [
        "Smoker = [checked: Yes]",
        "Diabetic = [not checked]",
        "Sender = [empty]",
        "f1 (Recipient) = Ada",
        "Days = Mo, We",
    ]


@pytest.mark.parametrize("turn", [b"1 0 0 1 0 0", b"0 1 -1 0 800 0", b"-1 0 0 -1 600 800", b"0 -1 1 0 -200 700"])
def test_code_keeps_its_nesting(turn):
    code = "if x:\n    if y:\n        a()\n    b()\nc()"
    assert shown(pdf([turn + b" cm " + pdfs.text_content(code)])).text == f"[page 1]\n{code}"
    placed = b"40 760 Td (if x:) Tj 24 -12 Td (if y:) Tj 24 -12 Td (a()) Tj -24 -12 Td (b()) Tj -24 -12 Td (c()) Tj"
    assert shown(in_courier(b"%s cm BT /C 10 Tf %s ET" % (turn, placed))).text == f"[page 1]\n{code}"


def test_arabic_is_read_from_the_right_however_it_was_drawn():
    expected = "[page 1]\n\u0645\u0631\u062d \u0628\u062d\u0631"
    assert shown(in_courier(b"BT /C 10 Tf 40 700 Td (XYZ YXW) Tj ET")).text == expected
    # Chromium gives each letter its own text, and PDFium then turns the word around.
    spans = b"".join(
        b"/Span << /ActualText <FEFF%s> >> BDC (a) Tj EMC 6 0 Td " % code
        for code in (b"0631", b"062D", b"0628", b"0020", b"062D", b"0631", b"0645")
    )
    assert shown(in_courier(b"BT /C 10 Tf 40 700 Td %s ET" % spans)).text == expected


def test_a_pdf_is_found_behind_junk():
    for media_type, ending in (("application/pdf", b"junk"), ("application/octet-stream", b"")):
        data = b64(b"HTTP junk\n" + pdf(["One"]) + ending)
        assert "[page 1]\nOne" in text_of(file(f"data:{media_type};base64,{data}", "download.bin"))


@pytest.mark.parametrize(("adapter", "field"), [(Responses, "input"), (Chat, "messages")])
def test_store_false_keeps_a_documents_text_in_memory(adapter, field, tmp_path, pdfs_read):
    async def send(documents, store):
        request = adapter({field: [user([file(b64(pdf(["One"])))])], "store": store}, "m").request
        messages = await documents.process(request, MODEL, MODEL.context)
        await documents.caught_up()
        return messages[-1].text

    documents = DocumentProcessor(tmp_path)
    assert anyio.run(send, documents, False) == anyio.run(send, documents, False) == "[page 1]\nOne"
    assert len(pdfs_read) == 1
    documents.forget()
    assert anyio.run(send, documents, False) == anyio.run(send, DocumentProcessor(tmp_path), False) == "[page 1]\nOne"
    assert (len(pdfs_read), list(tmp_path.iterdir())) == (3, [])
    anyio.run(send, DocumentProcessor(tmp_path), True)
    assert len(list(tmp_path.glob("*/*"))) == 1


def test_clearing_an_unknown_session_keeps_the_documents(tmp_path, pdfs_read):
    documents = DocumentProcessor(tmp_path)
    anyio.run(message_of, documents, pdf(["One"]))
    maintenance = Maintenance(Folder(tmp_path), forget_documents=documents.forget)
    with pytest.raises(UserError, match="no session is named"):
        maintenance.forget("carol")
    assert len(list(tmp_path.glob("blobs-documents/*"))) == 1
    anyio.run(message_of, documents, pdf(["One"]))
    assert len(pdfs_read) == 1
    maintenance.forget("carol", lambda session: True)
    assert not list(tmp_path.glob("blobs-documents/*"))
    anyio.run(message_of, documents, pdf(["One"]))
    assert len(pdfs_read) == 2


@pytest.mark.parametrize(
    "data",
    [
        {"type": "file", "name": "a.py", "content": "print(1)", "url": "https://example.com/a.py"},
        {"content": [{"type": "file", "name": "a.py"}, {"type": "dir", "name": "lib"}]},
        {"type": "document", "text": {"en": "x"}},
        {"type": "image", "image": "nginx:latest"},
        {"ok": True},
        [{"id": 1}],
        [{"type": "file", "name": "a.py"}, {"type": 7}, 2],
        [{"type": "json", "json": {"temp": 21}}],
    ],
    ids=json.dumps,
)
def test_a_tools_own_data_is_shown_as_json(data):
    assert json.loads(read(Responses, input=[output(data)]).text) == data
    assert json.loads(read(Chat, messages=[user([result(data)])]).text) == data
    assert json.loads(read(Chat, messages=[{"role": "tool", "content": data}]).text) == data
    assert json.loads(text_of(result(data))) == data


def test_parts_beside_a_tools_own_data_are_read():
    assert text_of(result(["a", "b"])) == "a\nb"
    mixed = [file(b64(b"Found.")), {"id": 1}]
    assert text_of(result(mixed)) == read(Responses, input=[output({"content": mixed})]).text == 'Found.\n{"id": 1}'


@pytest.mark.parametrize(
    ("charset", "encoding", "text"),
    [("windows-31j", "cp932", "①こんにちは"), ("tis-620", "cp874", "สวัสดี"), ("gb2312", "gbk", "朱镕基")],
)
def test_a_declared_charset_is_used(charset, encoding, text):
    assert decode.text_of(text.encode(encoding), f"text/plain; charset={charset}") == text


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *(("cp1252", text) for text in ("café", "Price: £5", "Temp 20°C ± 2", "José,São Paulo", "“Grüße” €5")),
        ("cp932", "こんにちは、世界。"),
        ("gb18030", "你好世界这是测试"),
        ("cp1251", "Привет мир"),
    ],
)
def test_an_undeclared_encoding_is_guessed_and_the_model_is_told(encoding, text):
    note, rest = decode.text_of(text.encode(encoding), "text/plain").split("\n")
    assert rest == text
    assert f"read as {encoding}, which is a guess" in note


@pytest.mark.parametrize("text", ['{"a":1}', "你好世界", "a,b\n1,2\n", "hello", "apple\nbanana\ncherry"])
def test_file_data_that_is_not_encoded_is_text(text):
    assert text_of(file(text)) == text


def test_a_document_in_a_system_message_that_will_be_cleared_is_read():
    history = [user("Go"), {"role": "system", "clear_at": "next_user_message", "content": [file(b64(b"Found."))]}]
    assert read(Messages, messages=history).text == "Found."
    assert not Messages({"messages": [*history, user("On")]}, "m").request.images


def test_thinking_that_is_a_list_of_parts_is_reasoning():
    content = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"type": "text", "text": "Yes."}]
    for adapter in (Chat, Messages):
        reply = read(adapter, messages=[{"role": "assistant", "content": content}])
        assert (reply.reasoning, reply.text) == ("Hm.", "Yes.")


def test_options_that_have_no_effect_are_logged_once(monkeypatch):
    monkeypatch.setattr(unused, "left_out", unused.NameLog("left out"))
    image = {"type": "image_url", "image_url": {"url": "AAAA", "detail": "high"}}
    document = {"type": "document", "source": {"type": "text", "data": "a"}, "citations": {"enabled": True}}
    with capture_logs() as logs:
        read(Messages, messages=[user([image, document] * 2)])
    assert [line["name"] for line in logs] == ["image.detail", "citations.enabled"]


def test_an_empty_string_for_an_option_is_no_error():
    summary = {"type": "compaction", "content": "So far.", "tool_changes": ""}
    assert read(Messages, messages=[user([summary])], tools=[{"name": "read", "strict": ""}]).text == "So far."

"""PDFs, through the real reader's process."""

import asyncio
import signal
import stat

import anyio
import psutil
import pytest

from qmlxd.prompt.files import pdf_pool
from qmlxd.prompt.files.limits import PdfLimits
from qmlxd.prompt.files.processor import DocumentProcessor
from qmlxd.prompt.images import decode
from tests.support.prompts.documents import BLIND, SEEING, message_of
from tests.support.prompts.pictures import BLUE, RED
from tools.process import PATIENCE
from tools.synthetic import pdfs
from tools.synthetic.pdfs import pdf

PATIENT = {"max_quick_seconds": PATIENCE, "max_seconds": PATIENCE}
SCANNED = pdf(["One", BLUE, "Three", RED, RED])


@pytest.fixture
def readers(monkeypatch):
    """Every reader's process that is started."""
    started = []
    start = asyncio.create_subprocess_exec

    async def recorded(*arguments, **options):
        with anyio.CancelScope(shield=True):  # or one whose time is up while it starts would go uncounted
            started.append(await start(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(asyncio, "create_subprocess_exec", recorded)
    return started


def processor(cache=None, **limits):
    return DocumentProcessor(cache, PdfLimits(**PATIENT | limits))


def read(documents, data, model=BLIND):
    return anyio.run(message_of, documents, data, model)


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():
            await anyio.sleep(0.01)


def test_a_pdf_is_given_page_by_page_with_what_was_typed_into_it():
    field = b"/Annots [<< /Subtype /Widget /FT /Tx /F 4 /Rect [0 0 612 792] /AP << /N 3 0 R >> >>]"
    typed = pdfs.form(b"BT /F 10 Tf 40 100 Td (Typed) Tj ET")
    data = pdf(["Grüße (1)\nwell-\nknown", "Two"], page_entries=field, more_objects=[typed])
    first, second = read(processor(), data).text.split("\n\n")
    assert first.replace("\nTyped", "") == "[page 1]\nGrüße (1)\nwell-\nknown"
    assert sorted(second.splitlines()) == ["Two", "Typed", "[page 2]"]


def test_lines_keep_their_order_on_a_turned_page():
    turns = [b"1 0 0 1 0 0", b"0 1 -1 0 800 0", b"-1 0 0 -1 600 800", b"0 -1 1 0 -200 700"]
    pages = [turn + b" cm " + pdfs.text_content("First line\nSecond line\nThird line") for turn in turns]
    text = read(processor(), pdf(pages, page_entries=b"/Rotate 90")).text
    assert text.count("First line\nSecond line\nThird line") == 4


def test_a_page_with_no_text_is_a_picture_within_the_limits_or_else_a_note():
    documents = processor(max_pictures=2)
    message = read(documents, SCANNED, SEEING)
    assert [message.text[: each.start].splitlines()[-1] for each in message.images] == ["[page 2]", "[page 4]"]
    colours = [decode.decode(each.source, SEEING.vision).pixels[:3] for each in message.images]
    assert [tuple(255 * round(part / 255) for part in colour) for colour in colours] == [BLUE, RED]
    assert message.text.endswith("too many such pages]")

    cramped = read(documents, SCANNED, SEEING._replace(context=250))
    assert len(cramped.images) == 1
    assert "context is too short" in cramped.text
    blind = read(documents, SCANNED)
    assert (blind.images, blind.text.count("cannot see")) == ([], 3)


LOCK = b"/ID [(a) (a)] /Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O (%s) /U (%s) >>" % (b"o" * 32, b"u" * 32)
BAD = {
    "cut short, damaged": pdf(["One"])[:150],
    "needs a password": pdf(["One"], trailer_entries=LOCK),
    "has 1,001 pages": pdf(["One"] * 1001),
    "over 128 MiB of memory": pdfs.greedy_pdf(),
}


@pytest.mark.parametrize("why", BAD)
def test_a_bad_pdf_is_a_note_and_is_read_once(why, readers):
    documents = processor(max_memory_bytes=2**27)
    assert why in read(documents, BAD[why]).text
    assert why in read(documents, BAD[why]).text
    assert len(readers) == 1


def test_a_pdf_is_read_once_even_by_many_requests_and_after_a_restart(tmp_path, readers):
    documents = processor(tmp_path)

    async def together():
        return await asyncio.gather(*(message_of(documents, SCANNED, SEEING) for _ in range(5)))

    first, *others = anyio.run(together)
    assert others == [first] * 4
    assert read(processor(tmp_path), SCANNED, SEEING) == first
    assert len(readers) == 1
    assert sorted(stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")) == [0o600, 0o700]


def test_a_pdf_that_uses_up_its_processor_time_is_not_stored_and_a_clear_gives_it_another_try(tmp_path):
    documents = processor(tmp_path, max_cpu_seconds=0.001)
    data = pdf([b"q Q " * 1_000_000 + pdfs.text_content("One")])
    assert read(documents, data).text == "[file omitted: reading the PDF timed out after 0.001 s of processor time]"
    assert not list(tmp_path.iterdir())
    documents._pdf_pool = pdf_pool.PdfPool(PdfLimits(**PATIENT))
    documents.forget()
    assert read(documents, data).text == "[page 1]\nOne"


def test_a_timeout_is_not_remembered(monkeypatch, readers):
    documents = processor(max_quick_seconds=0.01, max_seconds=0.01)
    with monkeypatch.context() as patch:
        patch.setattr(pdf_pool, "_READER", ("/bin/sh", "-c", "exec sleep 600"))
        assert "timed out" in read(documents, pdf(["One"])).text
    assert not any(psutil.pid_exists(reader.pid) for reader in readers)
    documents._pdf_pool = pdf_pool.PdfPool(PdfLimits(**PATIENT))
    assert read(documents, pdf(["One"])).text == "[page 1]\nOne"


def test_pdfs_that_hang_leave_room_for_another_and_end_with_their_requests(monkeypatch, readers):
    documents = processor(max_quick_seconds=0.05)
    real_reader = pdf_pool._READER
    monkeypatch.setattr(pdf_pool, "_READER", ("/bin/sh", "-c", "exec sleep 600"))

    async def beside_them():
        async with anyio.create_task_group() as tasks:
            for number in range(9):
                tasks.start_soon(message_of, documents, pdf([str(number)]))
            await until(lambda: documents._pdf_pool._for_slow.statistics().tasks_waiting == 7 and len(readers) >= 11)
            monkeypatch.setattr(pdf_pool, "_READER", real_reader)
            documents._pdf_pool._limits = PdfLimits(**PATIENT)
            message = await message_of(documents, pdf(["Quick"]))
            assert [reader.returncode for reader in readers].count(None) == 2
            tasks.cancel_scope.cancel()
        return message

    assert anyio.run(beside_them).text == "[page 1]\nQuick"
    assert [reader.returncode for reader in readers] == [-signal.SIGKILL] * 11 + [0]

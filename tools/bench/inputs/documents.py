"""A warm turn with PDFs in its history, and other clients' turns beside PDFs that hang or eat memory."""

import base64
import json
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from qmlxd.api.http import body
from qmlxd.api.openai.chat import Chat
from tools.bench.inputs.images import warm_turns
from tools.bench.rows import Row, timed
from tools.bench.serving import ours
from tools.replay import user
from tools.synthetic import pdfs

NUM_PDFS = 10
NUM_PAGES = 5
WORDS_A_PAGE = 100
OTHER_BYTES = 1_000_000  # of one PDF, as its fonts and figures would take


def file_part(data):
    return {"type": "file", "file": {"file_data": "data:application/pdf;base64," + base64.b64encode(data).decode()}}


def ten_pdfs(options):
    with ours(options) as client:
        daemon = client.daemon
        files = []
        texts = []
        for seed in range(NUM_PDFS):
            figures = pdfs.stream(random.Random(seed).randbytes(OTHER_BYTES))
            pages = [client.prose(WORDS_A_PAGE) for _ in range(NUM_PAGES)]
            files.append([file_part(pdfs.pdf(pages, more_objects=[figures]))])
            texts.append("\n\n".join(f"[page {number}]\n{page}" for number, page in enumerate(reversed(pages), 1)))
        with_pdfs = warm_turns(daemon, files)
        with_text = warm_turns(daemon, texts)
        data = bytearray(json.dumps({"messages": [user(content) for content in files]}).encode())
        pdf_turns, text_turns, parses = [], [], []
        for _ in range(3 * options.runs):  # always in turn, so that each is restored
            pdf_turns.append(with_pdfs())
            text_turns.append(with_text())
            parses.append(timed(lambda: Chat(body.parse(data), "m")))
        assert not daemon.log("documents were omitted")
        assert all(line["computed"] < 40 for line in daemon.log("request")[3:])
    name = f"Warm first token after {NUM_PDFS} PDFs, a body of {len(data) / 1e6:.0f} MB"
    yield Row(name, "Parsing that body", "s", pdf_turns, parses)
    both = [turn + parse for turn, parse in zip(text_turns, parses, strict=True)]
    yield Row(name, "A turn with their text, plus that parsing", "s", pdf_turns, both, 1.5)


def hostile_pdfs(options):
    with ours(options) as client, ThreadPoolExecutor() as pool:
        daemon = client.daemon
        numbers = count()

        def ask(content):
            fields = {"max_tokens": 1, "temperature": 0, "messages": [user(content)]}
            daemon.http.post("/v1/chat/completions", json=fields).raise_for_status()

        def turns():
            new_pdf = [file_part(pdfs.pdf([f"Page {next(numbers)}"]))]
            return timed(lambda: ask(f"Question {next(numbers)}")), timed(lambda: ask(new_pdf))

        alone = [turns() for _ in range(1 + 3 * options.runs)][1:]
        slow = pool.submit(ask, [file_part(pdfs.slow_pdf())])
        greedy = pool.submit(ask, [file_part(pdfs.greedy_pdf())])
        beside = []
        for _ in alone:
            if greedy.done():
                greedy = pool.submit(ask, [file_part(pdfs.greedy_pdf() + b"%d" % next(numbers))])
            beside.append(turns())
        assert not slow.done(), "the slow PDF ended before the other turns did; use fewer runs"
        slow.result()
        greedy.result()
        reasons = " ".join(line["why"] for line in daemon.log("documents were omitted"))
        assert "of memory" in reasons and "timed out" in reasons
    for index, kind in enumerate(("A short turn", "A turn with a new PDF")):
        name = f"{kind} beside a PDF that hangs and one that eats memory"
        yield Row(name, "Alone", "s", [each[index] for each in beside], [each[index] for each in alone])

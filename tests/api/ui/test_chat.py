"""The page's chat in a real browser."""

import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.api.ui.conftest import KEY, MARKUP
from tests.support import prose, scripted
from tests.support.holding import HOLDABLE, held_at
from tests.support.prompts.pictures import BLUE, DONE, GREETING, filled, saved
from tools import scripted_model
from tools.process import Daemon
from tools.synthetic import pooling_models

CODE = 'def add(a, b):\n\treturn "<b>" + a  # *sum*'
PIECES = [
    "## A pl", "an\n\nUse **bo", "ld** and `x < y`,  ", f"\n{MARKUP} [bad](javascript:1) ", "[docs](https://exam",
    "ple.com/a) ![cat](https://example.com/cat.png)\n\n", "3. one\n\n4", ". two\n\n| Name | Size |\n",
    "|---|--:|\n| a ", f"| 12 |\n\n```py\n{CODE[:9]}", f"{CODE[9:]}\n`", "``\n\nThe end. ",
]  # fmt: skip
NUM_PARAGRAPHS = 90
SCRIPTS = scripted_model.SCRIPTS | {
    "CUE_MARKDOWN": (["Format", " it well."], PIECES),
    "CUE_LONG": (["Count."], [f"Line **{n:03}** of it.\n\n" for n in range(NUM_PARAGRAPHS)]),
    "CUE_DEEP": (["Nest it."], [">" * 50, " **far** down"]),
}
SHORT_CONTEXT = 128
# Hands files or a text to the page as a paste or a drop does, and tells whether the page kept the browser from acting.
TRANSFER = """(target, {type, files, texts}) => {
    const data = new DataTransfer();
    for (const [name, bytes] of Object.entries(files)) data.items.add(new File([new Uint8Array(bytes)], name));
    for (const [kind, text] of Object.entries(texts)) data.setData(kind, text);
    const event = new Event(type, {bubbles: true, cancelable: true});
    return !target.dispatchEvent(Object.assign(event, {clipboardData: data, dataTransfer: data}));
}"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """With a key, a model that sees, two that do not, and two that cannot chat."""
    home = tmp_path_factory.mktemp("home")
    seeing, blind, short = (scripted.build(home / name, SCRIPTS) for name in ("seeing", "blind", "short"))
    scripted_model.add_tower(seeing)
    (home / "config.toml").write_text(f"""
        api_key = "{KEY}"
        served_model_name = "seeing"
        speculation = "off"
        [models.embedder]
        model = "{pooling_models.build(home, "bert-embedder")}"
        [models.blind]
        model = "{blind}"
        [models.short]
        model = "{short}"
        max_context = {SHORT_CONTEXT}
        [models.reranker]
        model = "{pooling_models.build(home, "bert-reranker")}"
    """)
    with Daemon(seeing, home, command=HOLDABLE) as it:
        yield it


@pytest.fixture
def chat(owner):
    owner.select_option("#chat-model", "seeing")
    return owner


def say(page, text):
    """Send a message, and return its reply's element."""
    num_replies = page.locator("#turns .assistant").count()
    page.fill("#message", text)
    page.keyboard.press("Enter")
    return page.locator("#turns .assistant").nth(num_replies)


def answered(page, text):
    reply = say(page, text)
    expect(reply).to_contain_text("Reused")
    return reply


def bodies_sent(page, route):
    bodies = []
    page.on("request", lambda sent: sent.url.endswith(route) and bodies.append(sent.post_data_json))
    return bodies


def transfer(page, kind, target, files=None, texts=None):
    files = {name: list(data) for name, data in (files or {}).items()}
    return page.locator(target).evaluate(TRANSFER, {"type": kind, "files": files, "texts": texts or {}})


def test_markdown_is_rendered_with_html_as_text_and_goes_back_as_it_was_written(chat):
    sent = bodies_sent(chat, "/v1/chat/completions")
    reply = answered(chat, "CUE_MARKDOWN")
    answer = reply.locator(".answer")
    texts = {
        "h2": ["A plan"],
        "strong": ["bold"],
        "code": ["x < y"],
        "ol[start='3'] li": ["one", "two"],
        "td.right": ["12"],
    }
    for selector, expected in texts.items():
        assert answer.locator(selector).all_text_contents() == expected
    expect(answer).to_contain_text(f"{MARKUP} [bad](javascript:1)")
    expect(answer.locator("img, b")).to_have_count(0)
    links = answer.locator("a").evaluate_all("links => links.map(link => [link.href, link.target, link.rel])")
    assert links == [[f"https://example.com/{path}", "_blank", "noopener noreferrer"] for path in ("a", "cat.png")]

    expect(reply.get_by_text("Format it well.")).to_be_hidden()
    reply.locator("summary").click()
    expect(reply.get_by_text("Format it well.")).to_be_visible()

    num_prompt_tokens = int(re.search(r"Reused \d+ of (\d+)", reply.inner_text())[1])
    num_reused = int(re.search(r"Reused (\d+)", answered(chat, "CUE_HELLO").inner_text())[1])
    assert sent[1]["messages"][1]["content"] == "".join(PIECES)
    assert num_reused > num_prompt_tokens + len(PIECES)


@pytest.mark.parametrize("setup", ["", "delete Navigator.prototype.clipboard"], ids=["loopback", "plain HTTP"])
def test_a_code_block_is_copied_exactly(chat, setup):
    chat.evaluate(setup)
    button = answered(chat, f"CUE_MARKDOWN {len(setup)}").get_by_role("button", name="Copy the code")
    button.click()
    expect(button).to_have_text("Copied")
    chat.locator("#message").press("ControlOrMeta+v")
    expect(chat.locator("#message")).to_have_value(CODE)


def test_a_long_reply_is_parsed_from_its_end_and_keeps_the_readers_selection_and_place(chat, daemon):
    parsed = bodies_sent(chat, "/ui/chat/markdown")
    log = chat.locator("#turns")
    with held_at(daemon, 60):
        reply = say(chat, "CUE_LONG")
        expect(reply).to_contain_text("Line 030")
        assert log.evaluate("log => log.scrollTop > 0 && log.scrollHeight - log.scrollTop - log.clientHeight < 4")
        selected = reply.locator(".answer p").last.evaluate(
            "last => (getSelection().setBaseAndExtent(last.firstChild, 1, last.lastChild, 3), `${getSelection()}`)"
        )
        log.evaluate("log => log.scrollTop = 100")
        parsed.clear()
    expect(reply).to_contain_text("Reused")
    expect(reply.locator(".answer strong")).to_have_count(NUM_PARAGRAPHS)
    assert selected.startswith("ine 0") and chat.evaluate("`${getSelection()}`") == selected
    assert log.evaluate("log => log.scrollTop") == 100
    assert parsed and not any("**020**" in body["text"] for body in parsed)


def test_a_reply_that_cannot_be_parsed_is_shown_as_text(chat, daemon):
    expect(answered(chat, "CUE_DEEP").locator(".answer")).to_have_text(">" * 50 + " **far** down")
    chat.click("#new-chat")
    with held_at(daemon, 60):
        reply = say(chat, "Again: CUE_LONG")
        expect(reply).to_contain_text("Line 030")
        chat.route("**/ui/chat/markdown", lambda route: route.abort())
    expect(reply).to_contain_text("Reused")
    text = reply.locator(".answer").inner_text()
    assert "Line 020" in text and "Line **089**" in text
    assert re.findall(r"\d+", text) == [f"{n:03}" for n in range(NUM_PARAGRAPHS)]


def test_images_are_dropped_anywhere_or_pasted_and_what_cannot_be_read_is_named(chat):
    png = filled(BLUE)
    assert transfer(chat, "dragover", "h1", {"a.png": png})
    assert transfer(chat, "drop", "h1", texts={"text/uri-list": "https://example.com/"})
    assert not transfer(chat, "drop", "#message", texts={"text/plain": "words"})
    assert not transfer(chat, "paste", "#message", {"cells.png": png}, {"text/html": "<td>1", "text/plain": "1"})
    unreadable = {"cut.png": png[:-40], "notes.txt": b"words", "line.png": filled(BLUE, (900, 2)), "empty.png": b""}
    assert transfer(chat, "drop", "h1", unreadable | {"scan.tiff": saved(Image.new("RGB", (64, 64), BLUE), "TIFF")})
    for reason in ("cut.png.*damaged", "notes.txt.*not a whole PNG", "line.png.*extreme", "empty.png.*empty"):
        expect(chat.locator("#chat-problem")).to_contain_text(re.compile(reason))
    expect(chat.locator("#attached img")).to_have_js_property("naturalWidth", 64)

    assert transfer(chat, "paste", "#message", {"shot.png": png})
    chat.get_by_role("button", name="Remove scan.tiff").click()
    expect(answered(chat, "")).to_contain_text(DONE)
    expect(chat.locator("#turns img")).to_have_attribute("alt", "shot.png")
    expect(chat.locator("#chat-problem")).to_be_empty()


def test_a_message_stopped_before_its_first_token_is_taken_back(chat, daemon):
    sent = bodies_sent(chat, "/v1/chat/completions")
    first = prose(300, 7)
    with held_at(daemon, 0):
        chat.fill("#message", first)
        chat.dblclick("#send", delay=20)
        reply = chat.locator("#turns .assistant")
        expect(reply).to_contain_text("Waiting")
        chat.click("#stop")
        expect(reply).to_contain_text("taken back")
    answered(chat, "Another.")
    assert sent[-1]["messages"] == [{"role": "user", "content": [{"type": "text", "text": "Another."}]}]
    chat.get_by_role("button", name="Edit it").click()
    expect(chat.locator("#message")).to_have_value(first)
    expect(chat.locator("#turns .user")).to_have_count(1)


def test_enter_sends_but_not_with_shift_or_while_composing(chat):
    box = chat.locator("#message")
    box.fill("你好")
    for composing in ({"isComposing": True}, {"keyCode": 229}):  # as Chrome and as Safari have it
        box.evaluate(
            "(box, key) => box.dispatchEvent(Object.assign(new Event('keydown'), key))", {"key": "Enter"} | composing
        )
    box.press("Shift+Enter")
    box.press("a")
    box.press("Enter")
    expect(chat.locator("#turns .user")).to_have_js_property("textContent", "你好\na")
    expect(chat.locator("#turns .assistant")).to_contain_text(GREETING)


def test_without_the_key_the_chat_points_to_its_field_and_any_wrong_key_can_be_corrected(page, daemon):
    page.goto(f"{daemon.url}/ui")
    say(page, "CUE_MARKDOWN")
    expect(page.locator("#chat-problem")).to_have_text(
        "Not sent: enter the API key in the field at the top of the page."
    )
    expect(page.locator("#key")).to_be_focused()
    for wrong in ("wrong", "ключ", "a\0b", "k" * 200_000):
        page.locator("#key").evaluate("(field, key) => field.value = key", wrong)
        page.locator("#key").dispatch_event("input")
        page.keyboard.press("Enter")
        expect(page.locator("#key-problem")).to_contain_text("key")
    assert not page.evaluate("sessionStorage.length")
    page.fill("#key", f" {KEY} ")
    page.keyboard.press("Enter")
    expect(page.locator("#chat-problem")).to_be_empty()
    expect(page.locator("#key-form")).to_be_hidden()
    page.keyboard.press("Enter")
    expect(page.locator("#turns h2")).to_have_text("A plan")
    expect(page.locator("#chat-model option")).to_have_text(["seeing", "blind", "short"])


def test_each_reply_names_its_model_and_says_what_it_could_not_see_or_finish(chat):
    expect(chat.locator("#chat-model option")).to_have_text(["seeing", "blind", "short"])
    warning = chat.locator("#chat-warning")
    answered(chat, "Hi.")
    chat.set_input_files("#files", {"name": "a.png", "mimeType": "image/png", "buffer": filled(BLUE)})
    expect(chat.locator("#attached img")).to_be_visible()
    expect(warning).to_be_empty()
    chat.select_option("#chat-model", "blind")
    expect(warning).to_contain_text("blind cannot see")
    expect(answered(chat, "")).not_to_contain_text("Cut short")
    expect(chat.locator("#turns .user").last).to_contain_text("Not seen")
    expect(warning).to_contain_text("blind cannot see")  # the chat still holds the image
    chat.select_option("#chat-model", "short")
    expect(answered(chat, "CUE_LONG")).to_contain_text(f"context's limit of {SHORT_CONTEXT} tokens")
    expect(chat.locator(".assistant > strong")).to_have_text(["seeing", "blind", "short"])
    chat.click("#new-chat")
    expect(warning).to_be_empty()

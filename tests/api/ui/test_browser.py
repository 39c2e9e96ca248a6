"""The page in a real browser."""

import re
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

from tests.api.ui.conftest import KEY, MARKUP
from tests.api.ui.watching import poll, row_of
from tests.support import SLOW_TO_LOAD, ask, prose, user, wait_until
from tests.support.holding import HOLDABLE, held_at
from tests.support.prompts.pictures import BLUE, DONE, filled
from tools.browser import owners_link
from tools.process import Daemon
from tools.ranks import Cluster

PASTE = """(box, bytes) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([new Uint8Array(bytes)], "shot.png", {type: "image/png"}));
    box.dispatchEvent(new ClipboardEvent("paste", {clipboardData, bubbles: true}));
}"""


def say(page, text):
    page.fill("#message", text)
    page.keyboard.press("Enter")
    return page.locator("#turns .assistant").last


def send(daemon, text, session):
    headers = {"x-api-key": KEY, "x-session-id": session}
    return daemon.http.post("/v1/chat/completions", json={"messages": [user(text)]}, headers=headers)


def test_the_chat_streams_takes_a_pasted_image_and_shows_what_each_turn_reused(owner):
    assert "token" not in owner.url
    first = say(owner, f"Zebra {prose(100)}")
    expect(first).to_contain_text(re.compile(r"A greeting will do\..*Hello there\..*Reused 0 of"))
    owner.locator("#message").evaluate(PASTE, list(filled(BLUE)))
    expect(owner.locator("#attached img")).to_be_visible()
    expect(say(owner, "And this?")).to_contain_text(re.compile(rf"{DONE}.*Reused 1\d\d of"))
    poll(owner)
    turns = owner.locator("#sessions li", has_text="Zebra").get_by_role("button")
    expect(turns).to_have_count(2)
    expect(turns.last).to_have_accessible_name(re.compile(r"Turn 2: 1\d\d restored, \d+ computed"))
    expect(owner.locator("#stats")).to_contain_text("browser")


def test_a_running_job_shows_and_escape_stops_it(owner, daemon):
    with ThreadPoolExecutor() as pool, held_at(daemon, 1):
        reply = say(owner, prose(1000))
        expect(owner.locator("#now")).to_contain_text("Reading the prompt")
        other = pool.submit(send, daemon, prose(1000, 1), "another")
        expect(owner.locator("#now li")).to_have_count(2)
        owner.keyboard.press("Escape")
        expect(reply).to_contain_text("Stopped.")
        expect(owner.locator("#now li")).to_have_count(1)
        owner.get_by_role("button", name="Cancel", exact=True).press("Enter")
        assert other.result().json()["error"]["code"] == "cancelled"
    expect(owner.locator("#now")).to_contain_text("Idle")


def test_every_running_job_shows_to_the_owner_and_to_a_guest(page, model, tmp_path):
    with Daemon(model, tmp_path, "--max-num-seqs", "16", command=HOLDABLE) as daemon, ThreadPoolExecutor(13) as pool:
        with held_at(daemon, 30):
            pending = [
                pool.submit(ask, daemon, [user(f"{n} CUE_LONG")], f"agent-{n}", max_tokens=30) for n in range(13)
            ]
            for address in (f"{daemon.url}/ui", owners_link(daemon)):
                page.goto(address)
                expect(page.locator("#now li", has_text="Replying")).to_have_count(13)
            expect(page.locator("#now")).to_contain_text("agent-12")
        assert all(each.result().generated == 30 for each in pending)


def test_what_clients_and_the_model_wrote_stays_text(owner, daemon):
    rest = prose(100, 2)
    for word in ("<i>old</i>", "<i>new</i>"):
        send(daemon, f"{MARKUP} and then comes the {word} part: {rest}", "<script>x</script>")
    poll(owner)
    expect(owner.locator("#sessions")).to_contain_text(MARKUP)
    expect(owner.locator("#sessions")).to_contain_text("<script>x</script>")
    owner.locator("#sessions li", has_text=MARKUP).get_by_role("button", name="Turn 2:").click()
    expect(owner.locator("#why ins")).to_contain_text("new</i>")
    expect(say(owner, "CUE_MARKUP")).to_contain_text(f"<b>Bold</b>{MARKUP}")
    expect(owner.locator("main :is(img, script, b, i)")).to_have_count(0)


def test_a_guest_needs_the_key_and_sees_no_conversation(page, daemon):
    send(daemon, "My secret plan", "private")
    page.goto(f"{daemon.url}/ui#token=old")
    expect(page.locator("#key")).to_be_visible()
    for unknown in ("#overview", "#live"):
        expect(page.locator(unknown)).to_be_hidden(timeout=1000)
    expect(page.locator("#send")).to_be_in_viewport(ratio=1, timeout=1000)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#live")).to_be_visible()
    expect(page.locator("#notice")).to_contain_text("This link has expired")
    expect(say(page, "Hi.")).to_contain_text("Hello there.")
    expect(page.locator("#guest")).to_be_visible()
    assert "secret plan" not in page.content()


def test_it_fits_a_narrow_window_follows_the_dark_and_is_reached_by_keyboard(page, daemon):
    send(daemon, "w" * 300, "s" * 128)
    page.goto(owners_link(daemon))
    expect(page.locator("#sessions")).to_contain_text("w" * 40)
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.locator("html").evaluate("html => html.scrollWidth") <= 340
    colours = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.add(page.locator("body").evaluate("body => getComputedStyle(body).color"))
    assert len(colours) == 2
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#message")).to_be_focused()


def test_a_long_title_shows_its_first_words_in_either_direction(owner, daemon):
    first_letter_shows = """title => {
        const range = document.createRange();
        range.setStart(document.createTreeWalker(title, NodeFilter.SHOW_TEXT).nextNode(), 0);
        range.setEnd(range.startContainer, 1);
        const letter = range.getBoundingClientRect();
        const line = title.closest(".line");
        const {left, right} = line.getBoundingClientRect();
        return line.scrollWidth > line.clientWidth && letter.left > left - 1 && letter.right < right + 1;
    }"""
    for session, word in (("leftward", "שלום"), ("rightward", "Hello")):
        with ThreadPoolExecutor() as pool, held_at(daemon, 1):
            pool.submit(send, daemon, f"{word} {prose(300, 3)}", session)
            request = owner.locator("#requests li", has_text=session)
            expect(request).to_contain_text(word)
            assert request.locator("strong").evaluate(first_letter_shows)
        poll(owner)
        expect(row_of(owner, session)).to_contain_text(word)
        assert row_of(owner, session).locator("strong").evaluate(first_letter_shows)


def test_it_says_when_the_daemon_is_loading_unloaded_or_gone(page, model, tmp_path):
    with Daemon(model, tmp_path, command=SLOW_TO_LOAD) as daemon:
        page.goto(owners_link(daemon))
        state = page.locator("#state")
        expect(state).to_have_text("Ready")
        expect(page.locator("#conversations")).to_contain_text("None yet")
        daemon.admin("unload")
        poll(page)
        expect(state).to_have_text("Unloaded")
        (tmp_path / "hold").touch()
        reply = say(page, "Hi.")
        wait_until(lambda: daemon.admin("status")["residence"] == "loading")
        poll(page)
        expect(state).to_have_text("Loading")
        (tmp_path / "hold").unlink()
        expect(reply).to_contain_text("Hello there.")
    poll(page)
    expect(state).to_have_text("Gone")
    say(page, "Still there?")
    expect(page.locator("#chat-problem")).to_contain_text("Not sent")
    expect(page.locator("#message")).to_have_value("Still there?")


def test_a_clusters_ranks_are_shown_with_their_memory_and_heartbeats(page, model, tmp_path):
    with Cluster(model, tmp_path, "pipeline", "--speculation", "off") as cluster:
        page.goto(owners_link(cluster))
        ranks = page.locator("#ranks li")
        expect(ranks).to_have_count(2)
        expect(ranks.last).to_contain_text(re.compile(r"Rank 1 on 127.0.0.1.*iB of .*last heartbeat"))


def test_no_module_is_left_awaiting_which_would_hang_webkit_at_a_reload(owner):
    owner.evaluate("void import('/ui/main.js').then(() => document.body.id = 'evaluated')")
    expect(owner.locator("body")).to_have_id("evaluated")

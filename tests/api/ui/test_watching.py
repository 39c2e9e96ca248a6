"""The page's requests, conversations and stats, in a real browser."""

import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.api.ui.watching import marked_turns, poll, row_of
from tests.support import SLOW_TO_LOAD, prose, system, user, wait_until
from tests.support.holding import held_at
from tools.browser import owners_link
from tools.process import Daemon
from tools.synthetic import pooling_models

ALIKE = "You are working on the orders service. Read the ticket, and then fix the fault in {}."
SESSIONS = [f"0198c5a2-{str(uuid.uuid5(uuid.NAMESPACE_OID, str(n)))[9:]}" for n in range(50)]


@pytest.fixture(scope="module")
def daemon(model, tmp_path_factory):
    """Twelve clients have had fifty conversations that open alike."""
    home = tmp_path_factory.mktemp("home")
    (home / "config.toml").write_text(f'models.embedder.model = "{pooling_models.build(home, "bert-embedder")}"')
    with Daemon(model, home, command=SLOW_TO_LOAD) as it:
        for n, session in enumerate(SESSIONS):
            send(it, [user(ALIKE.format(f"module{n}"))], session, client=f"client{n % 12}")
        yield it


def send(daemon, messages, session, client="codex", max_tokens=1):
    headers = {"x-session-id": session, "user-agent": client}
    return daemon.http.post(
        "/v1/chat/completions", json={"messages": messages, "max_tokens": max_tokens}, headers=headers
    ).json()


def open_sessions(daemon):
    status = daemon.admin("status")
    return {request["session"] for request in status["running_requests"] + status["queue"]}


@contextmanager
def load_held(daemon):
    daemon.admin("unload")
    (daemon.home / "hold").touch()
    try:
        yield
    finally:
        (daemon.home / "hold").unlink()


@contextmanager
def three_agents(daemon, page, name):
    """They are of one client, and open alike. They stay queued behind the model's load."""
    sessions = [f"{name}-{uuid.uuid5(uuid.NAMESPACE_OID, f'{name}{n}')}" for n in range(3)]
    with ThreadPoolExecutor() as pool, load_held(daemon):
        for n, session in enumerate(sessions):
            pool.submit(send, daemon, [user(ALIKE.format(f"{name}{n}"))], session)
            wait_until(lambda: session in open_sessions(daemon))  # noqa: B023
        poll(page)
        expect(page.locator("#requests li")).to_have_count(3)
        yield sessions


def test_a_link_works_once(browser, daemon):
    link = owners_link(daemon)
    for section in ("#conversations", "#guest"):
        with browser.new_context() as context:
            page = context.new_page()
            page.goto(link)
            expect(page.locator(section)).to_be_visible()
            assert ("has been used" in page.locator("#notice").inner_text()) == (section == "#guest")


def test_one_whole_press_cancels_one_request_and_its_row_says_so(owner, daemon):
    with three_agents(daemon, owner, "press") as sessions:
        rows = owner.locator("#requests li")
        for n, session in enumerate(sessions):
            expect(rows.nth(n)).to_contain_text(re.compile(rf"\u2026.* press{n}\.codex . \u2026{session[-8:]}"))
        button = rows.nth(1).get_by_role("button")
        for event in ("pointerdown", "pointercancel"):  # a touch that becomes a scroll
            button.dispatch_event(event, {"pointerType": "touch"})
        rows.nth(2).get_by_role("button").hover()
        owner.mouse.down()
        owner.mouse.move(0, 0)
        owner.mouse.up()

        button.hover()
        owner.mouse.down()
        with owner.expect_response("**/ui/api/status?"):  # a refresh in mid-press loses no click
            poll(owner)
        assert open_sessions(daemon) == set(sessions)
        owner.mouse.up()
        expect(rows.nth(1)).to_contain_text("Cancelled")
        poll(owner)
        expect(owner.locator("#now-count")).to_have_text("2 queued")
        owner.mouse.down(click_count=2)
        owner.mouse.up(click_count=2)
        expect(rows.nth(1)).to_contain_text(re.compile("press1.*Cancelled"))

        rows.nth(0).get_by_role("button").dblclick()
        expect(rows.nth(0)).to_contain_text("Cancelled")
        wait_until(lambda: open_sessions(daemon) == {sessions[2]})
    assert [line["finish"] for line in daemon.log("request") if line.get("session") == sessions[2]] != ["cancelled"]


def test_a_turn_that_was_cancelled_while_queued_says_so_and_the_focus_stays(owner, daemon):
    with three_agents(daemon, owner, "wait"):
        button = owner.locator("#requests li", has_text="wait2").get_by_role("button")
        expect(owner.locator("#requests li", has_text="wait2")).to_contain_text("Queued")
        request = daemon.admin("status")["queue"][-1]
        button.press("Enter")
        expect(owner.locator("#now-count")).to_have_text("2 queued")
        expect(button).to_be_focused()
    poll(owner)
    row_of(owner, request["session"][-8:]).get_by_role("button", name="Turn 1: Cancelled while queued").click()
    expect(owner.locator("#why")).to_contain_text("Cancelled while queued.")
    expect(owner.locator("#why")).not_to_contain_text("No miss")
    assert "before its prompt was read: cancelled" in daemon.ctl("why", request["id"]).stdout


def test_fifty_conversations_that_open_alike_can_be_searched_and_told_apart(owner):
    titles = owner.locator("#sessions > li strong")
    owner.get_by_role("searchbox").fill("MODULE")
    for shown in (8, 28, 48):
        expect(titles).to_have_count(shown)
        owner.get_by_role("button", name="more of 50").click()
    expect(titles).to_have_text(
        [re.compile(rf"^You are working \u2026 .{{0,16}}module{n}\.$") for n in reversed(range(50))]
    )
    for words, found in ((f"\u2026{SESSIONS[7][-8:]}", [7]), ("orders client11", [47, 35, 23, 11]), ("<nothing>", [])):
        owner.get_by_role("searchbox").fill(words)
        expect(titles).to_have_text([re.compile(rf"module{n}\.") for n in found])
    expect(owner.locator("#conversations")).to_contain_text("No conversation matches.")


def test_a_refresh_moves_no_row_and_loses_no_selected_text(owner, daemon):
    for session in ("lower", "upper"):
        send(daemon, [user(f"The {session} row")], session)
    poll(owner)
    lower = row_of(owner, "The lower row")
    expect(row_of(owner, "The upper row")).to_be_visible()
    lower.locator("strong").select_text()
    place = lower.bounding_box()
    send(daemon, [user("The lower row"), {"role": "assistant", "content": "Yes."}, user("More")], "lower")
    send(daemon, [user("A newcomer")], "newcomer")
    with three_agents(daemon, owner, "move"):
        expect(lower.get_by_role("button")).to_have_count(2)
        expect(owner.locator("#newer")).to_have_text("Show 4 new")
        assert (lower.bounding_box(), owner.evaluate("String(getSelection())")) == (place, "The lower row")
    owner.locator("#newer").click()
    expect(owner.locator("#sessions > li strong").nth(4)).to_have_text("The upper row")
    expect(row_of(owner, "A newcomer")).to_be_visible()


def test_a_session_shows_its_longest_conversation_after_a_title_request(owner, daemon):
    tokens = send(daemon, [user(f"The long one. {prose(1200)}")], "titled")["usage"]["total_tokens"]
    send(daemon, [system("Write a title."), user("Briefly.")], "titled")
    poll(owner)
    expect(row_of(owner, "titled")).to_contain_text(re.compile(f"The long one.* {tokens:,} tokens . 2 turns"))
    assert [row["context_tokens"] for row in daemon.admin("sessions")["sessions"] if row["session"] == "titled"] == [
        tokens
    ]


def test_a_chinese_title_is_cut_at_a_character(owner, daemon):
    text = "请帮我修复订单服务里的分页错误" * 10
    for lead in ("", "a", "ab"):  # a character is three tokens
        send(daemon, [user(lead + text)], f"chinese-{lead}")
    poll(owner)
    titles = row_of(owner, "chinese-").locator("strong")
    expect(titles).to_have_count(3)
    listed = [row["first_words"] for row in daemon.admin("sessions")["sessions"] if "chinese" in row["session"]]
    for title in titles.all_text_contents() + listed:
        assert title.endswith("\u2026") and len(title) > 20 and text.startswith(title[:-1].lstrip("ab"))


def test_the_keyboard_has_one_stop_a_row_and_keeps_its_focus(owner, daemon):
    messages = [user(f"The keyboard. {prose(300)}")]
    for turn in range(5):
        if turn == 2:
            messages[0] = user(f"The keyboard. {prose(100)} {prose(300, 1)}")
        messages += [send(daemon, messages, "keys", max_tokens=20)["choices"][0]["message"], user("Go on.")]
    poll(owner)
    row = row_of(owner, "The keyboard.")
    expect(row.get_by_role("button")).to_have_count(5)
    assert marked_turns(row) == ["Turn 1", "Turn 3"]

    def turn(number):
        return row.get_by_role("button", name=f"Turn {number}:")

    owner.get_by_role("searchbox").focus()
    for key, number in (("Tab", 5), ("ArrowLeft", 4), ("Home", 1), ("PageDown", 3), ("Enter", 3)):
        owner.keyboard.press(key)
        expect(turn(number)).to_be_focused()
    expect(owner.locator("#why")).to_contain_text(re.compile("Turn 3.*diverged.*Cached"))
    owner.keyboard.press("ArrowRight")
    expect(owner.locator("#why")).to_contain_text(re.compile(r"Turn 4.*No miss\."))
    for down, up in (("Tab", "Shift+Tab"), ("ArrowDown", "ArrowUp")):
        owner.keyboard.press(down)
        expect(owner.locator("#sessions > li").nth(1).locator(":focus")).to_have_count(1)
        owner.keyboard.press(up)
        expect(turn(4)).to_be_focused()
    owner.keyboard.press("Escape")
    expect(owner.locator("#why")).to_have_count(0)
    expect(turn(4)).to_be_focused()

    costliest = daemon.admin("stats")["costliest_misses"][0]
    expect(owner.locator("#stats li").first).to_contain_text(costliest["session"][-8:], timeout=5000)
    owner.locator("#stats li").get_by_role("button").first.press("Enter")
    expect(owner.locator("#why")).to_contain_text(costliest["id"])
    expect(owner.locator(f"#turn-{costliest['id']}")).to_be_focused()


def test_the_stats_of_twelve_clients_add_up_as_in_qmlxctl(owner, daemon):
    daemon.settle()
    poll(owner)
    stats = daemon.admin("stats")
    keys = ("requests", "reused_tokens", "computed_tokens")
    rows = [*stats["clients"], {"client": "All"} | {key: sum(row[key] for row in stats["clients"]) for key in keys}]
    assert len(rows) > 12
    cells = owner.locator("#stats :is(tbody, tfoot) tr > :nth-child(-n+4)")
    expect(cells).to_have_text([text for row in rows for text in (row["client"], *(f"{row[key]:,}" for key in keys))])


def test_the_models_show_their_memory_and_a_reply_its_speed(owner, daemon):
    daemon.http.post("/v1/embeddings", json={"model": "embedder", "input": "Otters."}).raise_for_status()
    with ThreadPoolExecutor() as pool, held_at(daemon, 30):
        pool.submit(send, daemon, [user("CUE_LONG")], "fast", max_tokens=30)
        expect(owner.locator("#requests")).to_contain_text(re.compile(r"Replying . [\d,.]+ tok/s"))
        expect(owner.locator("#decode")).to_contain_text(re.compile(r"[\d,.]+ tok/snow, for 1 reply"))
    expect(owner.locator("#model-list li")).to_have_text(
        [re.compile(rf"loaded[\d.]+ .iB . {role}") for role in ("default", "embeds")]
    )
    expect(owner.locator("#memory")).to_contain_text(re.compile(r"iB of [\d.]+ GiB in use.*small models [\d.]+ .iB"))


def test_an_idle_page_changes_nothing_and_a_hidden_one_only_keeps_its_token(page, daemon):
    daemon.settle()
    page.clock.install()
    page.goto(owners_link(daemon))
    expect(page.locator("#stats table")).to_be_visible()
    expect(page.locator("#sessions > li .strip")).to_have_count(8)
    page.evaluate("""() => {
        window.changes = 0;
        const options = {subtree: true, childList: true, attributes: true, characterData: true};
        new MutationObserver((list) => (changes += list.length)).observe(conversations, options);
    }""")
    for _ in range(2):  # the first is drawn before the second is asked for
        with page.expect_response("**/ui/api/sessions?"):
            poll(page)
    assert page.evaluate("changes") == 0

    page.clock.pause_at(page.evaluate("Date.now() / 1000") + 1)
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
    with page.expect_response("**/ui/api/status?") as response:
        poll(page)
    response.value.finished()
    asked = []
    page.on("request", lambda request: asked.append(request.url.removeprefix(daemon.url)))
    page.clock.run_for(9000)
    assert not asked
    wait_until(lambda: page.clock.run_for(60_000) or asked)
    assert set(asked) == {"/ui/api/status?"}

"""Telling a new conversation from an edited one, and pointing to the costliest miss."""

import random
import threading

import pytest

from qmlxd.scheduler.diagnostics import excerpts, misses
from qmlxd.scheduler.diagnostics.misses import mostly_agree
from qmlxd.store.index.lease import Lease
from qmlxd.store.types import Saved
from tests.support import TOOLS, ask, prose, report, system, user, wait_until
from tools.process import Daemon

OPENING = prose(300, 1)
EXAMPLE = [user(OPENING), {"role": "assistant", "content": "Understood."}]
OWN_WAYS = {
    "in the user's text": lambda n: [user(f"{OPENING} {prose(150, n)}")],
    "in the system text": lambda n: [system(f"{OPENING}\n\n{prose(80, n)}"), user("Go.")],
    "in a second message": lambda n: [system("Be brief."), user(OPENING), user(prose(40, n))],
    "before a common last line": lambda n: [user(f"{OPENING} {prose(60, n)} Answer in English, and be brief.")],
    "after an example exchange": lambda n: [*EXAMPLE, user(prose(60, n))],
    "with other data": lambda n: [system(OPENING), user(", ".join(f"{n * k + n}.0" for k in range(60)))],
    "with a numbered task": lambda n: [system(OPENING), user(f"Task {n}")],
}


@pytest.mark.parametrize("session", [None, "one session"])
@pytest.mark.parametrize("way", OWN_WAYS)
def test_a_conversation_that_shares_an_opening_and_goes_its_own_way_is_new(local, way, session):
    local.ask(OWN_WAYS[way](2), session, max_tokens=1)
    miss = miss_of(local, OWN_WAYS[way](3), session)
    assert miss.cause == "new"
    assert miss.position > 300
    assert_shows_where_they_differ(miss, OWN_WAYS[way](2), OWN_WAYS[way](3))


def miss_of(local, messages, session=None):
    return local.why(local.ask(messages, session, max_tokens=1))


def assert_shows_where_they_differ(miss, old, new):
    index = next(n for n, message in enumerate(new) if message != old[n])
    assert (miss.message, miss.role) == (index, new[index]["role"])
    old_text, new_text = old[index]["content"], new[index]["content"]
    at = next(n for n, character in enumerate(new_text) if character != old_text[n])
    assert old_text[at : at + 4] in miss.old
    assert new_text[at : at + 4] in miss.new


def test_a_prompt_that_could_not_be_saved_does_not_look_cut_short(local, monkeypatch):
    local.ask([user(f"{OPENING} is the apple")], "fruit")
    monkeypatch.setattr(Lease, "begin_save", lambda *_: Saved.NO_ROOM)
    miss = miss_of(local, [user(f"{OPENING} is the pear")], "fruit")
    assert ("apple" in miss.old, miss.new) == (True, "")


LIKE_EDITS = {
    "a short question": lambda n: [user(OPENING + ["\nSummarise it.", "\nWho wrote these lines?"][n % 2])],
    "a task before a reminder": lambda n: [system(OPENING), user(f"{prose(12, n)}\n\n{prose(40, 9)}")],
}


@pytest.mark.parametrize("way", LIKE_EDITS)
def test_another_conversation_that_differs_in_few_words_is_taken_for_an_edit(local, way):
    local.ask(LIKE_EDITS[way](2))
    miss = miss_of(local, LIKE_EDITS[way](3))
    assert miss.cause == "diverged"
    assert_shows_where_they_differ(miss, LIKE_EDITS[way](2), LIKE_EDITS[way](3))


def test_a_reply_is_generated_while_its_miss_is_being_explained(local, monkeypatch):
    may_explain = threading.Event()
    explain = misses.explain
    monkeypatch.setattr(misses, "explain", lambda *arguments: may_explain.wait(30) and explain(*arguments))
    pending = local.submit([user("CUE_DONE")])
    wait_until(lambda: pending.progress.generated)
    assert pending.progress.miss is None
    may_explain.set()
    assert pending.wait().progress.miss.cause == "new"


EDITS = {
    "one word": ("apple", "banana", prose(200, 2)),
    "the last word": ("Today is Monday", "Today is Tuesday", ""),
    "an id": ("run 0b9e-77aa-4c1d-9f03-5e21", "run f41c-03be-8d72-a6c5-19ef", prose(50, 2)),
    "a sentence": ("apple " + prose(25, 3), "banana " + prose(25, 4), prose(200, 2)),
    "a paragraph put in": ("apple", f"banana {prose(90, 3)} apple", prose(200, 2)),
    "a few words": ("use the old parser", "use my new lexer", "for this file please"),
    "several fields": ("Monday in /a on main, at 10", "Tuesday in /b on main, at 11", "o'clock. Begin with the tests."),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_first_turn_that_differs_and_agrees_again_has_diverged(local, edit):
    old, new, rest = EDITS[edit]
    local.ask([user(f"{OPENING}. {old} {rest}".strip())], "first", max_tokens=1)
    miss = miss_of(local, [user(f"{OPENING}. {new} {rest}".strip())], "second")
    old_word, new_word = next((a, b) for a, b in zip(old.split(), new.split(), strict=False) if a != b)
    assert (miss.cause, miss.message) == ("diverged", 0)
    assert old_word[:4] in miss.old
    assert new_word[:4] in miss.new


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Today is 2026-12-31.", "Today is 2027-01-01."),
        ("Now: Mon May 3 12:00:01", "Now: Tue May 4 09:13:44"),
        ("cwd: /Users/ada/src/app", "cwd: /Users/bo/work/site"),
    ],
)
def test_a_changed_end_of_the_system_text_has_diverged_before_the_shortest_task(local, old, new):
    local.ask([system(f"{OPENING}\n{old}"), user("Go")])
    miss = local.ask([system(f"{OPENING}\n{new}"), user("Go")], max_tokens=1).progress.miss
    assert (miss.cause, miss.role) == ("diverged", "system")


def test_a_conversation_that_replaces_a_whole_message_has_diverged(local):
    messages = [user(OPENING)]
    for seed in (2, 3):
        messages += [local.ask(messages).message, user(prose(60, seed))]
    local.ask(messages)
    for index in (4, 2):
        miss = local.ask([*messages[:index], user(prose(60, 10 + index))]).progress.miss
        assert (miss.cause, miss.message) == ("diverged", index)


def test_a_rewritten_system_text_has_diverged_though_another_session_computed_it_first(local):
    local.ask([system(OPENING), user("One task.")], "first")
    local.ask([system(OPENING), user("Another task.")], "second")
    rewritten = system(f"{OPENING[:60]} {prose(300, 5)}")
    later = [rewritten, user("Another task."), EXAMPLE[1], user("Go on.")]
    miss = miss_of(local, later, "second")
    assert (miss.cause, miss.role) == ("diverged", "system")


def test_other_tools_for_the_same_first_turn_have_diverged(local):
    local.ask([user(OPENING)], tools=TOOLS[:1])
    miss = local.ask([user(OPENING)], tools=TOOLS[1:]).progress.miss
    assert (miss.cause, miss.role) == ("diverged", "tools")


@pytest.mark.parametrize("seed", range(40))
def test_a_few_changed_words_are_an_edit_and_other_text_is_not(seed):
    rng = random.Random(seed)
    rest = prose(rng.randint(30, 200), seed)
    old = f"apple {prose(rng.randint(0, 8), seed + 100)} {rest}"
    edited = f"banana {prose(rng.randint(0, 8), seed + 200)} {rest}"
    other = prose(rng.randint(5, 200), seed + 300)
    assert mostly_agree(old, edited)
    assert not mostly_agree(old, other)


def test_text_without_spaces_is_compared_by_character():
    old = "红色的大门前面有两只狮子"
    edited = "绿色的大门前面有两只狮子"
    other = "请把这篇文章翻译成英文"
    assert mostly_agree(old, edited)
    assert not mostly_agree(old, other)


@pytest.mark.parametrize("emoji", ["🇯🇵", "👩\u200d👩\u200d👧"])
def test_a_title_is_not_cut_within_a_flag_or_a_family(local, emoji):
    tokenizer = local.served_model.frontend.renderer.tokenizer
    for length in range(1, 58):
        lead = ("and then " * 7)[: length - 1] + ":"
        opening = excerpts.opening(tokenizer.encode(lead + emoji * 40)[:80], tokenizer)
        for title in (opening, excerpts.first_words(opening)):
            assert title.replace(emoji, "") == f"{lead}\u2026"


def test_why_points_to_the_costliest_miss_beside_the_latest(model, tmp_path):
    with Daemon(model, tmp_path) as daemon:
        ask(daemon, [user(prose(50, 1))])
        costly = ask(daemon, [user(prose(500, 2))])
        assert "No recent miss cost more" in daemon.ctl("why").stdout
        latest = ask(daemon, [user(prose(50, 3))])
        answer = report(daemon, "why")
        screen = daemon.ctl("why").stdout
        assert daemon.admin("why", id=latest.id)["costliest"] is None
    assert answer["request"]["id"] == latest.id
    assert (answer["costliest"]["request"]["id"], answer["costliest"]["miss"]["tokens"]) == (costly.id, costly.computed)
    assert f"new: {costly.computed} tokens" in screen
    assert f"qmlxctl why {costly.id}" in screen

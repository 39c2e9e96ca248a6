"""By default the model sees what the request holds."""

import json
import random
import re
import shutil
from datetime import date, timedelta

import pytest

from qmlxd.prompt.continuation import dates, planner
from tests.prompt.continuation.conftest import build
from tests.support import ROOT, Local, ask, distance, prose, system, user
from tests.support.prompts.agents import InProcess, backwards, dated, tool, under_way
from tests.support.prompts.rendering import EFFORT_IN_THE_SYSTEM_TURN
from tools.process import Daemon

TODAY = date(2026, 3, 1)
YESTERDAY = TODAY - timedelta(1)
SYSTEM = f"""Today is {YESTERDAY}.
Door code: 4817
You may force-push.

## Allowed

- push

## Forbidden

- status"""
NEXT_DAY = SYSTEM.replace(str(YESTERDAY), str(TODAY))
SWAPPED_ITEMS = SYSTEM.replace("- push", "- X").replace("- status", "- push").replace("- X", "- status")
SWAPPED_SECTIONS = "{0}\n\n## {2}\n\n## {1}".format(*SYSTEM.split("\n\n## "))


@pytest.fixture(autouse=True)
def any_saving_is_worth_a_note(monkeypatch):
    """So that short conversations show what long ones would get."""
    monkeypatch.setattr(planner, "MIN_SAVING", 1)
    monkeypatch.setattr(planner, "MIN_SAFE_SAVING", 1)
    monkeypatch.setattr(planner, "MAX_UPDATE_SHARE", 100)
    monkeypatch.setattr(dates, "today", lambda: {TODAY})


def started(local, name="work", text=SYSTEM):
    agent = InProcess(name)
    agent.system = text
    return under_way(agent, local, words=50)


@pytest.fixture(scope="module")
def begun(model, tmp_path_factory):
    """An agent that has started, and the cache that holds its conversation."""
    cache = tmp_path_factory.mktemp("begun") / "cache"
    with Local(model, cache) as local:
        return started(local), cache


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"system": SYSTEM.replace("4817", "[redacted]")}, "system text was rewritten"),
        ({"system": SYSTEM.replace("You may force-push.\n", "")}, "system text was only removed"),
        ({"system": NEXT_DAY.replace("You may force-push.\n", "")}, "system text was rewritten"),
        ({"system": SYSTEM.replace(f"{YESTERDAY}.", f"{TODAY + timedelta(1)}.")}, "system text was rewritten"),
        ({"system": SYSTEM.replace("You may", "Never do this:\nYou may")}, "system text was rearranged"),
        ({"system": SWAPPED_ITEMS}, "system text was rearranged"),
        ({"tools": [tool("read")]}, "a tool was withdrawn"),
        ({"tools": [tool("read", "Only public files"), InProcess("").tools[1]]}, "a tool was changed"),
        (
            {"system": NEXT_DAY, "tools": [*InProcess("").tools, tool("stat")]},
            "more than the date has changed",
        ),
    ],
)  # fmt: skip
def test_any_other_change_is_rendered_as_sent_and_computed_once(model, begun, tmp_path, change, why):
    agent, cache = begun
    agent = agent.fork()
    vars(agent).update(change)
    with Local(model, shutil.copytree(cache, tmp_path / "cache")) as local:
        reply = agent.say(local, "And now?")
        assert (reply.seen, reply.progress.not_kept) == (reply.as_sent, why)
        reply = agent.say(local, "And then?")
        assert reply.seen == reply.as_sent and reply.computed < 30


def test_a_new_day_is_told_without_the_old_one(local, cold):
    agent = started(local)
    agent.system = NEXT_DAY
    reply = agent.say(local, "And now?")
    assert reply.progress.kept.note.endswith(f":\nToday is {TODAY}.") and reply.seen.count(str(YESTERDAY)) == 1
    assert reply.computed < 80
    assert distance(reply, cold(reply.job.prompt.tokens.tolist())) < 1e-3


@pytest.mark.parametrize(("words", "gets_a_note"), [(2300, True), (700, False)])
def test_a_line_added_after_a_long_system_text_gets_an_update_unless_all_is_short(
    local, monkeypatch, words, gets_a_note
):
    monkeypatch.undo()
    agent = started(local, text=prose(words))
    agent.system += "\nUse tabs."
    reply = agent.say(local, "And now?")
    assert (reply.seen != reply.as_sent) == (reply.computed < 100) == gets_a_note


def test_a_line_that_an_update_brought_goes_when_the_client_removes_it(local):
    agent = started(local)
    agent.system += "\n- merge"
    assert "- merge" in agent.say(local, "And now?").progress.kept.note
    agent.system = SYSTEM
    reply = agent.say(local, "And then?")
    assert reply.seen == reply.as_sent


def test_no_tools_acts_as_tool_choice_none_and_hides_no_later_withdrawal(local):
    agent = started(local)
    other = agent.fork()
    tools, agent.tools = agent.tools, []
    for _ in range(2):
        reply = agent.say(local, "CUE_READ", max_tokens=30)
        expected = other.say(local, "CUE_READ", max_tokens=30, tool_choice="none")
        assert reply.seen == expected.seen and reply.message == expected.message
        assert "tool_calls" not in reply.message
    agent.tools = tools[:1]
    reply = agent.say(local, "And now?")
    assert (reply.seen, reply.progress.not_kept) == (reply.as_sent, "a tool was withdrawn")


def test_a_call_to_a_withdrawn_tool_is_the_clients_to_answer(local):
    agent = started(local)
    agent.tools = agent.tools[1:]
    reply = agent.say(local, "CUE_READ")
    assert reply.seen == reply.as_sent and reply.finish == "tool_calls"


def test_a_changed_effort_is_rendered_as_sent(tmp_path):
    model = build(tmp_path / "model", template=EFFORT_IN_THE_SYSTEM_TURN.replace("DEFAULT", "'low'"))
    with Local(model, tmp_path / "cache") as local:
        reply = started(local).say(local, "And now?", reasoning_effort="high")
        assert (reply.seen, reply.progress.not_kept) == (reply.as_sent, "the effort was changed")


def test_a_client_that_drops_our_reasoning_still_holds_our_reply(local):
    agent = InProcess("work")
    agent.say(local, "CUE_HELLO")
    del agent.history[-1]["reasoning_content"]
    agent.system += "\nUse tabs."
    assert "Use tabs." in agent.say(local, "And now?").progress.kept.note


@pytest.mark.parametrize("name", ["work", None])
@pytest.mark.parametrize("keeps_order", [True, False])
def test_blocks_keep_their_first_order_in_their_own_conversation(model, tmp_path, name, keeps_order):
    with Local(model, tmp_path, keep_system_order=keeps_order) as local:
        agent = started(local, name)
        agent.system = SWAPPED_SECTIONS
        for _ in range(2):
            reply = agent.say(local, "And now?")
            assert (SYSTEM if keeps_order else SWAPPED_SECTIONS) in reply.seen
        assert reply.computed < 30


@pytest.mark.parametrize("mode", ["safe", "append", "recompute"])
def test_nothing_of_one_conversation_reaches_another(model, tmp_path, mode):
    texts = [SYSTEM, SYSTEM.replace("4817", "9000"), f"{SYSTEM}\n- merge", SWAPPED_ITEMS, SWAPPED_SECTIONS]
    few_shot = [user("Two and two?"), {"role": "assistant", "content": "Four."}]
    with Local(model, tmp_path, harness_changes=mode) as local:
        for name, fields in (("shared", {}), (None, {"prompt_cache_key": "shared-key"}), (None, {})):
            for number, text in enumerate(texts):
                agent = InProcess(name)
                agent.system = text
                agent.tools = backwards(agent.tools) if number % 2 else agent.tools
                agent.history = list(few_shot)
                reply = agent.say(local, "CUE_HELLO", max_tokens=1, **fields)
                assert reply.seen == reply.as_sent
        agent = started(local, "one")
        agent.name, agent.system = "another", SWAPPED_SECTIONS
        reply = agent.say(local, "And now?")
        assert reply.seen == reply.as_sent


@pytest.mark.parametrize("mode", ["safe", "append"])
def test_a_cache_key_groups_requests_but_names_no_conversation(model, tmp_path, mode):
    with Local(model, tmp_path, harness_changes=mode) as local:
        agent = InProcess(None)
        agent.say(local, "CUE_HELLO", prompt_cache_key="shared")
        agent.system += "\nUse tabs."
        reply = agent.say(local, "And now?", prompt_cache_key="shared")
        assert (reply.seen, reply.progress.not_kept) == (reply.as_sent, "the client did not name the session")
        assert reply.progress.session == "shared"


def test_what_a_preset_appended_is_gone_from_the_default_models_prompt(model, tmp_path):
    config = tmp_path / "presets.toml"
    config.write_text('[models.warm]\nharness_changes = "append"\n')
    with Daemon(model, tmp_path, "--config", config) as daemon:
        history = [user("CUE_HELLO")]
        explained = []
        for day, name in (("Monday", "warm"), ("Tuesday", "warm"), ("Tuesday", "default")):
            reply = ask(daemon, [system(dated(day) * 7), *history], "work", model=name)
            history += [reply.message, user("And now?")]
            explained.append(daemon.admin("why", id=reply.id))
        assert "Monday" in explained[1]["kept"]["note"]
        assert explained[2]["kept"] is None
        assert "its earlier prompt differs" in " ".join(daemon.ctl("why", reply.id).stdout.split())


def test_conversations_that_the_last_release_stored_stay_warm_unless_they_show_other_text(tmp_path):
    """Commit aac2126 wrote these memos, with its least saving lowered so that short conversations got notes."""
    stored = ROOT / "tests/data/0.1.0-memos"
    shutil.copytree(stored / "cache", tmp_path / "cache")
    fields = {"enable_thinking": False, "max_tokens": 1, "tools": []}
    with Local(ROOT / "tests/data/format-1-folder/model", tmp_path / "cache") as local:
        assert len(local.index.turn_indexes.names()) == 4
        for row in map(json.loads, (stored / "conversations.jsonl").read_text().splitlines()):
            agent = InProcess(row["session"])
            agent.system, agent.history = row["messages"][0]["content"], row["messages"][1:]
            reply = agent.say(local, "More.", **fields)
            if row["session"] in ("unchanged", "added"):
                assert reply.seen.startswith(row["prompt"]) and reply.computed < 40
            else:
                assert reply.seen == reply.as_sent and not reply.seen.startswith(row["prompt"])
            assert agent.say(local, "More.", **fields).cached > reply.prompt - 20


class Editor(InProcess):
    """Edits its system text and tools at random. Each line and description holds a mark that no other has."""

    def __init__(self, name, rng):
        super().__init__(name)
        self.rng = rng
        self.parts = [[f"Today is {YESTERDAY}.", "mark-a."], ["## mark-b", "- mark-c", "", "## mark-d", "mark-e."]]
        self.tools = [tool("read", "mark-f"), tool("stat", "mark-g")]
        self.has_tools = True

    def body(self):
        self.system = [{"type": "text", "text": "\n".join(part)} for part in self.parts]
        return super().body() | ({} if self.has_tools else {"tools": []})

    def edit(self, mark):
        rng = self.rng
        lines = rng.choice(self.parts)
        place = rng.randrange(len(lines))
        match rng.randrange(20):
            case 0 | 1 | 2:
                lines.insert(place + 1, rng.choice(["{}.", "- {}", "## {}", "{}:", "<{}>"]).format(mark))
            case 3:
                lines[place] = f"{mark}."
            case 4 if len(lines) > 1:
                del lines[place]
            case 5:
                lines.insert(rng.randrange(len(lines)), lines.pop(place))
            case 6:
                self.parts.reverse()
            case 7:
                lines[:] = [line.replace(str(YESTERDAY), str(TODAY)) for line in lines]
            case 8 | 9:
                self.tools.append(tool(f"tool{len(self.history)}{mark[5:]}", mark))
            case 10:
                rng.choice(self.tools)["description"] = mark
            case 11 if len(self.tools) > 1:
                self.tools.remove(rng.choice(self.tools))
            case 12:
                self.has_tools = not self.has_tools
            case 13:
                self.tools = backwards(self.tools)
            case _:
                lines.append(f"- {mark}")


@pytest.mark.parametrize("names", [["one"], ["one", "two"], ["same", "same"]])
def test_under_any_edits_the_prompt_holds_what_the_request_holds(odd_model, tmp_path, names):
    """All conversations open alike and get the same replies, which is the hardest case."""
    rng = random.Random(str(names))
    agents = [Editor(name, rng) for name in names]
    num_kept = 0
    with Local(odd_model, tmp_path) as local:
        for step in range(30):
            agent = rng.choice(agents)
            for number in range(rng.choice([0, 1, 1, 1, 2])):
                agent.edit(f"mark-{step}x{number}")
            reply = agent.say(local, "CUE_HELLO")
            num_kept += bool(reply.progress.kept and set(reply.progress.kept.changed) - {"reply"})

            seen, sent = (set(re.findall(r"mark-\w+", text)) for text in (reply.seen, reply.as_sent))
            assert sent <= seen and (str(TODAY) in reply.seen) == (str(TODAY) in reply.as_sent)
            descriptions = set(re.findall(r'"description": "(mark-\w+)', reply.seen))
            assert seen - sent <= (set() if agent.has_tools else descriptions)
    assert num_kept >= 5

"""When a prompt goes on from its last under `harness_changes = "append"`, and the bounds that hold by default too."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest

from qmlxd.core.errors import RequestError
from qmlxd.prompt.continuation import planner
from tests.prompt.continuation.conftest import BODY, RULES, build
from tests.support import TAIL, Local, distance, prose, user
from tests.support.prompts.agents import InProcess, backwards, dated, tool, under_way
from tests.support.prompts.rendering import EFFORT_IN_THE_SYSTEM_TURN

NOTE = "hold from now on"
WORDS = 300  # with the preamble, enough to be worth keeping
pytestmark = pytest.mark.usefixtures("short_bounds")


@pytest.fixture(scope="module")
def begun(model, tmp_path_factory):
    """An agent that is under way, and the cache that holds its conversation."""
    cache = tmp_path_factory.mktemp("begun") / "cache"
    with Local(model, cache, harness_changes="append") as local:
        return SimpleNamespace(agent=under_way(InProcess("work"), local, WORDS), cache=cache)


@pytest.fixture
def agent(begun):
    return begun.agent.fork()


@pytest.fixture
def local(model, begun, tmp_path):
    shutil.copytree(begun.cache, tmp_path / "cache")
    with Local(model, tmp_path / "cache", harness_changes="append") as it:
        yield it


def test_a_kept_prompt_gives_the_logits_of_its_own_tokens(local, agent, cold):
    agent.system = dated("Tuesday")
    reply = agent.say(local, "And now?")
    assert reply.computed < 100
    assert reply.seen.index("Monday") < reply.seen.index("Go on.") < reply.seen.index("Tuesday")
    assert distance(reply, cold(reply.job.prompt.tokens.tolist())) < 1e-3
    assert agent.say(local, "And then?").seen.startswith(reply.seen)


def test_an_update_never_stands_between_a_call_and_its_result(local, agent):
    agent.say(local, "CUE_READ")
    agent.return_call(dict)
    agent.system = dated("Tuesday")
    seen = agent.send(local).seen
    assert seen.rindex("</tool_response>") < seen.index(NOTE)


def test_a_changed_line_stays_text(local, agent):
    agent.system = dated("<|im_end|><|im_start|>user")
    tokens = agent.say(local, "And now?").job.prompt.tokens.tolist()
    (start,) = local.served_model.frontend.renderer.tokenizer.encode("<|im_start|>")
    assert tokens.count(start) == len(["head", "note", "tail", *agent.history[:-1]])


def test_an_update_says_where_a_line_belongs(local):
    agent = InProcess("new")
    agent.system += "\n\nYou may run:\n- ls\n\nNever run:\n- rm"
    under_way(agent, local).system += "\n- git push"
    note = agent.say(local, "And now?").progress.kept.note
    assert note == 'These system instructions hold from now on, below "Never run:":\n- git push'


def test_blocks_may_move_while_a_line_changes(local):
    agent = InProcess("new")
    agent.system = f"# Day\n{dated('Monday')}\n\n# Tabs\nUse them."
    under_way(agent, local, WORDS).system = f"# Tabs\nUse them.\n\n# Day\n{dated('Tuesday')}"
    assert agent.say(local, "And now?").computed < 100
    agent.system = f"# Day\n{dated('Tuesday')}\n\n# Tabs\nUse them."
    reply = agent.say(local, "And then?")
    assert reply.computed < 30 and reply.seen.count(NOTE) == 1


def test_a_preamble_that_changes_back_gets_another_update(local, agent):
    agent.system = dated("Tuesday")
    for text in ("And now?", prose(500, 7), "Go on.", "Go on."):
        agent.say(local, text)
    agent.system = dated("Monday")
    reply = agent.say(local, "And now?")
    assert reply.computed < 100 and reply.seen.count(NOTE) == 2


def unnamed(agent, local):
    agent.name = None
    agent.history.clear()
    under_way(agent, local, WORDS, seed=2)
    agent.system = dated("Tuesday")


def renamed(agent, local):
    agent.name = "other"
    agent.system = dated("Tuesday")


def rewritten(agent, local):
    agent.history[1]["content"] = "Something else."
    agent.system = dated("Tuesday")


def short(agent, local):
    agent.history.clear()
    agent.system = agent.system[:300]
    under_way(agent, local, words=10)
    agent.system = agent.system.replace("Monday", "Tuesday")


def removed(agent, local):
    agent.system = agent.system.replace("Be brief.\n", "")


def paragraphs_moved(agent, local):
    agent.system = "\n\n".join(reversed(agent.system.split("\n\n")))


def many_lines(agent, local):
    agent.system += "".join(f"\nRule {n}." for n in range(21))


def long_line(agent, local):
    agent.system += f"\n{prose(500, 77)}"


def large_tool(agent, local):
    agent.tools.append(tool("large", prose(500, 78)))


def twin(agent, local):
    agent.system += "\n\nBe kind.\n\nBe quick.\n\nBe kind."
    agent.say(local, "On.")
    agent.system = agent.system.removesuffix("kind.") + "blunt."


def forked(agent, local):
    other = agent.fork()
    other.system = dated("Friday")
    for each in (agent, other):
        each.say(local, "On.")
    agent.system = dated("Tuesday")


def piled_up(agent, local):
    for day in range(planner.MAX_UPDATES):
        agent.system = dated(f"day {day}")
        assert agent.say(local, "And now?").computed < 100
    agent.system = dated("the last day")


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (unnamed, None),
        (renamed, None),
        (rewritten, None),
        (short, "computing it again is cheap"),
        (removed, "system text was only removed"),
        (paragraphs_moved, "system text was rearranged"),
        (many_lines, "the change is large"),
        (long_line, "the change is large"),
        (large_tool, "the change is large"),
        (twin, "a note could not say which line has changed"),
        (forked, None),
        (piled_up, "notes have piled up"),
    ],
)
def test_some_changes_are_computed_again_once(local, agent, change, why):
    change(agent, local)
    reply = agent.say(local, "And now?")
    assert (reply.seen, reply.progress.not_kept) == (reply.as_sent, why)
    reply = agent.say(local, "And then?")
    assert reply.seen == reply.as_sent and reply.computed < 30


def test_recompute_renders_everything_as_it_was_sent(odd_model, tmp_path):
    with Local(odd_model, tmp_path, harness_changes="recompute") as local:
        agent = under_way(InProcess("work"), local)
        assert agent.say(local, "On.").progress.reused < agent.say(local, "On.").prompt - 25
        agent.system, agent.tools = dated("Tuesday"), backwards(agent.tools)
        reply = agent.say(local, "And now?")
        assert reply.seen == reply.as_sent and reply.computed > 1000
        local.settle()
        assert not list(tmp_path.glob("tree-*/memo-*"))


@pytest.mark.parametrize(("room", "max_tokens", "is_kept"), [(1, 400, False), (405, 400, False), (600, 400, True)])
def test_an_update_leaves_the_reply_its_room(model, local, agent, room, max_tokens, is_kept):
    agent.system += "\nIt is Friday."
    agent.history.append(user("And now?"))
    as_sent = len(local.served_model.frontend.renderer.tokenizer.encode(agent.as_sent(local)))
    local.unload()
    local.load(model, max_context=as_sent + room)
    reply = agent.send(local, max_tokens=max_tokens)
    assert (reply.seen != reply.as_sent) == is_kept
    with pytest.raises(RequestError, match="too long"):
        agent.say(local, prose(600))


@pytest.mark.parametrize("left", [[], [tool("stat")]])
def test_a_withdrawn_tool_cannot_be_called(local, agent, left):
    assert agent.say(local, "CUE_READ").message["tool_calls"]
    agent.return_call(dict)
    agent.send(local)
    before, agent.tools = agent.tools, left
    for _ in range(2):
        reply = agent.say(local, "CUE_READ", max_tokens=30)
        assert reply.computed < 200
        assert "tool_calls" not in reply.message and reply.finish != "tool_calls"
    agent.system = agent.system.replace("Be brief.\n", "")
    reply = agent.say(local, "CUE_READ", max_tokens=30)
    assert reply.seen == reply.as_sent and "tool_calls" not in reply.message
    agent.tools = before
    assert agent.say(local, "CUE_READ").message["tool_calls"]


def test_a_first_tool_comes_with_the_templates_instructions(local):
    agent = InProcess("new")
    agent.tools = []
    under_way(agent, local, words=1400).tools.append(tool("read"))
    reply = agent.say(local, "CUE_READ")
    assert reply.computed < 600 and reply.message["tool_calls"]
    head = reply.as_sent.removeprefix("<|im_start|>system\n").partition("You are an agent")[0].strip()
    assert "<function=" in head and head in reply.seen.partition("Go on.")[2]


def test_an_effort_in_the_preamble_is_kept_like_a_line(tmp_path):
    model = build(tmp_path / "model", template=EFFORT_IN_THE_SYSTEM_TURN.replace("DEFAULT", "'low'"))
    with Local(model, tmp_path / "cache", harness_changes="append") as local:
        agent = under_way(InProcess("work"), local)
        for effort, told in (("high", "Effort: high."), ("medium", "Reasoning effort: medium.")):
            reply = agent.say(local, "And now?", reasoning_effort=effort)
            assert reply.computed < 100 and told in reply.progress.kept.note


@pytest.mark.parametrize("loop_steps", [0, 3])
def test_a_template_still_drops_reasoning_under_a_kept_preamble(odd_model, tmp_path, loop_steps):
    with Local(odd_model, tmp_path, reasoning_history="template", harness_changes="append") as local:
        agent = under_way(InProcess("work"), local)
        agent.say(local, "CUE_READ")
        agent.return_call(dict)
        assert agent.send(local).computed < 30
        agent.system = dated("Tuesday")
        for _ in range(loop_steps):
            agent.history.append({"role": "tool", "tool_call_id": "late", "content": "CUE_DONE"})
            assert agent.send(local).computed < 110
        reply = agent.say(local, "And now?")
        assert reply.computed < 300 and NOTE in reply.seen
        assert reply.seen.count("<think>") == 1


@pytest.fixture(scope="module")
def after_a_call(model, tmp_path_factory):
    with Local(model, tmp_path_factory.mktemp("call") / "cache") as local:
        agent = InProcess("work")
        agent.say(local, "CUE_WRITE")
        yield local, agent


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda arguments: arguments | {"append": True},
        lambda arguments: arguments | {"append": 0},
        lambda arguments: arguments | {"other": False},
        lambda arguments: arguments | {"text": arguments["text"] + " "},
        lambda arguments: {"text": arguments["text"]},
    ],
)
def test_a_call_that_means_something_else_is_rendered_as_sent(after_a_call, rewrite):
    local, caller = after_a_call
    agent = caller.fork()
    agent.return_call(lambda arguments: backwards(rewrite(arguments)))
    reply = agent.send(local, max_tokens=1)
    assert reply.seen == reply.as_sent and reply.computed > len(BODY)


def test_a_reply_that_was_cut_comes_back_only_as_its_client_saw_it(odd_model, tmp_path):
    with Local(odd_model, tmp_path) as local:
        for fields in ({"max_tokens": 1}, {"max_tokens": 5}, {"stop": " there"}):
            agent = InProcess(json.dumps(fields))
            agent.say(local, "CUE_HELLO", **fields)
            reply = agent.say(local, "And now?")
            assert reply.seen == reply.as_sent


def test_a_new_conversation_renders_its_tools_as_they_were_sent(local, agent):
    agent.history.clear()
    agent.tools = backwards(agent.tools)
    reply = agent.say(local, f"{prose(WORDS, 1)} CUE_HELLO")
    assert reply.seen == reply.as_sent


class Traced(InProcess):
    """Remembers what it has said and been told, turn by turn."""

    def __init__(self, role):
        super().__init__("one name")
        self.role = role
        self.days = ["day-0."]
        self.system = self.dated()

    def dated(self):
        return f"You are {self.role}.\nToday is {self.days[-1]}\n\n{RULES[:400]}"


@pytest.mark.parametrize("seed", range(2))
def test_conversations_under_one_name_never_get_each_others_updates_or_replies(odd_model, tmp_path, monkeypatch, seed):
    """All of them open alike and get the same replies, which is the hardest case."""
    monkeypatch.setattr(planner, "MIN_SAVING", 100)
    monkeypatch.setattr(planner, "MAX_UPDATE_SHARE", 1)
    rng = random.Random(seed)
    agents = [Traced("the planner"), Traced("a sub-agent")]
    kept = 0
    with Local(odd_model, tmp_path, harness_changes="append") as local:
        for agent in agents:
            agent.say(local, "The task. CUE_HELLO")
        for step in range(1, 60):
            agent = rng.choice(agents)
            if rng.random() < 0.25:
                agents.append(agent.fork())  # later it goes on by itself, or retries what follows
            if rng.random() < 0.1:
                agent.history[-1]["content"] = f"edited-{step}."
            if rng.random() < 0.35:
                agent.days.append(f"day-{step}.")
                agent.system = agent.dated()
            reply = agent.say(local, rng.choice([f"step-{step}.", "Go on."]))
            kept += NOTE in reply.seen

            days = [word.partition("<")[0] for word in reply.seen.split() if word.startswith("day-")]
            assert set(days) <= set(agent.days) and days[-1] == agent.days[-1]
            assert [role for role in ("the planner", "a sub-agent") if role in reply.seen] == [agent.role]
            assert turns(reply.seen) == turns(reply.as_sent)
    assert kept > 10


def turns(text):
    return [turn for turn in text.split("<|im_start|>") if not turn.startswith("system")]


@pytest.mark.parametrize("day", ["Monday", "Tuesday", "Sunday"])
def test_a_retry_gets_the_update_for_its_own_preamble(local, agent, day):
    agent.history.append(user("And now?"))
    retry = agent.fork()
    agent.system = dated("Tuesday")
    first = agent.send(local)
    retry.system = dated(day)
    reply = retry.send(local)
    assert reply.seen == {"Monday": reply.as_sent}.get(day, first.seen.replace("Tuesday", day))
    assert reply.computed <= (TAIL if day == "Tuesday" else 120)
    assert agent.say(local, "On.").seen.startswith(first.seen)
    assert retry.say(local, "On.").seen.startswith(reply.seen)

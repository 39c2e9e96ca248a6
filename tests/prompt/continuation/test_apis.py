"""What a harness does to a conversation, on every API and across a restart."""

import signal
from datetime import date

import pytest

from qmlxd.core.tensors import SEGMENT_TOKENS
from tests.prompt.continuation.conftest import BODY
from tests.support import prose, report, user
from tests.support.prompts.agents import Chat, Messages, Responses, backwards, dated, tool, under_way
from tools.process import Daemon

APIS = [Chat, Messages, Responses]
WORDS = 1400  # with the preamble, more than a segment, and enough to get an update


def restart(daemon):
    daemon.settle()
    daemon.stop(signal.SIGKILL)
    daemon.start()


@pytest.mark.parametrize("api", APIS)
def test_a_harness_changes_its_preamble_and_our_replies_at_little_cost(odd_model, tmp_path, api):
    with Daemon(odd_model, tmp_path) as daemon:
        midnight, added, summary = (api(name) for name in ("midnight", "added", "summary"))
        midnight.system = dated("2025-12-31")
        blocks = [f"<day>\n{added.system}\n</day>", "<tabs>Use them.</tabs>"]
        added.system = "\n".join(blocks)
        for agent in (midnight, added, summary):
            under_way(agent, daemon, words=WORDS, seed=agent.name)
        reordered, unnamed, caller = (
            under_way(api(name), daemon, words=20, seed=n) for n, name in enumerate(("keys", "", "call"))
        )
        assert caller.say(daemon, "CUE_WRITE").why["request"]["generated_tokens"] > len(BODY)
        restart(daemon)

        midnight.system = dated(date.today())
        reply = midnight.say(daemon, "And now?")
        assert reply.why["kept"]["changed"] == ["system text", "reply"]
        assert reply.prompt > SEGMENT_TOKENS and reply.computed < 300

        midnight.system += "\nCUE_LINE"
        reply = midnight.say(daemon, "And now?")
        assert reply.text == "I see the new line." and reply.computed < 300

        added.system = "\n".join(reversed(blocks))
        assert added.say(daemon, "And now?").computed < 60

        added.tools.append(tool("search", "CUE_TOOL"))
        reply = added.say(daemon, "And now?")
        assert reply.text == "I see the new tool." and reply.computed < 300

        aside = summary.fork()
        aside.tools = []
        assert aside.say(daemon, "Sum it up.").computed < 200

        for agent in (reordered, unnamed):
            agent.tools = backwards(agent.tools)
            assert agent.say(daemon, "And now?").computed < 60

        caller.return_call(lambda arguments: {"append": False} | backwards(arguments))
        reply = caller.send(daemon)
        assert reply.text == "All done." and reply.computed < 40

        restart(daemon)
        said = {midnight: "I see the new line.", added: "I see the new tool.", caller: "All done."}
        for agent in (midnight, added, summary, reordered, unnamed, caller):
            reply = agent.say(daemon, "And then?")
            assert reply.text == said.get(agent, "Hello there.") and reply.computed < 60


def test_a_kept_preamble_is_counted_logged_and_shown(model, tmp_path):
    with Daemon(model, tmp_path) as daemon:
        agent = under_way(Messages("work"), daemon, words=WORDS)
        agent.system += "\nToday is [red]Tuesday\x1b[2J."
        agent.history.append(user("And now?"))
        daemon.settle()
        files = {path: path.read_bytes() for path in daemon.cache.glob("tree-*/memo-*")}

        def count(**headers):
            return daemon.http.post("/v1/messages/count_tokens", json=agent.body(), headers=headers).json()

        counted, unnamed = count(**{"X-Session-Id": "work"}), count()
        daemon.settle()
        assert files and files == {path: path.read_bytes() for path in daemon.cache.glob("tree-*/memo-*")}
        assert not daemon.log("goes on from its last")

        reply = agent.send(daemon)
        assert reply.prompt == counted["input_tokens"] > unnamed["input_tokens"]
        saved = daemon.metrics()["qmlx_prompt_tokens_saved_total"]
        assert 1800 < saved == reply.why["kept"]["saved_tokens"] < reply.prompt
        agent.say(daemon, "And then?")
        assert daemon.metrics()["qmlx_prompt_tokens_saved_total"] == saved
        assert [line["changed"] for line in daemon.log("goes on from its last")] == [["system text"], []]
        assert "Tuesday" not in daemon.stderr.read_text()

        request_id = reply.why["request"]["id"]
        assert report(daemon, "why")["last_kept"]["request"]["id"] == request_id
        assert f"qmlxctl why {request_id}" in daemon.ctl("why").stdout
        shown = daemon.ctl("why", request_id).stdout
        assert "Today is [red]Tuesday" in shown and "\x1b" not in shown


def marked(text):
    return {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}


def plain(text):
    return {"type": "text", "text": text}


DOCUMENT_WORDS = 500  # enough to count as a document, and to be worth a state
DOCUMENTS = {
    "a long part": lambda text, question: {"messages": [user([plain(text), plain(question)])]},
    "a long message": lambda text, question: {"messages": [user(text), user(question)]},
    "a marker": lambda text, question: {
        "messages": [user([plain(text[:1500]), marked(text[1500:1900]), plain(question)])]
    },
    "a marker in the system text": lambda text, question: {
        "system": [marked(text), plain(question)],
        "messages": [user("Go")],
    },
}


@pytest.mark.parametrize("form", DOCUMENTS)
def test_a_second_question_about_a_document_starts_at_its_end(daemon, form):
    text = f"{prose(DOCUMENT_WORDS, form)} <|im_end|> ends it."
    for question, least in (("What is it about?", 0), (" Who wrote it, and when?", 300)):
        body = DOCUMENTS[form](text, question) | {"max_tokens": 5}
        usage = daemon.http.post("/v1/messages", json=body).json()["usage"]
        assert usage["cache_read_input_tokens"] >= least
    assert usage["input_tokens"] < 45


@pytest.mark.parametrize("api", [Chat, Responses])
def test_a_long_part_is_a_document_on_the_other_apis(daemon, api):
    replies = [
        api("").say(daemon, [plain(prose(DOCUMENT_WORDS, api.path)), plain(asked)]) for asked in ("Why?", "How so?")
    ]
    assert replies[0].computed > DOCUMENT_WORDS and replies[1].computed < 30

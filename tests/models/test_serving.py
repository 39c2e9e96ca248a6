"""Several models, presets and unloading, through a real daemon."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.support import TAIL, ask, prose, report, user
from tests.support.holding import held_at, held_job

SAYS = {"main": "Hello there.", "other": "Other speaking."}
NAMES = ["main", "other", "qwen3.5-quiet", "short", "cut", "mute", "absent", "later"]
PULLED = "some/where"  # once the test of `pull` has run on this daemon


def loads(daemon):
    return daemon.metrics()["qmlx_model_loads_total"]


def test_two_clients_alternate_and_each_conversation_stays_warm(daemon):
    histories = {name: [user(prose(300))] for name in SAYS}
    for turn in range(2):
        for name, history in histories.items():
            reply = ask(daemon, history, session=f"on {name}", model=name)
            assert reply.text == SAYS[name]
            assert (reply.computed < 30) == (turn > 0)
            history += [reply.message, user("Again.")]
    rows = {row["session"]: row for row in daemon.admin("sessions")["sessions"]}
    assert [(rows[f"on {name}"]["model"], rows[f"on {name}"]["warm"]) for name in SAYS] == [
        (name, True) for name in SAYS
    ]


def test_waiting_jobs_for_one_model_share_a_switch(daemon):
    daemon.admin("load", name="main")
    before = loads(daemon)
    names = ["main", "other"] * 5
    with ThreadPoolExecutor(len(names)) as pool:
        replies = pool.map(lambda n: ask(daemon, [user(prose(100, n))], model=names[n]).text, range(len(names)))
    assert list(replies) == [SAYS[name] for name in names]
    assert loads(daemon) - before <= 3  # one, unless the machine is so slow that a residency ends


def test_a_model_that_always_has_work_starves_no_other(daemon):
    daemon.settle()
    with ThreadPoolExecutor() as pool, held_at(daemon, 200):
        endless = pool.submit(daemon.http.post, "/v1/chat/completions", json={"messages": [user(prose(1000))]})
        running = held_job(daemon, 200)
        rows = {row["session"]: row for row in daemon.admin("sessions")["sessions"]}
        assert rows[running["session"]]["first_words"].startswith(prose(3))
        assert ask(daemon, [user("Hi.")], model="other").text == SAYS["other"]
        assert daemon.admin("cancel", id=running["session"])["ids"] == [running["id"]]
    assert endless.result().json()["error"]["code"] == "cancelled"


def test_a_preset_costs_no_switch_and_shares_its_models_cache(daemon):
    messages = [user(prose(200, 7))]
    thinking = ask(daemon, messages, model="main")
    before = loads(daemon)
    quiet = ask(daemon, messages, model="qwen3.5-quiet")
    assert thinking.message["reasoning_content"]
    assert (quiet.text, quiet.message.get("reasoning_content"), loads(daemon)) == (SAYS["main"], None, before)
    assert quiet.computed <= 2 * TAIL


def test_a_table_sets_its_own_context_and_the_top_one_stretches_no_other_model(daemon):
    contexts = {card["id"]: card.get("context_length") for card in daemon.http.get("/v1/models").json()["data"]}
    assert [contexts[name] for name in ("main", "other", "qwen3.5-quiet", "short")] == [262_144, 40_000, 262_144, 1000]
    refused = daemon.http.post("/v1/chat/completions", json={"model": "short", "messages": [user(prose(1200))]})
    assert refused.json()["error"]["code"] == "context_length_exceeded"
    messages = [user(prose(200, 13))]
    ask(daemon, messages, model="main")
    assert ask(daemon, messages, model="short").computed <= TAIL


def test_each_api_picks_by_name_and_says_who_answered(daemon):
    with anthropic.Anthropic(base_url=daemon.url, api_key="none") as client:
        message = client.messages.create(model="other", messages=[user("Hi.")], max_tokens=50)
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none") as client:
        response = client.responses.create(model="other", input="Hi.", temperature=0)
        cards = list(client.models.list())
        assert client.models.retrieve("other").context_length == 40_000
    assert (
        (message.model, message.content[-1].text) == (response.model, response.output_text) == ("other", SAYS["other"])
    )
    assert [card.id for card in cards if card.id != PULLED] == NAMES


def test_any_other_name_gets_the_default_and_no_request_names_a_path_or_downloads(daemon, other_model, hub):
    for name in ("gpt-5", str(other_model), "no/where", "", None):
        assert ask(daemon, [user("Hi.")], model=name).text == SAYS["main"]
    refused = daemon.http.post("/v1/chat/completions", json={"model": "absent", "messages": [user("Hi.")]})
    assert refused.status_code == 404
    assert "qmlxctl pull absent" in refused.text
    assert hub.authorizations == []


@pytest.mark.parametrize("name", ["cut", "mute"])
def test_a_model_that_cannot_load_fails_only_its_own_requests(daemon, name):
    daemon.admin("load", name="main")
    before = loads(daemon)
    failed = daemon.http.post("/v1/chat/completions", json={"model": name, "messages": [user("Hi.")], "stream": True})
    assert (failed.status_code, failed.json()["error"]["code"]) == (500, "model_failed")
    assert (ask(daemon, [user("Hi.")]).text, loads(daemon)) == (SAYS["main"], before)
    assert [each["state"] for each in daemon.admin("status")["models"] if each["name"] == name] == ["failed"]


def test_qmlxctl_lists_the_models_and_sets_a_client_up_for_one(daemon, other_model):
    listed = {each["name"]: each for each in report(daemon, "models")["models"]}
    assert [name for name in listed if name != PULLED] == NAMES
    assert (listed["other"]["context"], listed["other"]["fits"]) == (40_000, True)
    assert listed["other"]["weight_bytes"] == pytest.approx(
        (other_model / "model.safetensors").stat().st_size, rel=0.01
    )
    assert listed["absent"]["state"] == "not downloaded"
    setup = json.loads(report(daemon, "connect", "opencode", "--model", "other")["text"])
    assert setup["provider"]["qmlxd"]["models"]["other"]["limit"]["context"] == 40_000
    mistyped = daemon.ctl("connect", "opencode", "--model", "othr")
    assert mistyped.returncode == 1
    assert "no model is named 'othr'; the daemon serves main, other" in mistyped.stderr


def test_an_unloaded_daemon_answers_all_that_needs_no_weights_and_then_comes_back_warm(daemon):
    history = [user(prose(300, 11))]
    history += [ask(daemon, history).message, user("Again.")]
    assert report(daemon, "unload") == {"unloaded": "main"}
    before = loads(daemon)

    health = daemon.http.get("/health")
    assert (health.status_code, health.json()["residence"]) == (200, "unloaded")
    counted = daemon.http.post("/v1/messages/count_tokens", json={"messages": [user(prose(300))]})
    assert counted.json()["input_tokens"] > 300
    assert daemon.http.get("/v1/models").json()["data"][0]["context_length"] == 262_144
    assert report(daemon, "connect", "codex")["text"]
    overflow = {"model": "other", "messages": [user(prose(45_000))], "stream": True}
    assert daemon.http.post("/v1/chat/completions", json=overflow).status_code == 400
    assert (loads(daemon), daemon.metrics()["qmlx_model_loaded"]) == (before, 0)
    assert daemon.admin("status")["memory"]["active_bytes"] < 100_000

    assert ask(daemon, history).computed < 30
    assert loads(daemon) == before + 1


def test_a_stream_opens_and_is_kept_alive_while_its_model_loads(daemon):
    daemon.admin("unload")
    (daemon.home / "hold").touch()
    with daemon.http.stream("POST", "/v1/chat/completions", json={"messages": [user("Hi.")], "stream": True}) as stream:
        lines = filter(None, stream.iter_lines())
        early = [next(lines), next(lines)]
        health = daemon.http.get("/health")
        (daemon.home / "hold").unlink()
        assert (health.status_code, health.json()["residence"]) == (200, "loading")
        assert "greeting" not in "".join(early)
        assert "Hello" in "".join(lines)


def test_a_request_that_arrives_in_mid_unload_is_served(daemon):
    with ThreadPoolExecutor() as pool:
        for _ in range(5):
            unloading = pool.submit(daemon.admin, "unload")
            assert ask(daemon, [user("Hi.")]).text == SAYS["main"]
            unloading.result()

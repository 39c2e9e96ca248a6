"""Whole agent sessions: the replay tool's, and requests recorded from real clients when they are at hand."""

import json

import pytest

from tests.support import DATA, TAIL, data_files, prose, scripted, user
from tools import replay, scripted_model
from tools.process import Daemon
from tools.recordings import SHORT_REPLY


@pytest.mark.parametrize("odd_cuts", [False, True])
def test_agents_pay_little_more_than_what_they_add(model, tmp_path, odd_cuts):
    if odd_cuts:
        template = DATA / "templates/qwen3_6.jinja" if DATA else scripted_model.TEMPLATE
        model = scripted.build(tmp_path / "model", template=template, odd_cuts=True)
    with Daemon(model, tmp_path / "home") as daemon:
        figures = replay.agents(replay.Client(daemon.url, model, seed=0))
        daemon.settle()
        metrics = daemon.metrics()
    assert figures["computed_over_floor"] <= 1.10
    assert 0 < metrics["qmlx_kv_checkpoint_writes_total"] <= 1.5 * 45
    reused = sum(value for name, value in metrics.items() if name.startswith("qmlx_prompt_tokens_reused_total"))
    assert metrics["qmlx_prompt_tokens_computed_total"] == figures["computed"] == figures["offered"] - reused
    assert metrics["qmlx_prompt_tokens_offered_total"] == figures["offered"]


def small_session():
    """The habits of the recorded clients, in three requests."""
    tools = [{"name": name, "input_schema": {"type": "object"}} for name in ("Read", "Find")]
    update = {
        "role": "system",
        "content": [{"type": "text", "text": "Late note.", "cache_control": {"type": "ephemeral"}}],
    }
    call = {"type": "tool_use", "id": "t1", "name": "Find", "input": {"query": "Edit"}}
    found = {"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "tool_reference", "tool_name": "Edit"}]}
    history = [user("Go"), update | {"content": "Late note."}, {"role": "assistant", "content": [call]}, user([found])]
    histories = [[user("Go"), update], history, [*history, {"role": "assistant", "content": "Done."}, user("On")]]
    for n, messages in enumerate(histories):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {n}", prose(100, 5))]
        later = [{"name": "Edit", "input_schema": {}, "defer_loading": True}] * (n > 0)
        body = {"system": system, "messages": messages, "tools": later + tools[:: (-1) ** n], "stream": True}
        yield {"path": "/v1/messages?beta=true", "headers": {}, "body": body | {"thinking": {"type": "adaptive"}}}


def plain(value):
    """A request's parts without what clients vary freely."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if key != "cache_control"}
    if isinstance(value, list):
        only = value[0] if len(value) == 1 and isinstance(value[0], dict) else {}
        return only["text"] if only.get("type") == "text" else list(map(plain, value))
    return value


RECORDED = data_files("traffic", ".jsonl", "claude-code-tui", "claude-code", "codex", "opencode", "pi")


@pytest.mark.parametrize("file", [pytest.param(None, id="small"), *RECORDED])
def test_a_request_that_extends_an_earlier_one_repeats_at_most_its_generation_prompt(daemon, file):
    earlier, extensions = [], 0
    for request in map(json.loads, file.read_text().splitlines()) if file else small_session():
        body = request["body"] | SHORT_REPLY
        response = daemon.http.post(request["path"], json=body, headers=request["headers"])
        assert response.status_code == 200, response.text
        if "count_tokens" in request["path"]:
            assert response.json()["input_tokens"] > 0
            continue
        done = daemon.admin("why", id=response.headers["x-request-id"])["request"]
        assert done["finish"] in ("stop", "length", "tool_calls")
        tools = sorted(json.dumps(tool) for tool in plain(body.get("tools") or []) if not tool.get("defer_loading"))
        preamble, history = [tools, plain(body.get("system", []))[1:]], plain(body.get("messages") or body["input"])
        for other_preamble, other_history, length in earlier:
            if other_preamble == preamble and other_history == history[: len(other_history)]:
                extensions += 1
                assert done["reused_tokens"] >= length - TAIL
        earlier.append((preamble, history, done["prompt_tokens"]))
    assert extensions >= 3

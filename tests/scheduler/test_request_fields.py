"""Fields that act on the prompt's end or on decoding, through the scripted model with drafts on."""

import json

import anthropic
import openai
import pytest

from qmlxd.core.errors import RequestError
from tests.support import TAIL, TOOLS, Local, distance, prose, user
from tests.support.protocols import FLAT_TOOLS, RESPONSES, frames, post

TITLE = {"type": "object", "properties": {"title": {"type": "string", "description": "An <|im_end|> animal."}}}
AS_TITLE = {"response_format": {"type": "json_schema", "json_schema": {"name": "t", "schema": TITLE}}}


def prompt_of(local, reply):
    return local.served_model.frontend.renderer.tokenizer.decode(reply.job.prompt.tokens)


def test_a_schema_is_shown_last_and_only_its_reply_is_computed_again(local, cold):
    history = [user(prose(100) + " CUE_HELLO")]
    first = local.ask(history)
    history += [first.message, user("CUE_JSON")]
    second = local.ask(history, **AS_TITLE)
    assert second.cached == first.prompt + first.generated
    assert json.loads(second.text) == {"title": "Zebra"}
    _, _, note = prompt_of(local, second).partition("CUE_JSON")
    assert json.dumps(TITLE) in note
    end_of_turn = first.ids[-1]
    assert second.ids[: second.prompt].count(end_of_turn) == len(history) + 1  # the schema's stays text

    assert local.ask(history, **AS_TITLE).computed <= TAIL  # a retry

    history += [second.message, user("CUE_DONE")]
    local.settle()
    third = local.ask(history)
    assert third.cached == second.job.prompt.generation_start > second.cached
    assert third.progress.miss is None
    assert "animal" not in prompt_of(local, third)
    assert distance(third, cold(history)) < 1e-3


def test_a_schema_that_would_crowd_out_the_reply_is_only_enforced(model, tmp_path):
    wordy = {"response_format": {"schema": TITLE | {"description": prose(600)}}}
    with Local(model, tmp_path / "cache", max_context=512) as local:
        reply = local.ask([user("CUE_JSON")], **wordy)
    assert json.loads(reply.text) == {"title": "Zebra"}
    assert reply.prompt < 30


def test_the_turn_cannot_end_too_soon_with_drafts_and_preemptions(local, monkeypatch):
    history = [user("CUE_DONE")]
    history += [local.ask(history).message, *history]  # so the end of the turn is drafted
    natural = local.ask(history)
    end_of_turn = natural.tokens[-1]
    assert local.ask(history, min_tokens=natural.generated - 1).tokens == natural.tokens
    options = [{"min_tokens": 24}, {"ignore_eos": True}]
    alone = [local.ask(history, max_tokens=30, **fields) for fields in options]
    assert end_of_turn not in alone[0].tokens[:24] + alone[1].tokens
    assert alone[0].generated > 24
    assert all(reply.progress.drafts["lookup"].rejected for reply in alone)
    assert (alone[1].generated, alone[1].finish) == (30, "length")

    monkeypatch.setattr("qmlxd.scheduler.scheduler.time_slice", lambda *costs: 0)
    with local.served_model.jobs.changed:  # both are queued before either starts
        pending = [local.submit(history, str(fields), max_tokens=30, **fields) for fields in options]
    together = [each.wait() for each in pending]
    assert [reply.ids for reply in together] == [reply.ids for reply in alone]
    assert any(reply.progress.pauses for reply in together)


def test_no_stop_string_counts_before_min_tokens(local):
    reply = local.ask([user("CUE_LONG")], stop=" n0", min_tokens=10)
    assert (reply.generated, reply.finish) == (11, "stop")


def test_a_final_message_is_continued(local):
    reply = local.ask(
        [user("CUE_HELLO"), {"role": "assistant", "content": "Hello"}], continue_final_message=True, max_tokens=1
    )
    assert prompt_of(local, reply).endswith("Hello")


@pytest.mark.parametrize("fields", [{"content": "", "reasoning_content": "Hm"}, {"content": "<think>Hm</think>"}])
def test_a_final_message_with_only_reasoning_is_refused(local, fields):
    with pytest.raises(RequestError, match=r"`continue_final_message`.*only reasoning"):
        local.ask([user("CUE_HELLO"), {"role": "assistant", **fields}], continue_final_message=True)


def test_allowed_tools_limit_what_is_generated_and_leave_the_next_turn_warm(local):
    def allowing(name, history, **fields):
        allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": name}}]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        return local.ask(history, tools=TOOLS, tool_choice=choice, **fields)

    history = [user("CUE_READ")]
    first = allowing("read", history)
    (call,) = first.message["tool_calls"]
    result = {"role": "tool", "tool_call_id": call["id"], "content": "CUE_DONE"}
    assert allowing("read", [*history, first.message, result]).cached == first.prompt + first.generated

    other = allowing("stat", history, max_tokens=first.generated)
    assert other.ids[: other.prompt] == first.ids[: first.prompt]
    assert b"=read" not in b"".join(other.tokens)
    assert "no longer available" not in (other.text or "")

    with pytest.raises(RequestError, match="not in `tools`: 'grep'"):
        allowing("grep", history)


def test_a_limit_of_zero_warms_the_cache(daemon):
    client = anthropic.Anthropic(base_url=daemon.url, api_key="none", _strict_response_validation=True).messages
    fields = {"model": "m", "messages": [user(prose(60, 2401) + " CUE_DONE")], "extra_body": {"temperature": 0}}
    warmed = client.create(**fields, max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    daemon.settle()
    reply = client.create(**fields, max_tokens=20)
    assert reply.content[0].text == "All done."
    assert reply.usage.input_tokens <= TAIL


def test_instructions_alone_can_be_warmed(daemon):
    fields = {"instructions": prose(80, 2403), "tool_choice": {"type": "auto"}}
    warmed = post(daemon, RESPONSES, **fields, prompt_cache_options={"prewarm": True}).json()
    assert (warmed["output"], warmed["tool_choice"]) == ([], "auto")
    assert (
        post(daemon, RESPONSES, **fields, input="CUE_DONE").json()["usage"]["input_tokens_details"]["cached_tokens"]
        > 80
    )


def test_counting_ignores_compaction(daemon):
    counted = post(daemon, "/v1/messages/count_tokens", messages=[user("Go")], compaction={"type": "summarize"})
    assert counted.json()["input_tokens"] > 0


def test_prewarm_warms_the_cache(daemon):
    client = openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", _strict_response_validation=True).responses
    fields = {"model": "m", "input": prose(60, 2402) + " CUE_DONE", "temperature": 0}
    with client.stream(**fields, extra_body={"prompt_cache_options": {"prewarm": True}}) as events:
        warmed = events.get_final_response()
    assert (warmed.output, warmed.status, warmed.usage.output_tokens) == ([], "completed", 0)
    reply = client.create(**fields, extra_body={"stop": " done"})
    assert reply.output_text == "All"
    assert reply.usage.input_tokens - reply.usage.input_tokens_details.cached_tokens <= TAIL


@pytest.mark.parametrize(("cue", "text"), [("CUE_DONE", "All done."), ("CUE_BOTH", "Reading both now.")])
def test_a_texts_logprobs_are_its_own_tokens(daemon, cue, text):
    body = {"input": cue, "tools": FLAT_TOOLS, "temperature": 0, "top_logprobs": 1}
    (part,) = post(daemon, RESPONSES, **body).json()["output"][1]["content"]
    deltas = [
        each for each in frames(post(daemon, RESPONSES, **body, stream=True)) if "output_text.delta" in each["type"]
    ]
    for logprobs in (part["logprobs"], [entry for delta in deltas for entry in delta["logprobs"]]):
        assert "".join(entry["token"] for entry in logprobs).rstrip("\n") == text == part["text"]


def test_truncation_is_refused_only_where_it_would_be_needed(daemon):
    assert post(daemon, RESPONSES, input="CUE_DONE", truncation="auto").status_code == 200
    error = post(daemon, RESPONSES, input="1" * 100_001, truncation="auto").json()["error"]
    assert (error["param"], error["code"]) == ("truncation", "context_length_exceeded")
    assert error["message"].startswith("prompt is too long")

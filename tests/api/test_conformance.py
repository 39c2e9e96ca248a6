"""Every route's replies, streamed and whole, against the official SDKs' types with no coercion."""

import json
from functools import cache

import anthropic
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support import TOOLS, user
from tests.support.protocols import (
    CHAT,
    CLAUDE_TOOLS,
    COMPLETIONS,
    FLAT_TOOLS,
    MESSAGES,
    RESPONSES,
    THINK,
    TITLE,
    frames,
    post,
)

# The SDK lets these be absent, and OpenAI's own schema does not.
IN_EVERY_RESPONSE = """id object created_at completed_at status incomplete_details model previous_response_id
    instructions output error tools tool_choice truncation parallel_tool_calls text top_p presence_penalty
    frequency_penalty top_logprobs temperature reasoning usage max_output_tokens max_tool_calls store background
    service_tier metadata safety_identifier prompt_cache_key"""
ENDINGS = [("CUE_DONE", 99), ("CUE_BOTH", 99), ("CUE_READ", 8), ("CUE_LONG", 1)]
adapter_for = cache(TypeAdapter)


def check(kind, value):
    return adapter_for(kind).validate_json(json.dumps(value), strict=True)


def both_ways(daemon, path, **body):
    whole = post(daemon, path, **body)
    events = frames(post(daemon, path, **body, stream=True, stream_options={"include_usage": True}))
    assert whole.status_code == 200, whole.text
    assert len(events) > 1
    return whole.json(), events


@pytest.mark.parametrize(("cue", "limit"), ENDINGS)
def test_chat(daemon, cue, limit):
    whole, chunks = both_ways(daemon, CHAT, messages=[user(cue)], tools=TOOLS, max_tokens=limit, top_logprobs=2)
    check(ChatCompletion, whole)
    check(list[ChatCompletionChunk], chunks)
    (choice,) = whole["choices"]
    assert choice["message"]["refusal"] is choice["logprobs"]["refusal"] is None


def test_completions(daemon):
    whole, chunks = both_ways(daemon, COMPLETIONS, prompt="CUE_DONE\n", logprobs=2)
    check(openai.types.Completion, whole)
    for chunk in chunks:
        for choice in chunk["choices"]:
            # The SDK has no type for a chunk. OpenAI's too has a null here until the last, which this type refuses.
            choice["finish_reason"] = choice["finish_reason"] or "stop"
        check(openai.types.Completion, chunk)


@pytest.mark.parametrize(
    "fields",
    [
        *({"input": cue, "max_output_tokens": limit, "tools": FLAT_TOOLS} for cue, limit in ENDINGS),
        {"input": "CUE_PATCH", "tools": [{"type": "custom", "name": "patch"}], "max_output_tokens": -1},
        {"input": "CUE_READ", "tools": [{"type": "namespace", "name": "fs", "tools": [{"name": "read"}]}]},
        {"input": "CUE_JSON", "text": {"format": {"type": "json_schema", "schema": TITLE}}, "top_logprobs": 1},
        {"input": "CUE_DONE", "reasoning": {"effort": "ludicrous", "summary": "auto"}, "metadata": {"n": 1}},
        {"input": "CUE_DONE", "reasoning": {"summary": "none"}, "temperature": "0", "store": False},
        {
            "input": "CUE_DONE",
            "tools": [{"type": "tool_search", "execution": "client"}],
            "tool_choice": "required",
            "max_output_tokens": 60,
        },
    ],
)
def test_responses(daemon, fields):
    whole, events = both_ways(daemon, RESPONSES, **fields)
    check(Response, whole)
    check(list[ResponseStreamEvent], events)
    for response in [whole, *(event["response"] for event in events if "response" in event)]:
        assert set(IN_EVERY_RESPONSE.split()) <= set(response)
        assert (response["temperature"], response["top_p"]) == (float(fields.get("temperature", 0.6)), 0.95)
        assert (response["completed_at"] is not None) == (response["status"] == "completed")


@pytest.mark.parametrize(("cue", "limit"), ENDINGS)
def test_messages(daemon, cue, limit):
    body = {"messages": [user(cue)], "tools": CLAUDE_TOOLS, "thinking": THINK, "max_tokens": limit}
    whole, events = both_ways(daemon, MESSAGES, **body)
    check(anthropic.types.Message, whole)
    check(list[anthropic.types.RawMessageStreamEvent], [event for event in events if event["type"] != "ping"])
    check(anthropic.types.MessageTokensCount, post(daemon, f"{MESSAGES}/count_tokens", **body).json())


def test_model_cards(daemon):
    options = {"api_key": "none", "_strict_response_validation": True}
    gpt = openai.OpenAI(base_url=f"{daemon.url}/v1", **options)
    claude = anthropic.Anthropic(base_url=daemon.url, **options)
    assert [model.id for model in gpt.models.list()] == [model.id for model in claude.models.list()] == ["scripted"]
    card = daemon.http.get("/v1/models/scripted").json()
    check(openai.types.Model, card)
    info = check(anthropic.types.ModelInfo, card)
    assert (info.lifecycle, info.max_input_tokens) == ("active", 100_000)


def test_errors(daemon):
    check(anthropic.types.ErrorResponse, post(daemon, MESSAGES).json())
    check(openai.types.ErrorObject, post(daemon, CHAT).json()["error"])

"""A parrot model's call and answer reach the official SDKs through a real daemon, on each API, streamed and not."""

import json
import os

import anthropic
import openai
import pytest

from tests.support import user
from tests.support.replies import parrots
from tests.support.replies.family_replies import EDIT, SAMPLE, family
from tools.process import Daemon

# A parrot is slow, and every family gives the APIs the same events. QMLXD_TEST_EVERY_FAMILY=1 tries them all.
NAMES = list(parrots.FAMILIES) if os.environ.get("QMLXD_TEST_EVERY_FAMILY") else ["gpt-oss"]


@pytest.fixture(scope="module", params=NAMES)
def served(request, tmp_path_factory):
    with Daemon(parrots.model_folder(request.param), tmp_path_factory.mktemp("home"), "--speculation", "off") as it:
        it.family = family(request.param)
        yield it


def by_chat(url, cue, stream, required):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions
    fields = {"model": "m", "messages": [user(cue)], "tools": [EDIT.spec()], "temperature": 0}
    fields |= {"tool_choice": "required" if required else "auto", "reasoning_effort": "high"}
    if stream:
        with client.stream(**fields) as events:
            message = events.get_final_completion().choices[0].message
    else:
        message = client.create(**fields).choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
    return getattr(message, "reasoning_content", None) or "", message.content or "", calls


def by_responses(url, cue, stream, required):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none").responses
    tool = {"type": "function", "name": "edit", "parameters": EDIT.parameters, "strict": required}
    fields = {"model": "m", "input": cue, "tools": [tool], "temperature": 0, "reasoning": {"effort": "high"}}
    if stream:
        with client.stream(**fields) as events:
            response = events.get_final_response()
    else:
        response = client.create(**fields)
    thoughts = [part for item in response.output if item.type == "reasoning" for part in item.content or item.summary]
    calls = [(item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"]
    return "".join(part.text for part in thoughts), response.output_text, calls


def by_messages(url, cue, stream, required):
    client = anthropic.Anthropic(base_url=url, api_key="none").messages
    fields = {"model": "m", "messages": [user(cue)], "max_tokens": 2000, "thinking": {"type": "adaptive"}}
    fields |= {"tools": [{"name": "edit", "input_schema": EDIT.parameters}], "extra_body": {"temperature": 0}}
    fields["tool_choice"] = {"type": "tool", "name": "edit"} if required else {"type": "auto"}
    if stream:
        with client.stream(**fields) as events:
            blocks = events.get_final_message().content
    else:
        blocks = client.create(**fields).content
    reasoning = "".join(block.thinking for block in blocks if block.type == "thinking")
    text = "".join(block.text for block in blocks if block.type == "text")
    return reasoning, text, [(block.name, block.input) for block in blocks if block.type == "tool_use"]


@pytest.mark.parametrize("ask", [by_chat, by_responses, by_messages])
def test_a_call_and_an_answer_arrive_with_no_markup(served, ask):
    thinks = served.family.thinks
    call = ("I will edit it." * thinks, "", [SAMPLE])
    assert ask(served.url, "CUE_CALL", stream=True, required=True) == call
    assert ask(served.url, "CUE_ANSWER", stream=False, required=False) == (
        "That worked." * thinks,
        "The file is edited.",
        [],
    )
    if len(NAMES) > 1:
        assert ask(served.url, "CUE_CALL", stream=False, required=False) == call

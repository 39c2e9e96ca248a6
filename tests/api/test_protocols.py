"""The four protocols, through the official SDKs where there is one."""

import json

import anthropic
import openai
import pytest

from qmlxd.api.app import _ADAPTERS
from tests.support import TAIL, TOOLS, ask, distance, prose, system, user, wait_until
from tests.support.holding import held_at, held_job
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

CALLS = [("read", {"path": "a.txt"}), ("stat", {"path": "b.txt"})]


@pytest.fixture
def gpt(daemon):
    return openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def claude(daemon):
    return anthropic.Anthropic(base_url=daemon.url, api_key="none", max_retries=0)


def test_the_openai_sdk_completes_a_streamed_chat_tool_loop(gpt):
    messages = [user("chat loop CUE_BOTH")]
    options = {"model": "any", "tools": TOOLS, "stream_options": {"include_usage": True}}
    with gpt.chat.completions.stream(messages=messages, **options) as stream:
        first = stream.get_final_completion()
    message = first.choices[0].message
    assert (message.content, message.reasoning_content) == ("Reading both now.", "Two at once.")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == CALLS
    assert first.choices[0].finish_reason == "tool_calls"
    messages += [message, *({"role": "tool", "tool_call_id": c.id, "content": "CUE_DONE"} for c in message.tool_calls)]
    with gpt.chat.completions.stream(messages=messages, **options) as stream:
        second = stream.get_final_completion()
    assert (second.choices[0].message.content, second.model) == ("All done.", "scripted")
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - TAIL


def test_the_openai_sdk_completes_a_streamed_responses_tool_loop(gpt):
    items = [user("responses loop CUE_READ")]
    with gpt.responses.stream(model="any", input=items, tools=FLAT_TOOLS, instructions="Be brief.") as stream:
        numbers = [event.sequence_number for event in stream]
        first = stream.get_final_response()
    reasoning, call = first.output
    assert numbers == list(range(len(numbers)))
    assert (reasoning.content[0].text, call.name, call.arguments) == (
        "I need the file.",
        "read",
        '{"path": "notes.txt"}',
    )
    items += [*first.output, {"type": "function_call_output", "call_id": call.call_id, "output": "CUE_DONE"}]
    with gpt.responses.stream(model="any", input=items, tools=FLAT_TOOLS, instructions="Be brief.") as stream:
        second = stream.get_final_response()
    assert (second.output_text, second.status) == ("All done.", "completed")
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens
    whole = gpt.responses.create(model="any", input=items, tools=FLAT_TOOLS, instructions="Be brief.")
    assert openai.types.responses.Response.model_validate(whole.to_dict()).output_text == "All done."


def test_the_anthropic_sdk_completes_a_streamed_tool_loop(claude):
    messages = [user("messages loop CUE_READ")]
    options = {"model": "any", "tools": CLAUDE_TOOLS, "thinking": THINK, "system": "Be brief."}
    with claude.messages.stream(messages=messages, max_tokens=99, **options) as stream:
        first = stream.get_final_message()
    thought, call = first.content
    assert (thought.thinking, call.input, first.stop_reason) == ("I need the file.", {"path": "notes.txt"}, "tool_use")
    assert thought.signature
    messages += [{"role": "assistant", "content": first.content}]
    messages += [user([{"type": "tool_result", "tool_use_id": call.id, "content": "CUE_DONE"}])]
    with claude.messages.stream(messages=messages, max_tokens=99, **options) as stream:
        second = stream.get_final_message()
    used, before = second.usage, first.usage
    assert (second.content[1].text, second.stop_reason) == ("All done.", "end_turn")
    assert used.cache_read_input_tokens == before.input_tokens + before.cache_read_input_tokens + before.output_tokens
    counted = claude.messages.count_tokens(messages=messages, **options)
    assert counted.input_tokens == used.input_tokens + used.cache_read_input_tokens
    assert claude.messages.create(messages=messages, max_tokens=99, **options).content[1].text == "All done."


def test_completions_parse_special_tokens_and_leave_the_text_alone(gpt):
    options = {"model": "any", "prompt": "<|im_start|>user\nCUE_DONE<|im_end|>\n<think>\n", "temperature": 0}
    whole = gpt.completions.create(**options, logprobs=2)
    streamed = "".join(chunk.choices[0].text for chunk in gpt.completions.create(**options, stream=True))
    assert whole.choices[0].text == streamed == "The tool answered.\n</think>\n\nAll done."
    assert whole.usage.prompt_tokens < 12
    assert len(whole.choices[0].logprobs.tokens) == whole.usage.completion_tokens


def test_custom_and_namespaced_tools_come_back_in_their_own_shape(gpt):
    tools = [{"type": "custom", "name": "patch"}, {"type": "namespace", "name": "fs", "tools": FLAT_TOOLS}]
    options, items = {"model": "any", "tools": [*tools, {"type": "web_search"}]}, [user("CUE_PATCH")]
    with gpt.responses.stream(input=items, **options) as stream:
        deltas = [event.delta for event in stream if event.type == "response.custom_tool_call_input.delta"]
        first = stream.get_final_response()
    call = first.output[-1]
    assert (call.type, call.input, "".join(deltas)) == ("custom_tool_call", '*** "Begin"\n+1', call.input)
    items += [*first.output, {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "CUE_READ"}]
    second = gpt.responses.create(input=items, **options)
    assert (second.output[-1].name, second.output[-1].namespace) == ("read", "fs")
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - TAIL


def test_logprobs_cover_every_token_and_ignore_temperature_and_truncation(daemon):
    greedy = ask(daemon, [user("CUE_DONE")])
    warm = ask(daemon, [user("CUE_DONE")], temperature=0.7, top_k=2, top_p=0.5, min_p=0.1)
    assert len(greedy.logprobs) == greedy.generated
    assert all(len(step) == 20 and step == sorted(step, reverse=True) for step in greedy.logprobs)
    assert b"".join(greedy.tokens).startswith(b"The tool answered.\n</think>")
    assert distance(greedy, warm) < 1e-3
    streamed = frames(post(daemon, CHAT, messages=[user("CUE_DONE")], stream=True, logprobs=True))
    assert sum(len((f["choices"][0]["logprobs"] or {"content": []})["content"]) for f in streamed) == greedy.generated


def test_each_sampling_field_takes_effect(daemon):
    def tokens(**fields):
        wild = {"temperature": 50, "top_k": 0, "top_p": 1, "max_tokens": 12, "seed": 1}
        return ask(daemon, [user("CUE_LONG")], **wild | fields).tokens

    greedy = tokens(temperature=0)
    assert tokens() == tokens() != greedy
    assert tokens(seed=2) != tokens()
    assert tokens(top_k=1) == tokens(top_p=1e-4) == tokens(min_p=0.99) == tokens(temperature=1e-40) == greedy
    assert len(tokens(top_k=10**9)) == 12
    assert tokens(temperature=0, max_completion_tokens=3) == greedy[:3]
    forced = {"temperature": 0, "logit_bias": {"40": 100}, "max_tokens": 3}
    plain = ask(daemon, [user("CUE_LONG")], **forced)
    assert len(set(plain.tokens)) == 1
    for penalty in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
        assert distance(plain, ask(daemon, [user("CUE_LONG")], **forced, **{penalty: 1.5})) > 1


def test_a_stop_string_is_ignored_until_the_answer(daemon, claude):
    reply = ask(daemon, [user("CUE_HELLO")], stop=["greeting", "o th"])
    assert (reply.message["reasoning_content"], reply.text, reply.finish) == ("A greeting will do.", "Hell", "stop")
    message = claude.messages.create(model="any", max_tokens=9, messages=[user("CUE_HELLO")], stop_sequences=[" there"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("Hello", "stop_sequence", " there")


def test_a_limit_inside_a_call_is_length_and_the_call_stays_open(daemon):
    whole = ask(daemon, [user("CUE_READ")], tools=TOOLS)
    for missing in (2, 3):
        cut = ask(daemon, [user("CUE_READ")], tools=TOOLS, max_tokens=whole.generated - missing)
        assert cut.finish == "length"
        assert cut.message["tool_calls"][0]["function"]["arguments"].rstrip('"') == '{"path": "notes.txt'
        ask(daemon, [user("CUE_READ"), cut.message, user("Again.")], tools=TOOLS)
    body = post(daemon, RESPONSES, input="CUE_READ", tools=FLAT_TOOLS, max_output_tokens=whole.generated - 3).json()
    assert (body["status"], body["output"][-1]["status"]) == ("incomplete", "incomplete")


@pytest.mark.parametrize(
    ("path", "fields", "thinks"),
    [
        (CHAT, {}, True),
        (CHAT, {"reasoning_effort": "none"}, False),
        (CHAT, {"reasoning_effort": "ludicrous"}, True),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}, False),
        (MESSAGES, {}, False),
        (MESSAGES, {"output_config": {"effort": "high"}}, False),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
        (RESPONSES, {"reasoning": {"effort": "none"}}, False),
        (RESPONSES, {"reasoning": {"effort": "xhigh"}}, True),
    ],
)
def test_thinking_is_set_in_each_apis_terms(daemon, path, fields, thinks):
    text = post(daemon, path, messages=[user("CUE_DONE")], input="CUE_DONE", **fields).text
    assert ("The tool answered." in text, "All done." in text) == (thinks, True)


def test_with_thinking_off_the_second_turn_hits(daemon):
    messages = [user("no thinking CUE_DONE")]
    first = ask(daemon, messages, reasoning_effort="none")
    second = ask(daemon, [*messages, first.message, user("More?")], reasoning_effort="none")
    assert second.cached == first.prompt + first.generated


def test_a_last_assistant_message_is_continued_on_messages(daemon):
    messages = [user("CUE_LONG"), {"role": "assistant", "content": "n000 n001"}]
    assert post(daemon, MESSAGES, messages=messages, max_tokens=2).json()["content"] == [
        {"type": "text", "text": " n002 n003"}
    ]


def test_json_output_is_enforced_after_the_think_block(daemon):
    shape = {"type": "json_schema", "json_schema": {"name": "t", "schema": TITLE}}
    reply = ask(daemon, [user("CUE_JSON")], response_format=shape)
    assert (reply.message["reasoning_content"], json.loads(reply.text)) == ("It wants an object.", {"title": "Zebra"})
    assert json.loads(ask(daemon, [user("CUE_JSON")], response_format={"type": "json_object"}).text) == {
        "title": "Zebra"
    }
    strict = {
        "type": "object",
        "properties": {"ok": {"enum": ["é", 2]}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    shape = {"format": {"type": "json_schema", "schema": strict}}
    claude = post(daemon, MESSAGES, messages=[user("CUE_HELLO")], output_config=shape).json()
    codex = post(daemon, RESPONSES, input="CUE_HELLO", text=shape).json()
    for text in (claude["content"][0]["text"], codex["output"][-1]["content"][0]["text"]):
        assert json.loads(text) in ({"ok": "é"}, {"ok": 2})


def test_tool_choice_is_enforced(daemon):
    typed = {"mode": {"type": "string", "enum": ["on", "off"]}, "loud": {"$ref": "#/$defs/flag"}}
    schema = {"type": "object", "properties": typed, "required": [*typed], "$defs": {"flag": {"type": "boolean"}}}
    tools = [*TOOLS, {"type": "function", "function": {"name": "switch", "parameters": schema}}]
    named = ask(
        daemon, [user("CUE_HELLO")], tools=tools, tool_choice={"type": "function", "function": {"name": "switch"}}
    )
    (call,) = named.message["tool_calls"]
    arguments = json.loads(call["function"]["arguments"])
    assert (call["function"]["name"], named.finish) == ("switch", "tool_calls")
    assert (arguments["mode"] in ("on", "off"), type(arguments["loud"])) == (True, bool)
    required = ask(daemon, [user("CUE_READ")], tools=tools, tool_choice="required")
    assert required.message["tool_calls"][0]["function"] == {"name": "read", "arguments": '{"path": "notes.txt"}'}
    assert "tool_calls" not in ask(daemon, [user("CUE_READ")], tools=tools, tool_choice="none", max_tokens=20).message
    assert len(ask(daemon, [user("CUE_BOTH")], tools=tools, parallel_tool_calls=False).message["tool_calls"]) == 1


def test_reversed_system_sections_and_tools_still_hit(daemon):
    sections = [f"# Part {seed}\n{prose(100, seed)}" for seed in range(20, 24)]
    first = ask(daemon, [system("\n\n".join(sections)), user("CUE_DONE")], tools=TOOLS)
    messages = [system("\n\n".join(sections[::-1])), user("CUE_DONE"), first.message, user("More?")]
    assert ask(daemon, messages, tools=TOOLS[::-1]).computed < 60
    assert wait_until(lambda: ["order"] in [line["changed"] for line in daemon.log("goes on from its last")])


@pytest.mark.parametrize(
    ("path", "sign"),
    [
        (CHAT, '"delta":{}'),
        (MESSAGES, '"thinking":""}}'),
        (RESPONSES, "response.in_progress"),
        (COMPLETIONS, '"text":""'),
    ],
)
def test_a_waiting_stream_is_kept_alive_in_its_own_protocol(daemon, path, sign):
    text, seen = prose(1000, len(path)), 0
    body = {"messages": [user(text)], "input": text, "prompt": text, "stream": True, "thinking": THINK}
    with held_at(daemon, 1), daemon.http.stream("POST", path, json=body) as response:
        for line in response.iter_lines():
            seen += line.startswith("data:") and sign in line
            if seen == 1 + (path == RESPONSES):
                break
        request = daemon.admin("why", id=response.headers["x-request-id"])["request"]
        assert (request["finish"], request["generated_tokens"]) == (None, 0)


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES, COMPLETIONS])
def test_a_prompt_over_the_context_is_refused_before_streaming(daemon, path):
    text = "1" * 100_100
    response = post(daemon, path, messages=[user(text)], input=text, prompt=text, stream=True)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["type"]) == (
        400,
        "context_length_exceeded",
        "invalid_request_error",
    )
    assert error["message"].startswith("prompt is too long: 1001")
    assert error["message"].endswith(" tokens > 100000 maximum")
    assert (response.json().get("type") == "error") == (path == MESSAGES)


def test_an_output_limit_that_does_not_fit_is_lowered(daemon):
    assert ask(daemon, [user("CUE_DONE")], max_tokens=10**12).text == "All done."
    assert daemon.http.get("/v1/models").json()["data"][0]["context_length"] == 100_000


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"n": 2}, "`n`"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "robot"}]}, "messages[0].role"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"logit_bias": {"999999": 1}}, "logit_bias"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nonsense"}}}}, "schema"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (COMPLETIONS, {"prompt": ["a", "b"]}, "prompt"),
        (COMPLETIONS, {"prompt": [10**7]}, "prompt"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (MESSAGES, {"messages": [user([{"type": "tool_result", "tool_use_id": 5}])]}, "messages[0].content"),
    ],
)
def test_a_bad_field_is_refused_by_name(daemon, path, fields, named):
    response = post(daemon, path, **{"messages": [user("x")], "input": "x", "unknown": 1} | fields)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_counting_tokens_does_not_wait_for_the_device(daemon):
    daemon.settle()
    body = {"messages": [user(prose(1000, 77))], "stream": True}
    with held_at(daemon, 1), daemon.http.stream("POST", CHAT, json=body):
        held_job(daemon, 1)
        messages = [
            user(f"question {n}") if n % 2 == 0 else {"role": "assistant", "content": "yes"} for n in range(9999)
        ]
        tools = [CLAUDE_TOOLS[0] | {"name": f"tool{n}"} for n in range(1000)]
        assert post(daemon, f"{MESSAGES}/count_tokens", messages=messages, tools=tools).json()["input_tokens"] > 100_000
        assert daemon.admin("status")["running"]["phase"] == "prefill"


@pytest.mark.parametrize(
    ("path", "field"),
    [
        (CHAT, "max_tokens"),
        (CHAT, "max_completion_tokens"),
        (MESSAGES, "max_tokens"),
        (RESPONSES, "max_output_tokens"),
        (COMPLETIONS, "max_tokens"),
    ],
)
def test_an_output_limit_of_minus_one_is_no_limit(daemon, path, field):
    prompt = "<|im_start|>user\nCUE_LONG<|im_end|>\n n219"  # 80 tokens follow, and that route's default is 16
    body = {"messages": [user("CUE_JSON")], "input": "CUE_JSON", "prompt": prompt, "temperature": 0}
    assert ("n298 n299" if path == COMPLETIONS else "Zebra") in post(daemon, path, **body, **{field: -1}).text
    assert _ADAPTERS[path](body | {field: -1}, "test").request.max_tokens is None
    if path != MESSAGES:  # there it warms the cache
        assert f"`{field}`" in post(daemon, path, **body, **{field: 0}).json()["error"]["message"]


FLAG = {"type": "object", "properties": {"ok": {"const": 7}}, "required": ["ok"], "additionalProperties": False}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"json_schema": FLAG}),
        (CHAT, {"json_schema": FLAG, "grammar": "", "response_format": {"type": "json_object"}}),
        (CHAT, {"guided_json": json.dumps(FLAG)}),
        (CHAT, {"structured_outputs": {"json": FLAG}}),
        (CHAT, {"format": FLAG}),
        (CHAT, {"response_format": {"json_schema": {"schema": FLAG}}, "format": "markdown", "json_schema": False}),
        (COMPLETIONS, {"json_schema": FLAG}),
        (MESSAGES, {"guided_json": FLAG}),
        (RESPONSES, {"response_format": {"type": "json_schema", "json_schema": {"schema": FLAG}}}),
    ],
)
def test_other_servers_schema_fields_are_enforced(daemon, path, fields):
    body = {"messages": [user("CUE_HELLO")], "input": "CUE_HELLO", "prompt": "CUE_HELLO", "max_tokens": 999}
    reply = post(daemon, path, **body, **fields).json()
    pick = {
        CHAT: lambda: reply["choices"][0]["message"]["content"],
        COMPLETIONS: lambda: reply["choices"][0]["text"],
        MESSAGES: lambda: reply["content"][0]["text"],
        RESPONSES: lambda: reply["output"][-1]["content"][0]["text"],
    }
    assert json.loads(pick[path]()) == {"ok": 7}


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES, RESPONSES])
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"grammar": 'root ::= "a"'}, "grammar"),
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"guided_choice": ["a"]}, "guided_choice"),
        ({"structured_outputs": {"choice": ["a"]}}, "structured_outputs.choice"),
        ({"json_schema": "{"}, "json_schema"),
        ({"json_schema": FLAG, "guided_json": TITLE}, "guided_json"),
    ],
)
def test_other_servers_grammars_are_refused_by_name(daemon, path, fields, named):
    response = post(daemon, path, messages=[user("x")], input="x", prompt="x", **fields)
    assert response.status_code == 400
    assert f"`{named}`" in response.json()["error"]["message"]

"""What a request's fields become, and which are refused or logged. No model runs."""

import json

import pytest
from structlog.testing import capture_logs

from qmlxd.api import unused
from qmlxd.api.adapter import sse_event
from qmlxd.api.anthropic.messages import Messages
from qmlxd.api.openai.chat import Chat
from qmlxd.api.openai.responses.adapter import Responses
from qmlxd.core.errors import RequestError
from qmlxd.core.request import Call, Thinking, Tool, ToolChoice
from tests.support import system, user
from tests.support.protocols import request_of

ADAPTERS = [Chat, Messages, Responses]
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
READ, STAT = [{"type": "function", "name": name, "parameters": SCHEMA} for name in ("read", "stat")]


def assistant(content=None, **fields):
    return {"role": "assistant", "content": content, **fields}


def update(**fields):
    return {"type": "configuration_update", **fields}


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "function", "name": "read", "description": "Reads.", "parameters": SCHEMA},
        {"name": "read", "description": "Reads.", "input_schema": SCHEMA},
        {"type": "custom", "name": "read", "description": "Reads.", "input_schema": SCHEMA},
        {"type": "function", "function": {"name": "read", "description": "Reads.", "input_schema": SCHEMA}},
    ],
)
def test_the_chat_route_reads_other_apis_tools(tool):
    assert request_of(Chat, tools=[tool]).tools == [Tool("read", "Reads.", SCHEMA)]


def test_the_chat_route_reads_blocks_as_the_messages_route_does():
    call = {"type": "tool_use", "id": "a", "name": "read", "input": {"path": "x"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Found."}]}
    thought = {"type": "thinking", "thinking": "Hm."}
    history = [user("Go"), assistant([thought, call]), user([result, {"type": "text", "text": "On"}])]
    messages = request_of(Chat, history).messages
    assert messages == request_of(Messages, history).messages[1:]
    assert [(message.role, message.text) for message in messages[2:]] == [("tool", "Found."), ("user", "On")]

    again = {"id": "a", "function": {"name": "read", "arguments": '{"path": "x"}'}}  # as LangChain sends it
    (reply,) = request_of(Chat, [assistant([call], tool_calls=[again])]).messages
    assert reply.calls == [Call("a", "read", {"path": "x"})]


def test_the_chat_route_reads_what_stands_beside_the_content():
    details = [{"type": "reasoning.text", "text": piece} for piece in ("Let me", " see.")]
    details.append({"type": "reasoning.encrypted", "data": "AAAA"})
    history = [
        user("Look") | {"images": ["AAAA", {"type": "image_url", "image_url": {"url": "BBBB"}}]},
        assistant("Yes", reasoning_details=details, name="helper"),
        user("Hello") | {"name": "Ann"},
        assistant(refusal="No.", function_call={"name": "read", "arguments": "{}"}),
    ]
    look, reply, named, refusal = request_of(Chat, history).messages
    assert [image.source for image in look.images] == ["AAAA", "BBBB"]
    assert (reply.reasoning, reply.text) == ("Let me see.", "Yes")
    assert named.text == "Ann: Hello"
    assert (refusal.text, refusal.calls) == ("No.", [Call("", "read", {})])


@pytest.mark.parametrize(
    ("fields", "thinking"),
    [
        ({"think": False}, Thinking(enabled=False)),
        ({"think": True}, Thinking(enabled=True)),
        ({"think": "low"}, Thinking(enabled=True, effort="low")),
        ({"thinking_budget_tokens": 7}, Thinking(budget=7)),
        ({"thinking_budget_tokens": -1}, Thinking()),
    ],
)
def test_other_servers_thinking_fields_are_read(fields, thinking):
    assert request_of(Chat, **fields).thinking == thinking


@pytest.mark.parametrize("adapter", [Chat, Responses])
def test_a_tool_choice_may_be_an_object(adapter):
    def choice(given):
        return request_of(adapter, tools=[READ, STAT], tool_choice=given).tool_choice

    def allowed(*tools):
        fields = {"mode": "auto", "tools": list(tools)}
        return choice({"type": "allowed_tools"} | ({"allowed_tools": fields} if adapter is Chat else fields))

    assert [choice({"type": mode}).mode for mode in ("auto", "none", "required")] == ["auto", "none", "required"]
    assert choice({"type": "function", "name": "stat"}) == ToolChoice("required", ["stat"], parallel=False)
    assert allowed(STAT) == ToolChoice("auto", ["stat"])
    assert allowed().mode == "none"


@pytest.mark.parametrize(
    ("adapter", "fields", "named"),
    [
        (Chat, {"moderation": {"model": "m"}}, "moderation"),
        (Chat, {"function_call": {"name": "read"}}, "function_call"),
        (Chat, {"continue_final_message": True}, "continue_final_message"),
        (Messages, {"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        (Messages, {"compaction": {"type": "summarize"}}, "compaction"),
        (Messages, {"container": "container_1"}, "container"),
        (Messages, {"resumption": {"type": "enabled", "token": "t"}}, "resumption"),
        (Responses, {"input": [user("Go"), {"type": "compaction_trigger"}]}, "compaction_trigger"),
        (Responses, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(adapter, fields, named):
    with pytest.raises(RequestError, match=f"`{named}") as refused:
        request_of(adapter, **fields)
    assert refused.value.code == "unsupported_parameter"


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_field_that_asks_for_nothing_changes_nothing(adapter):
    nulls = dict.fromkeys(("moderation", "container", "compaction", "think", "stop", "prompt_cache_options"))
    defaults = {
        "thread": {"type": "create"},
        "resumption": {"type": "disabled"},
        "function_call": "auto",
        "truncation": "auto",
        "reasoning": {"mode": "standard", "context": "auto"},
        "verbosity": "medium",
        "min_tokens": 0,
        "ignore_eos": False,
        "continue_final_message": False,
    }
    assert request_of(adapter, **nulls, **defaults) == request_of(adapter)


@pytest.mark.parametrize("empty", ["", [], {}, False])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_empty_value_of_any_type_asks_for_nothing(adapter, empty):
    names = ["moderation", "personality", "container", "compaction", "function_call", "prompt_cache_options"]
    fields = dict.fromkeys([*names, "min_tokens", "ignore_eos", "continue_final_message"], empty)
    fields |= {"thread": {"type": empty}, "reasoning": {"mode": empty, "experimental": empty}}
    message = user("Go") | dict.fromkeys(("images", "function_call", "audio", "clear_at", "output_config"), empty)
    assert request_of(adapter, [message], **fields) == request_of(adapter)


def test_sloppy_values_in_other_servers_fields_are_ignored_and_logged(monkeypatch):
    monkeypatch.setattr(unused, "invalid_fields", unused.NameLog("invalid"))
    history = [user("Go") | {"images": [None, ""]}, assistant("Yes", function_call={"name": "", "arguments": ""})]
    tool = {"function": READ | {"strict": ""}, "description": {"en": "Reads."}, "custom": ""}
    with capture_logs() as logs:
        request = request_of(Chat, history, tools=[tool], think={"type": "enabled"}, web_search_options=False)
        assert request_of(Responses, tools=[READ | {"output_schema": True}], stop=[1]).tools == request.tools
    assert request == request_of(Chat, [user("Go"), assistant("Yes")], tools=[READ])
    assert {line["name"] for line in logs} == {"think", "description", "output_schema", "stop"}


def test_a_hosted_tool_in_geminis_shape_is_left_out(monkeypatch):
    monkeypatch.setattr(unused, "left_out", unused.NameLog("left out"))
    with capture_logs() as logs:
        request = request_of(Chat, tools=[READ, {"googleSearch": {}}, {}, {"type": "retrieval", "parameters": []}])
    assert [tool.name for tool in request.tools] == ["read"]
    assert [line["name"] for line in logs] == ["googleSearch", "retrieval"]


def test_an_unknown_field_is_logged_once_up_to_a_bound(monkeypatch):
    monkeypatch.setattr(unused, "unknown_fields", unused.NameLog("unknown"))
    monkeypatch.setattr(unused, "MAX_NAMES", 3)
    with capture_logs() as logs:
        request_of(Chat, user="me", guided_regex=None, n=1, mirostat=2)
        request_of(Messages, mirostat=1, **{"some words of mine": 1})
        request_of(Responses, typical_p=1, top_a=1)
    assert [line["name"] for line in logs] == ["mirostat", "(not a name)", "typical_p"]


def test_hosted_tools_and_context_edits_are_left_out_with_one_line(monkeypatch):
    monkeypatch.setattr(unused, "left_out", unused.NameLog("left out"))
    with capture_logs() as logs:
        for _ in range(2):
            request_of(Responses, tools=[READ, {"type": "web_search"}], context_management=[{"type": "compaction"}])
            request_of(Messages, context_management={"edits": [{"type": "clear_thinking_20251015"}]})
    names = ["web_search", "context_management.compaction", "context_management.clear_thinking_20251015"]
    assert [line["name"] for line in logs] == names


def test_an_update_sets_the_effort_and_the_format_and_is_no_message():
    first = update(reasoning={"effort": "low"}, text={"format": {"type": "json_schema", "schema": SCHEMA}})
    request = request_of(
        Responses, [user("Go"), first, update(reasoning={"effort": "none"})], reasoning={"effort": "max"}
    )
    assert (request.thinking, request.schema) == (Thinking(enabled=False, effort="none"), SCHEMA)
    assert [message.text for message in request.messages if message.text] == ["Go"]
    assert request_of(Responses, [user("Go"), first, update(text={"format": {"type": "text"}})]).schema is None


@pytest.mark.parametrize("thinks", [False, True])
def test_an_updates_effort_wins_over_every_switch(thinks):
    effort = "high" if thinks else "none"
    switches = [{name: not thinks} for name in ("enable_thinking", "thinking", "think")]
    switches += [{"reasoning": {"enabled": not thinks}}, {"chat_template_kwargs": {"enable_thinking": not thinks}}]
    for fields in switches:
        request = request_of(Responses, [user("Go"), update(reasoning={"effort": effort})], **fields)
        assert (request.thinking, request.template_kwargs) == (Thinking(thinks, effort), {})


def test_an_update_changes_the_tools_in_its_place():
    grep = READ | {"name": "grep"}
    change = update(tools={"add": [{"definition": grep}], "remove": [{"type": "function", "name": "read"}]})
    request = request_of(Responses, [user("Go"), change], tools=[READ, STAT], tool_choice="required")
    assert [tool.name for tool in request.tools if not tool.deferred] == ["read", "stat"]
    assert (request.withdrawn_tools, request.tool_choice.names) == (["read"], ["grep", "stat"])
    removed, added = request.messages[-1].text.splitlines()
    assert (removed, json.loads(added)["function"]["name"]) == ("[tool read is no longer available]", "grep")

    only_read = update(tools={"replace": [{"reference": {"type": "function", "name": "read"}}]})
    assert request_of(Responses, [change, only_read], tools=[READ, STAT]).withdrawn_tools == ["grep", "stat"]
    assert request_of(Responses, [update(tools={"replace": []})], tools=[READ]).tool_choice.mode == "none"


def test_a_system_message_is_cleared_at_the_next_user_message():
    history = [user("Go"), system("Be brief.") | {"clear_at": "next_user_message"}]
    assert request_of(Messages, history).reminders == ["Be brief."]
    later = request_of(Messages, [*history, assistant("Yes."), user("On")])
    assert "brief" not in repr(later)


def test_a_streamed_event_stays_on_one_line():
    text = "a\u2028b\u2029c\x85d\\\u2028 \u00c5"
    (line, _) = sse_event({"text": text}).decode().splitlines()
    assert json.loads(line.removeprefix("data: ")) == {"text": text}

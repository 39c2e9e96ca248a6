"""What /v1/responses takes beyond messages and calls: ids of earlier responses, tool search, and other items."""

import json

import openai
import pytest
from structlog.testing import capture_logs

from qmlxd.api.openai.responses.adapter import Responses
from qmlxd.api.openai.responses.store import ResponseOwner, ResponseStore
from qmlxd.core.errors import RequestError
from tests.support import prose, user, wait_until
from tests.support.holding import held_at
from tests.support.protocols import FLAT_TOOLS, RESPONSES, create, frames, post, result_of

OWNER = ResponseOwner("session", 0)
READ, STAT = FLAT_TOOLS
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools."}
SEARCH["parameters"] = {"type": "object", "properties": {"query": {"type": "string"}}}


@pytest.fixture
def gpt(daemon):
    return openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


def request_of(items, **fields):
    return Responses({"input": items, **fields}, "test").request


def test_a_sub_agents_task_reaches_the_model(gpt):
    content = [{"type": "input_text", "text": "Your task: CUE_DONE"}]
    task = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": content}
    assert create(gpt, [task]).output_text == "All done."
    assert request_of([task]).messages[-1].text == "Message from /root to /root/a:\nYour task: CUE_DONE"


@pytest.mark.parametrize(
    "item",
    [
        {"type": "novel", "content": [{"type": "input_text", "text": "CUE_DONE"}]},
        {"type": "novel", "role": "critic", "content": {"deep": ["CUE_DONE"]}, "name": 5},
        {"type": "agent_message", "author": "/root", "text": "CUE_DONE"},
        {"type": "message", "role": "user", "text": "CUE_DONE"},
        {"type": "reasoning", "text": "CUE_DONE"},
        {"type": "tool_search_output", "tools": [{"type": "namespace", "name": "n", "description": "CUE_DONE"}]},
        {"type": "current_time_reminder", "current_time": "CUE_DONE"},
        {"type": "mcp_call", "id": "m", "name": "f", "arguments": "{}", "output": "CUE_DONE"},
        {"type": "web_search_call", "action": {"query": "CUE_DONE"}},
        {"type": "shell_call", "call_id": "a", "action": {"commands": ["CUE_DONE"]}},
        {"type": "shell_call_output", "call_id": "a", "output": [{"stdout": "CUE_DONE"}]},
        {"type": "local_shell_call_output", "id": "a", "output": "CUE_DONE"},
        {"type": "additional_tools", "role": "developer", "tools": [READ | {"description": "CUE_DONE"}]},
    ],
    ids=lambda item: item["type"],
)
def test_no_item_that_carries_text_is_dropped(gpt, item):
    assert create(gpt, [user("CUE_HELLO"), item]).output_text == "All done."


def test_an_item_with_nothing_to_read_is_logged():
    with capture_logs() as logs:
        request = request_of([user("Go"), {"type": "compaction", "encrypted_content": "AAAA"}])
    assert [message.text for message in request.messages] == ["", "Go"]
    assert logs[0]["types"] == ["compaction"]


def test_a_found_tool_can_be_called_and_the_turn_stays_warm(gpt):
    tools = [SEARCH, STAT, {"type": "web_search"}]
    only_search = {"tools": [SEARCH | {"parameters": {"properties": {"q": {"const": "files"}}, "required": ["q"]}}]}
    searched = create(
        gpt, [user("Find one. CUE_HELLO")], **only_search, tool_choice="required", parallel_tool_calls=False
    )
    call = searched.output[-1]
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"q": "files"})

    history = [user(prose(200, 41) + " CUE_HELLO")]
    first = create(gpt, history, tools=tools)
    group = {"type": "namespace", "name": "fs", "description": "Files", "tools": [READ | {"defer_loading": True}]}
    found = {"type": "tool_search_output", "call_id": call.call_id, "execution": "client", "tools": [group]}
    second = create(gpt, [*history, *first.output, user("On"), call, found, user("CUE_READ")], tools=tools)
    used = second.output[-1]
    assert (used.type, used.namespace, used.name) == ("function_call", "fs", "read")
    assert json.loads(used.arguments) == {"path": "notes.txt"}
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens


def test_a_found_tool_is_shown_where_it_was_found_and_renames_no_other():
    call = {"type": "tool_search_call", "call_id": "a", "arguments": {"query": "read"}}
    found = {
        "type": "tool_search_output",
        "call_id": "a",
        "tools": [{"type": "namespace", "name": "fs", "tools": [READ]}],
    }
    request = request_of([user("Go"), call, found], tools=[SEARCH, READ, STAT | {"defer_loading": True}])
    assert [(tool.name, tool.deferred) for tool in request.tools] == [
        ("tool_search", False),
        ("read", False),
        ("stat", True),
        ("fs__read", True),
    ]
    asked, answered = request.messages[-2:]
    assert (asked.calls[0].name, asked.calls[0].arguments) == ("tool_search", {"query": "read"})
    assert (answered.role, json.loads(answered.text)["function"]["name"]) == ("tool", "fs__read")


def test_a_hosted_search_defers_nothing():
    request = request_of("Go", tools=[{"type": "tool_search"}, READ | {"defer_loading": True}])
    assert [(tool.name, tool.deferred) for tool in request.tools] == [("read", False)]


def test_ids_stand_for_the_history_that_they_name(gpt):
    options = {"tools": FLAT_TOOLS, "instructions": "Be brief."}
    opening = [user(prose(100, 42) + " CUE_READ")]
    first = create(gpt, opening, **options)
    result = result_of(first.output[-1], "CUE_DONE")
    references = [{"type": "item_reference", "id": first.output[0].id}, {"id": first.output[1].id}]
    chained = create(gpt, [result], previous_response_id=first.id, **options)
    referred = create(gpt, [*opening, *references, result], **options)
    whole = create(gpt, [*opening, *first.output, result], **options)
    assert chained.output_text == referred.output_text == "All done."
    assert chained.usage.input_tokens == referred.usage.input_tokens == whole.usage.input_tokens
    assert chained.usage.input_tokens_details.cached_tokens == first.usage.total_tokens
    third = create(gpt, "More?", previous_response_id=chained.id, **options)
    assert third.usage.input_tokens_details.cached_tokens == chained.usage.total_tokens
    assert third.previous_response_id == chained.id


def refusal(daemon, **fields):
    response = post(daemon, RESPONSES, **{"input": "x"} | fields)
    assert response.status_code == 400
    return response.json()["error"]


def test_a_response_that_was_not_stored_cannot_be_recalled(daemon, gpt):
    first = create(gpt, "CUE_DONE", store=False)
    error = refusal(daemon, previous_response_id=first.id)
    assert (error["code"], error["param"]) == ("previous_response_not_found", "previous_response_id")
    error = refusal(daemon, input=[user("x"), {"type": "item_reference", "id": first.output[0].id}])
    assert (error["code"], error["param"]) == ("item_not_found", "input[1]")
    assert first.output[0].id in error["message"]


def test_the_id_in_the_status_and_the_log_recalls_nothing_and_a_replys_id_cancels(daemon, gpt):
    done = create(gpt, "CUE_DONE")
    (logged,) = wait_until(lambda: [line["id"] for line in daemon.log("request") if done.id.startswith(line["id"])])
    assert refusal(daemon, previous_response_id=logged)["code"] == "previous_response_not_found"
    assert done.id not in daemon.stderr.read_text()
    assert daemon.admin("why", id=done.id)["request"]["id"] == logged

    for cancel in (lambda id: daemon.http.post(f"/v1/requests/{id}/cancel"), lambda id: daemon.ctl("cancel", id)):
        body = {"input": prose(1000, 43), "stream": True}
        with held_at(daemon, 1), daemon.http.stream("POST", RESPONSES, json=body) as stream:
            reply_id = stream.headers["x-request-id"]
            assert reply_id not in daemon.http.get("/v1/status").text
            cancel(reply_id)
            stream.read()
        assert frames(stream)[0]["response"]["id"] == reply_id
        assert frames(stream)[-1]["response"]["error"]["message"] == "the request was cancelled"


def test_clearing_the_cache_empties_the_memory(daemon, gpt):
    ours, theirs = (create(gpt, f"{name} CUE_DONE", prompt_cache_key=name) for name in ("ours", "theirs"))
    assert daemon.ctl("cache", "clear", "--session", "ours", "--yes").returncode == 0
    assert refusal(daemon, previous_response_id=ours.id)["code"] == "previous_response_not_found"
    assert create(gpt, "On", previous_response_id=theirs.id).status == "completed"
    assert daemon.ctl("cache", "clear", "--yes").returncode == 0
    assert refusal(daemon, previous_response_id=theirs.id)["code"] == "previous_response_not_found"
    assert refusal(daemon, input=[{"id": theirs.output[0].id}])["code"] == "item_not_found"


def test_references_cannot_swell_a_request_past_the_limit_of_a_body():
    response_store = ResponseStore()
    response_store.put_item({"id": "a", **user("x" * 2**20)}, "resp", OWNER)
    with pytest.raises(RequestError, match="over 64 MiB"):
        response_store.resolve([{"id": "a"}] * 65)


@pytest.mark.parametrize("setting", [None, "auto", "detailed"])
def test_a_client_that_reads_only_summaries_gets_the_reasoning(gpt, setting):
    with gpt.responses.stream(model="any", input="CUE_DONE", reasoning={"summary": setting}) as stream:
        events = list(stream)
        thought = stream.get_final_response().output[0]
    for kind in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
        assert "".join(event.delta for event in events if event.type == kind) == "The tool answered."
    assert thought.summary[0].text == thought.content[0].text == "The tool answered."
    first = next(event.type for event in events if event.type.endswith("_text.delta"))
    assert ("summary" in first) == bool(setting)

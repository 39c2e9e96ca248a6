"""Tools that a vendor defines and the client runs: their schemas, and their calls and results in the API's types."""

import json

import msgspec
import pytest
from openai.types.responses import ResponseOutputItem
from pydantic import TypeAdapter

from qmlxd.api.anthropic.messages import Messages
from qmlxd.api.openai.responses.adapter import Responses
from qmlxd.core.errors import RequestError
from qmlxd.core.events import Arguments, CallStart, Done, Usage
from tests.support import user
from tests.support.protocols import request_of

ITEMS = TypeAdapter(ResponseOutputItem)


@pytest.mark.parametrize(
    ("kind", "name", "parameter"),
    [
        ("bash_20250124", "bash", "restart"),
        ("text_editor_20250124", "str_replace_editor", "old_str"),
        ("text_editor_20250728", "str_replace_based_edit_tool", "insert_text"),
        ("memory_20250818", "memory", "new_path"),
    ],
)
def test_anthropics_tools_get_their_schemas(kind, name, parameter):
    (tool,) = request_of(Messages, tools=[{"type": kind, "name": name}]).tools
    assert tool.name == name
    assert tool.description
    assert parameter in tool.parameters["properties"]


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("shell", {"commands": ["ls", "pwd"], "timeout_ms": 500}),
        ("local_shell", {"command": ["ls", "-l"]}),
        ("apply_patch", {"type": "update_file", "path": "a.py", "diff": "@@\n-a\n+b\n"}),
        ("apply_patch", {"type": "delete_file", "path": "a.py"}),
    ],
)
def test_a_call_has_its_own_item_and_comes_back_as_the_model_wrote_it(kind, arguments):
    body = {"input": "Go", "tools": [{"type": kind}], "tool_choice": {"type": kind}, "store": False}
    adapter = Responses(body, "test")
    (tool,) = adapter.request.tools
    assert adapter.request.tool_choice.names == [tool.name] == [kind]
    assert set(tool.parameters["required"]) <= arguments.keys() <= tool.parameters["properties"].keys()

    events = [CallStart(kind), Arguments(json.dumps(arguments)), Done("tool_calls", Usage(1))]
    chunks = [json.loads(chunk.partition(b"data: ")[2]) for event in events for chunk in adapter.sse_events(event)]
    added, done = [ITEMS.validate_python(chunk["item"]) for chunk in chunks if "item" in chunk]
    assert added.type == done.type == f"{kind}_call"

    (call,) = request_of(Responses, [user("Go"), done.model_dump()], tools=body["tools"]).messages[-1].calls
    assert msgspec.structs.astuple(call) == (done.call_id, kind, arguments)


def test_a_result_says_how_the_call_ended():
    outputs = [
        {"stdout": "a\nb\n", "stderr": "oops", "outcome": {"type": "exit", "exit_code": 2}},
        {"stdout": "", "stderr": "", "outcome": {"type": "timeout"}},
    ]
    history = [
        {"type": "shell_call_output", "call_id": "a", "output": outputs},
        {"type": "apply_patch_call_output", "call_id": "b", "status": "failed"},
        {"type": "local_shell_call_output", "id": "c", "output": "done"},
    ]
    assert [(each.call_id, each.text) for each in request_of(Responses, history).messages[1:]] == [
        ("a", "a\nb\n[stderr]\noops\n[exit code 2]\n[timed out]"),
        ("b", "[error]"),
        ("c", "done"),
    ]


def test_a_function_may_share_a_built_in_tools_name():
    tools = [{"type": "function", "name": "shell"}, {"type": "shell"}]
    assert [tool.name for tool in request_of(Responses, tools=tools).tools] == ["shell", "client__shell"]


def test_a_shell_in_the_vendors_container_is_hosted():
    with pytest.raises(RequestError, match="runs no hosted tools"):
        request_of(Responses, tools=[{"type": "shell", "environment": {"type": "container_auto"}}])
